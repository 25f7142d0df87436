"""`QKNorm`, grouped heads and separate weights: against float64, and what they launch and send."""

import math
import random
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

import seqfuse
from bench.saved import saved_bytes
from seqfuse import QKNorm, SequenceParallel
from seqfuse.comm import executor
from tests.support import BACKENDS, DEVICE, reference
from tests.support.cases import COGVIDEOX, WAN, Case, NormCase, check_attention, check_block, draw
from tests.support.compare import assert_accurate
from tests.support.ranks import on_ranks
from tests.support.schedules import REAL_RUN, running
from tests.support.sharded import cut, sharded
from tests.support.traffic import traffic


def modern(seed, most_tokens):
    """A random case with any norm, any grouping of heads and either form of the weights."""
    rng, case = random.Random(seed), draw(seed, most_tokens)
    key_heads = rng.choice([1, 2, 3])
    heads = key_heads * rng.choice([1, 1, 2, 3])
    norm = NormCase.draw(rng) if rng.random() < 0.85 else None
    tables = heads if heads == key_heads and rng.random() < 0.3 else 1
    shape = *case.grid, tables, case.rope_shape[-1] if case.rope else case.head_dim
    # Without RoPE a bias of k moves all scores of a query alike, and its gradient is only rounding.
    rope = case.rope or ("adjacent" if norm and "k" in norm.biases else None)
    return replace(
        case,
        samples=min(case.samples, 2),
        heads=heads,
        key_heads=key_heads,
        rope=rope,
        rope_shape=shape,
        norm=False,
        qk_norm=norm,
        separate=rng.choice(["", "", "weight bias", "weight", "bias"]),
    )


@pytest.mark.slow(except_for=12)
@pytest.mark.more(except_for=5)
@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("backend", BACKENDS)
def test_random_calls(backend, seed):
    case = modern(seed, 150 if backend == "torch" else 40)
    check_block(case, backend)
    if backend != "fused":
        check_attention(case, backend)


LONG, SHORT = Case((131,), 1, 2, 16, rope="adjacent"), Case((5,), 2, 4, 24, rope="halves")
PASS, ACROSS = ["norm_rope_forward"] * 2, ["across_heads_forward"] * 2


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (replace(SHORT, qk_norm=COGVIDEOX), ["block_forward"]),
        (replace(SHORT, norm=True, key_heads=2, width=20), ["block_forward"]),
        (replace(SHORT, norm=True, separate="weight bias"), ["block_forward"]),
        (
            replace(SHORT, qk_norm=WAN),
            ["linear_forward", *ACROSS, "short_forward", "linear_forward"],
        ),
        (
            replace(LONG, qk_norm=COGVIDEOX, key_heads=1, separate="weight"),
            ["qkv_forward", "streaming_forward", "linear_forward"],
        ),
    ],
)
def test_what_a_fused_layer_launches(case, expected, launches):
    tensors, options = case.block(), case.block_options()
    with seqfuse.use_backend("fused"):
        y = case.assembled(seqfuse.attention_block)(**tensors, **options)
    assert launches == expected
    formula = case.assembled(reference.attention_block, formula=True)
    torch.testing.assert_close(y, formula(**tensors, **options), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("norm", "expected"), [(COGVIDEOX, PASS), (WAN, ACROSS)])
def test_norm_and_rope_are_one_pass_over_q_and_over_k(norm, expected, launches):
    case = replace(LONG, qk_norm=norm)
    with seqfuse.use_backend("triton"):
        case.assembled(seqfuse.attention)(**case.qkv(), **case.options())
    assert launches == [*expected, "streaming_forward"]


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("norm", [COGVIDEOX, NormCase("layer", "across", "across", "k")])
def test_keys_of_their_own_length(norm, backend):
    check_attention(Case((7,), key_grid=(3, 2), key_lengths=(6, 2), qk_norm=norm), backend)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_a_layer_norm_is_not_lost_in_a_large_mean(backend):
    case = Case((6,), qk_norm=NormCase("layer", "across", "head"))
    tensors = case.qkv()
    check_attention(case, backend, q=tensors["q"] + 1000, k=tensors["k"] - 1000)


def test_more_heads_than_one_program_takes():
    check_attention(Case((3,), 1, 17, 8, key_grid=(4,), qk_norm=COGVIDEOX), "triton")


@pytest.mark.parametrize("backend", ["torch", "fused"])
def test_a_bias_may_be_absent_from_a_tuple(backend):
    case = Case((6,), heads=2, key_heads=1)
    tensors = {name: t for name, t in case.block().items() if name != "qkv_bias"}
    tensors |= {"q_bias": case.random(32), "v_bias": case.random(16)}

    def ours(q_bias, v_bias, **given):
        bias = q_bias, None, v_bias
        return seqfuse.attention_block(**given, qkv_bias=bias, **case.block_options())

    def formula(q_bias, v_bias, **given):
        bias = torch.cat([q_bias, torch.zeros_like(v_bias), v_bias])
        return reference.attention_block(**given, qkv_bias=bias, **case.block_options())

    with seqfuse.use_backend(backend):
        assert_accurate(ours, formula, tensors)


def test_the_shorthand_is_the_norm():
    case = Case((6,), qk_norm=NormCase("rms", "across", "head"))
    tensors = case.block()
    q, k = tensors.pop("norm_q_weight"), tensors.pop("norm_k_weight")
    short = {"q_norm_weight": q, "k_norm_weight": k, "norm_eps": 0.1}
    results = [
        seqfuse.attention_block(**tensors, num_heads=2, **form)
        for form in (short, {"qk_norm": QKNorm(q, k, eps=0.1)})
    ]
    assert torch.equal(*results)


def test_a_repeated_call_reads_the_new_norm():
    q, k, v = Case((6,)).qkv().values()
    for kind, eps, bias in (
        ("rms", 0.1, None),
        ("rms", 1, None),
        ("layer", 1, None),
        *[("layer", 1, True)] * 2,
    ):
        weights = [torch.rand(16, device=DEVICE) for _ in range(3)]
        norm = QKNorm(*weights[:2], kind=kind, eps=eps, q_bias=bias and weights[2])
        expected = reference.attention(q, k, v, qk_norm=norm)
        torch.testing.assert_close(seqfuse.attention(q, k, v, qk_norm=norm), expected)


def copies_weights(separate, parallel):
    case = Case((3,), 1, 4, 8, key_heads=2, norm=True, width=200)
    tensors = case.block() | {"parallel": parallel}
    if separate:
        tensors["qkv_weight"] = tuple(w.clone() for w in tensors["qkv_weight"].split([32, 16, 16]))
    with torch.profiler.profile(record_shapes=True) as profile:
        seqfuse.attention_block(**tensors, **case.block_options())
    return any(
        event.name == "aten::cat" or math.prod(event.input_shapes[0]) >= 8 * 200
        for event in profile.events()
        if event.name in ("aten::cat", "aten::copy_")
    )


def test_separate_weights_are_never_copied():
    assert not copies_weights(True, None)
    heads = SequenceParallel(strategy="heads")
    assert on_ranks(2, copies_weights, True, heads) == [False] * 2
    assert on_ranks(2, copies_weights, False, heads) == [True] * 2  # for one wide matmul


def random_sharded_call(seed, strategy, backend):
    rng, ranks = random.Random(seed), dist.get_world_size()
    case = modern(seed, 60 if backend == "torch" else 16)
    case = replace(case, head_dim=16, rope_shape=None)
    replicated = 0, 0
    if rng.random() < 0.5:
        case = replace(case, grid=(rng.randint(3, 20),), window=None, shift=None)
        replicated = cut(rng, rng.randint(0, case.grid[0]), 2)
    dim = rng.randint(1, len(case.grid))
    sizes = cut(rng, case.grid[dim - 1] - sum(replicated), ranks)
    parallel = SequenceParallel(None, dim, strategy, rng.choice([None, 1, 2, 3]))
    layout = parallel, sizes, rng.random() < 0.5, replicated
    check_block(case, backend, sharded(case.assembled(seqfuse.attention_block), *layout))
    check_attention(case, backend, sharded(case.assembled(seqfuse.attention), *layout))


STRATEGIES = [
    (2, "heads"),
    (3, "heads"),
    (3, "windows"),
    (3, "ring"),
    (4, "heads2xring2"),
    (4, "auto"),
]


@pytest.mark.slow(except_for=20)
@pytest.mark.more(except_for=10)
@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize(("ranks", "strategy"), STRATEGIES)
def test_random_sharded_calls(ranks, strategy, seed):
    backend = BACKENDS[seed + 1] if seed < 2 else "torch"
    on_ranks(ranks, random_sharded_call, 100 * ranks + 30 * len(strategy) + seed, strategy, backend)


def sent_and_saved(options):
    parallel = SequenceParallel(strategy="heads", chunks=2)
    layer = seqfuse.nn.SelfAttention(64, 8, parallel=parallel, device=DEVICE, **options)
    parameters = sum(p.nbytes for p in layer.parameters())
    x = torch.randn(1, 10, 64, device=DEVICE, requires_grad=True)
    with traffic() as forward:
        y = layer(x, shard_sizes=(10, 10))
    with traffic() as backward:
        y.sum().backward()
    return sum(forward), sum(backward), saved_bytes(layer, x, shard_sizes=(10, 10)) - parameters


@pytest.mark.parametrize("qk_norm", ["rms", "layer", "rms_across_heads"])
def test_grouped_heads_send_the_formula_and_no_norm_saves_more(qk_norm):
    plain = on_ranks(2, sent_and_saved, {})[0]
    assert on_ranks(2, sent_and_saved, {"qk_norm": qk_norm})[0] == plain
    *sent, saved = on_ranks(2, sent_and_saved, {"qk_norm": qk_norm, "num_kv_heads": 4})[0]
    assert sent == [10 * (2 * 8 + 2 * 4) * 8 // 2] * 2
    assert saved < plain[2]


def steps_of_wans_layer():
    parallel, names = SequenceParallel(strategy="heads", chunks=4), []
    layer = seqfuse.nn.SelfAttention(32, 8, qk_norm="rms_across_heads", parallel=parallel)

    def note(steps, group):
        names.extend(executor._label(step).removeprefix("seqfuse: ") for step in steps)
        REAL_RUN(steps, executor.runtime_for(group, DEVICE))

    with running(note):
        layer.to(DEVICE)(torch.randn(1, 3, 32, device=DEVICE))
    return names


def test_a_norm_across_heads_keeps_the_pipeline():
    at = on_ranks(2, steps_of_wans_layer)[0].index
    assert at("start dispatch 0") < at("pack 1") < at("pack 3") < at("wait for dispatch 0")
    assert at("work 0") < at("start combine 0") < at("start dispatch 3") < at("work 1")


def ones(*shape, **options):
    return torch.ones(shape, **{"device": DEVICE} | options)


@pytest.mark.parametrize(
    ("kind", "name", "make"),
    [
        (ValueError, "kind", lambda: QKNorm(None, None, kind="l2")),
        (ValueError, "eps", lambda: QKNorm(None, None, eps=-1)),
        (TypeError, "k_weight", lambda: QKNorm(None, [1.0])),
        (ValueError, "q_bias", lambda: QKNorm(ones(8), None, q_bias=ones(8))),
        (ValueError, "k_bias", lambda: QKNorm(ones(8), None, kind="layer", k_bias=ones(8))),
        (ValueError, "qk_norm", lambda: seqfuse.nn.SelfAttention(8, 2, qk_norm="l2")),
        (ValueError, "num_kv_heads", lambda: seqfuse.nn.SelfAttention(8, 4, num_kv_heads=3)),
        (ValueError, "head_dim", lambda: seqfuse.nn.SelfAttention(8, 4, head_dim=0)),
        (TypeError, "out_bias", lambda: seqfuse.nn.SelfAttention(8, 4, out_bias=None)),
        (ValueError, "scale", lambda: seqfuse.nn.SelfAttention(8, 4, scale=float("nan"))),
    ],
)
def test_constructors_refuse(kind, name, make):
    with pytest.raises(kind, match=rf"\b{name}\b"):
        make()


def bad_calls():
    """For 4 heads of 8 and 2 key heads, at width 32."""
    q, k, layer = ones(32, 32), ones(16, 32), {"kind": "layer"}
    return [
        (TypeError, "qk_norm", {"qk_norm": "rms"}),
        (ValueError, "qk_norm.q_weight", {"qk_norm": QKNorm(ones(16), None)}),
        (ValueError, "qk_norm.k_weight", {"qk_norm": QKNorm(None, ones(32))}),
        (ValueError, "qk_norm.k_weight", {"qk_norm": QKNorm(None, ones(2, 8))}),
        (ValueError, "qk_norm.q_weight", {"qk_norm": QKNorm(ones(8, device="meta"), None)}),
        (
            ValueError,
            "qk_norm.q_bias",
            {"qk_norm": QKNorm(ones(32), None, **layer, q_bias=ones(8))},
        ),
        (ValueError, "q_norm_weight", {"qk_norm": QKNorm(None, None), "q_norm_weight": ones(8)}),
        (ValueError, "norm_eps", {"qk_norm": QKNorm(ones(8), None), "norm_eps": 1e-5}),
        (ValueError, "num_kv_heads", {"num_kv_heads": 3}),
        (ValueError, "num_kv_heads", {"num_kv_heads": None}),
        (TypeError, "num_kv_heads", {"num_kv_heads": 2.0}),
        (ValueError, "qkv_weight", {"qkv_weight": (q, k)}),
        (ValueError, "qkv_weight", {"qkv_weight": (q, k, q), "qkv_bias": None}),
        (ValueError, r"qkv_weight\[2\]", {"qkv_weight": (q, k, ones(16, 31))}),
        (TypeError, r"qkv_weight\[1\]", {"qkv_weight": (q, None, k)}),
        (ValueError, r"qkv_bias\[1\]", {"qkv_bias": (None, ones(32), None)}),
        (TypeError, "qkv_bias", {"qkv_weight": (q, k, k), "qkv_bias": 1.0}),
        (ValueError, "rope", {"rope": seqfuse.Rope(ones(4, 8), ones(4, 8))}),
    ]


def refusals(parallel):
    """With `parallel`, only the last rank makes each mistake."""
    case = Case((3,), 1, 4, 8, key_heads=2)
    good = case.block() | case.block_options() | {"parallel": parallel}
    for kind, name, change in bad_calls():
        with pytest.raises(kind, match=name):
            seqfuse.attention_block(**good | ({} if parallel and not dist.get_rank() else change))
    if parallel:
        norm = QKNorm(ones(8), None, kind=["rms", "layer"][dist.get_rank()])
        with pytest.raises(ValueError, match="ranks disagree on the kind of qk_norm"):
            seqfuse.attention_block(**good, qk_norm=norm)
    assert seqfuse.attention_block(**good).shape == (1, 3, 32)


def test_bad_calls_are_refused_on_every_rank():
    refusals(None)
    on_ranks(2, refusals, SequenceParallel())
