"""`JointAttention` against the formula and against diffusers' own layer."""

import copy
import random

import pytest
import torch
import torch.distributed as dist
from diffusers.models.transformers.transformer_flux import FluxAttention

import seqfuse
from seqfuse import SequenceParallel
from seqfuse.nn import JointAttention
from tests.support import BACKENDS, DEVICE, layers
from tests.support.cases import DTYPES, Case
from tests.support.compare import evaluate
from tests.support.joint import as_function, check_joint
from tests.support.ranks import on_ranks
from tests.support.sharded import cut
from tests.support.traffic import traffic


def random_call(seed, backend, strategy=None):
    rng = random.Random(seed)
    key_heads, most = rng.choice([1, 2, 3, 4]), 40 if backend == "torch" else 12
    heads, head_dim = key_heads * rng.choice([1, 1, 2]), rng.choice([4, 8, 24])
    tokens, text = rng.randint(1, most), rng.choice([0, 1, 3, 7, 7, 9])
    case = Case((tokens + text,), rng.randint(1, 3), heads, head_dim, DTYPES[seed % 3])
    layer = JointAttention(
        20,
        heads,
        context_dim=rng.choice([None, 12]),
        context_first=rng.random() < 0.5,
        causal=rng.random() < 0.3,
        qkv_bias=rng.random() < 0.7,
        out_bias=rng.random() < 0.7,
        qk_norm=rng.choice([False, "rms", "rms", "layer", "rms_across_heads"]),
        num_kv_heads=key_heads,
        head_dim=head_dim,
        scale=rng.choice([None, 0.2]),
        softcap=rng.choice([None, None, None, 3.0]),
        parallel=strategy and SequenceParallel(None, 1, strategy, rng.choice([None, 1, 2, 3])),
    )
    layer = layers.randomised(layer).to(DEVICE, case.dtype)
    hooked = rng.choice([None, None, None, "qkv", "context_proj", "context_k_norm"])
    if hooked:
        layer.get_submodule(hooked).register_forward_hook(lambda *_: None)
    tensors = {"x": case.random(case.samples, tokens, 20)}
    tensors["context"] = case.random(case.samples, text, layer.context_dim)
    options = {}
    if rng.random() < 0.7:
        angles = 6 * torch.rand(tokens + text, 1, head_dim).to(DEVICE)
        options["rope"] = seqfuse.Rope(
            angles.cos(), angles.sin(), rng.choice(["adjacent", "halves"])
        )
    if rng.random() < 0.3:
        options["key_lengths"] = [rng.randint(1, tokens + text) for _ in range(case.samples)]
    if rng.random() < 0.3:
        tensors["bias"] = case.random(
            case.samples, 1, rng.choice([1, tokens + text]), tokens + text
        )
    sizes = strategy and cut(rng, tokens, dist.get_world_size())
    with seqfuse.use_backend(backend), seqfuse.explain() as records:
        check_joint(layer, tensors, sizes, rng.random() < 0.5, **options)
    (record,) = records
    assert record.fused_projections == (not hooked and strategy != "windows")
    assert not hooked or record.reason.startswith(hooked)


@pytest.mark.slow(except_for=18)
@pytest.mark.more(except_for=8)
@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize("backend", BACKENDS)
def test_on_one_device(backend, seed):
    random_call(seed, backend)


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
def test_on_shards(ranks, strategy, seed):
    backend = BACKENDS[seed + 1] if seed < 2 else "torch"
    on_ranks(ranks, random_call, 100 * ranks + 30 * len(strategy) + seed, backend, strategy)


def small(parallel=None, **options):
    options = {"context_dim": 12, "qk_norm": True, "parallel": parallel} | options
    layer = layers.randomised(JointAttention(16, 4, **options)).to(DEVICE)
    return layer, {"x": Case(()).random(2, 6, 16), "context": Case(()).random(2, 3, 12)}


def test_the_state():
    names = [f"{child}.{name}" for child in ("qkv", "proj") for name in ("weight", "bias")]
    names += ["q_norm.weight", "k_norm.weight"]
    assert set(small()[0].state_dict()) == {p + name for p in ("", "context_") for name in names}


def test_each_streams_norm_and_rope_are_in_its_projections_epilogue(launches):
    layer, tensors = small()
    with seqfuse.use_backend("fused"), torch.no_grad():
        layer(**tensors, rope=seqfuse.Rope.sequence(9, 4, device=DEVICE))
    assert launches == ["qkv_forward"] * 2 + ["short_forward"] + ["linear_forward"] * 2


def test_it_is_fluxs_layer():
    flux = FluxAttention(16, 4, 4, bias=True, added_kv_proj_dim=16, out_dim=16, eps=1e-6)
    flux, layer = layers.randomised(flux).to(DEVICE), small(context_dim=16)[0]
    theirs, state = flux.state_dict(), {}
    for prefix, qkv, norm, out in (
        ("", "to_{}", "norm_{}", "to_out.0"),
        ("context_", "add_{}_proj", "norm_added_{}", "to_add_out"),
    ):
        for name in ("weight", "bias"):
            pieces = [theirs[f"{qkv.format(side)}.{name}"] for side in "qkv"]
            state[f"{prefix}qkv.{name}"] = torch.cat(pieces)
            state[f"{prefix}proj.{name}"] = theirs[f"{out}.{name}"]
        state |= {f"{prefix}{s}_norm.weight": theirs[f"{norm.format(s)}.weight"] for s in "qk"}
    layer.load_state_dict(state)
    x, context = Case(()).random(2, 6, 16), Case(()).random(2, 3, 16)
    rope = seqfuse.Rope.sequence(9, 4, device=DEVICE)
    expected = flux(x, context, image_rotary_emb=(rope.cos[:, 0], rope.sin[:, 0]))
    torch.testing.assert_close(layer(x, context, rope=rope), expected)


@pytest.mark.parametrize("used", [0, 1])
def test_one_result_may_go_unused(used):
    layer, tensors = small()
    state = dict(layer.named_parameters())
    results = [
        evaluate(lambda f=f, **given: f(**given)[used], tensors)
        for f in (layer, lambda **given: layers.joint_attention(layer, state, **given))
    ]
    torch.testing.assert_close(*results)


def ranks_with_cotangents_of_their_own(strategy, qk_norm):
    rank, sizes = dist.get_rank(), (4, 0, 2)
    single, tensors = small(qk_norm=qk_norm, context_first=False)
    layer, pulls = copy.deepcopy(single), Case(()).random(3, 2, 3, 12)
    layer.parallel = SequenceParallel(strategy=strategy, chunks=2)
    x, context = (tensor.requires_grad_() for tensor in tensors.values())
    y, y_context = single(x, context)
    loss = y.square().sum() + (y_context * pulls.sum(0)).sum()
    expected = torch.autograd.grad(loss, [x, context, *single.parameters()])

    y, y_context = layer(x.split(sizes, 1)[rank], context, shard_sizes=sizes)
    loss = y.square().sum() + (y_context * pulls[rank]).sum()
    grads = torch.autograd.grad(loss, [x, context, *layer.parameters()])
    for grad in grads:
        dist.all_reduce(grad)
    torch.testing.assert_close(grads, expected, rtol=1e-4, atol=1e-4)
    return y_context.detach().cpu()


@pytest.mark.parametrize(
    ("strategy", "qk_norm"), [("heads", "rms"), ("heads", "rms_across_heads"), ("ring", "layer")]
)
def test_the_context_is_replicated(strategy, qk_norm):
    first, *others = on_ranks(3, ranks_with_cotangents_of_their_own, strategy, qk_norm)
    assert all(torch.equal(first, other) for other in others)


def sent_by_heads():
    layer, tensors = small(SequenceParallel(strategy="heads", chunks=2))
    with traffic() as sent:
        layer(**tensors, shard_sizes=(6, 6))
    return sum(sent)


def test_the_context_sends_only_its_results():
    assert on_ranks(2, sent_by_heads) == [2 * (4 * 6 + 3) * 16 // 2] * 2


def dropout(strategy):
    layer, tensors = small(dropout=0.3)
    results, state = [], dict(layer.named_parameters())
    for layer.parallel in (None, SequenceParallel(strategy=strategy)):
        torch.manual_seed(2)
        results.append(evaluate(as_function(layer), tensors | state))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    layer.parallel = None
    assert not torch.allclose(layer.eval()(**tensors)[0], results[0]["output 0"])


def test_dropout_is_as_on_one_device():
    on_ranks(2, dropout, "heads")


def compiled(parallel, backend, options):
    torch.compiler.reset()
    layer, tensors = small(parallel, **options)
    function = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for tokens, text in ((6, 3), (9, 5)):
        tensors = {"x": Case(()).random(2, tokens, 16), "context": Case(()).random(2, text, 12)}
        rope = seqfuse.Rope.sequence(tokens * (2 if parallel else 1) + text, 4, device=DEVICE)
        results = []
        for variant in (function, layer):
            layer.zero_grad()
            with torch._dynamo.config.patch(error_on_recompile=tokens > 6):
                found = evaluate(lambda f=variant, r=rope, **t: f(**t, rope=r), tensors)
            results.append((found, [parameter.grad for parameter in layer.parameters()]))
        torch.testing.assert_close(*results)


def test_compiled():
    compiled(None, "aot_eager", {"qk_norm": "layer", "num_kv_heads": 2, "scale": 0.3})


@pytest.mark.parametrize(
    ("strategy", "backend"),
    [
        pytest.param(
            s, b, marks=pytest.mark.more if (s, b) == ("heads", "aot_eager") else pytest.mark.slow
        )
        for s in ("heads", "windows", "ring")
        for b in ("aot_eager", "inductor")
    ],
)
def test_compiled_on_shards(strategy, backend):
    parallel = SequenceParallel(strategy=strategy, chunks=2)
    on_ranks(2, compiled, parallel, backend, {"qk_norm": "rms_across_heads"})


def test_exported():
    layer, tensors = small(qk_norm="layer")
    program = torch.export.export(layer, (), tensors)
    assert "seqfuse.joint_attention_block" in str(program.graph)
    torch.testing.assert_close(evaluate(program.module(), tensors), evaluate(layer, tensors))


def refusals(parallel):
    """With `parallel`, only the last rank makes each mistake."""
    layer, good = small(parallel)
    x, context = good.values()
    for kind, name, change in (
        (ValueError, "x", {"x": x[..., :12]}),
        (ValueError, "x", {"x": x[:, None]}),
        (ValueError, "context", {"context": x}),
        (ValueError, "context", {"context": context[:1]}),
        (ValueError, "context", {"context": context.to("meta")}),
        (TypeError, "context", {"context": context.double()}),
        (TypeError, "context", {"context": None}),
        (ValueError, "rope", {"rope": seqfuse.Rope.sequence(6, 4, device=DEVICE)}),
    ):
        with pytest.raises(kind, match=rf"\b{name}\b"):
            layer(**good | ({} if parallel and not dist.get_rank() else change))
    if parallel:
        with pytest.raises(ValueError, match="ranks disagree"):
            layer(x, context[:, dist.get_rank() :])
    assert layer(**good)[1].shape == context.shape


def test_bad_calls_are_refused_on_every_rank():
    refusals(None)
    on_ranks(2, refusals, SequenceParallel())
