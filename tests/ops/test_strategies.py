"""Every strategy on real process groups, against one device in float64."""

import random
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

import seqfuse
from seqfuse import SequenceParallel
from seqfuse.kernels.runtime.launch import recording
from tests.support import BACKENDS
from tests.support.cases import Case, check_attention, check_block, draw
from tests.support.compare import evaluate
from tests.support.ranks import on_ranks
from tests.support.sharded import cut, sharded
from tests.support.traffic import traffic

STRATEGIES = {
    2: ["windows", "ring", "auto"],
    3: ["windows", "ring", "auto"],
    4: ["windows", "ring", "heads2xring2", "auto"],
    8: ["windows", "ring", "heads4xring2", "heads2xring4", "heads", "auto"],
}


def random_call(seed, ranks, strategy, backend):
    """Any pattern, axis, shards, masks, GQA and replicated tokens."""
    rng = random.Random(seed)
    case = draw(seed, 150 if backend == "torch" else 40)
    heads = rng.choice([1, 2, 5, 6] if backend == "torch" else [1, 3])
    case = replace(case, heads=heads, head_dim=min(case.head_dim, 16), rope_shape=None)
    if rng.random() < 0.3:
        case = replace(case, window=None, shift=None)
    dim, replicated, more = rng.randint(1, len(case.grid)), (0, 0), {}
    if case.window is None and len(case.grid) == 1 and rng.random() < 0.7:
        replicated = cut(rng, rng.randint(0, case.grid[0]), 2)
    sizes = cut(rng, case.grid[dim - 1] - sum(replicated), ranks) if rng.random() < 0.6 else None
    keys = case.grid
    if case.window is None and not case.rope and not any(replicated) and rng.random() < 0.5:
        keys, sizes = tuple(rng.randint(1, 2 * n) for n in case.grid), None
        case = replace(case, key_grid=keys)
    if case.window is None and rng.random() < 0.4:
        lengths = tuple(rng.randint(0, torch.Size(keys).numel()) for _ in range(case.samples))
        case = replace(case, key_lengths=lengths)
    if case.window is None and rng.random() < 0.4:
        full = case.samples, heads, torch.Size(case.grid).numel(), torch.Size(keys).numel()
        more["bias"] = case.random(*(n if rng.random() < 0.6 else 1 for n in full))
    parallel = SequenceParallel(None, dim, strategy, rng.choice([None, 1, 2, 3]))
    layout = parallel, sizes, sizes is not None and rng.random() < 0.5, replicated

    if case.key_grid is None:
        check_block(case, backend, sharded(seqfuse.attention_block, *layout), **more)
    if heads == 6:
        case = replace(case, key_heads=rng.choice([1, 2, 3]))
    check_attention(case, backend, sharded(seqfuse.attention, *layout), **more)


@pytest.mark.slow(except_for=30)
@pytest.mark.more(except_for=14)
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(("ranks", "strategy"), [(n, s) for n in (2, 3, 4) for s in STRATEGIES[n]])
def test_random_calls(ranks, strategy, seed):
    backend = BACKENDS[seed + 1] if seed < 2 else "torch"
    on_ranks(ranks, random_call, 1000 * ranks + 50 * len(strategy) + seed, ranks, strategy, backend)


@pytest.mark.more
@pytest.mark.parametrize("strategy", STRATEGIES[8])
def test_eight_ranks(strategy):
    for seed in range(3):
        on_ranks(8, random_call, 10 * len(strategy) + seed, 8, strategy, "torch")


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("strategy", ["heads", *STRATEGIES[4]])
def test_many_random_calls(strategy, backend):
    for seed in range(150 if backend == "torch" else 20):
        on_ranks(4, random_call, 20_000 + seed, 4, strategy, backend)


def dropout_as_on_one_device(strategy, options, backend, replicated):
    grid = (19,) if any(replicated) else (4, 5)
    case = Case(grid, heads=3, head_dim=8)
    parallel = SequenceParallel(dim=len(grid), strategy=strategy, chunks=2)
    tensors, results = case.block(), []
    if options.pop("bias", False):
        tensors["bias"] = case.random(3, 20, 20)
    options |= {"num_heads": 3, "dropout_p": 0.4}
    block = seqfuse.attention_block
    for op in (block, sharded(block, parallel, replicated=replicated)):
        torch.manual_seed(3)
        with seqfuse.use_backend(backend if results else "torch"):
            results.append(evaluate(lambda op=op, **t: op(**t, **options), tensors))
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)


@pytest.mark.slow(except_for=2)
@pytest.mark.more(except_for=1)
@pytest.mark.parametrize("backend", ["torch", "fused"])
@pytest.mark.parametrize(
    ("strategy", "options", "replicated"),
    [
        ("windows", {"window": (3, 2), "shift": (0, 1)}, (0, 0)),
        ("windows", {"window": (-1, 1)}, (0, 0)),
        ("ring", {"window": (-1, 4)}, (0, 0)),  # one window is cut, and one is too short
        ("ring", {"bias": True}, (0, 0)),
        ("ring", {}, (2, 3)),
        ("heads2xring2", {"causal": True}, (0, 0)),
    ],
)
def test_dropout_masks_are_global(strategy, options, replicated, backend):
    on_ranks(4, dropout_as_on_one_device, strategy, options, backend, replicated)


def masked_by_a_large_number(causal, backend):
    case = Case((11,), samples=1, causal=causal, lse=True)
    bias = torch.zeros(11, 11).index_fill_(0, torch.tensor([4, 9]), torch.finfo().min)
    op = sharded(seqfuse.attention, SequenceParallel(strategy="ring"), (7, 1, 3))
    tensors, options = case.qkv(), {"bias": bias.to(case.random(0)), "causal": causal}
    with seqfuse.use_backend(backend):
        ours = evaluate(lambda **t: op(**t, **options), tensors)
        torch.testing.assert_close(
            ours, evaluate(lambda **t: seqfuse.attention(**t, **options), tensors)
        )


@pytest.mark.more(except_for=1)
@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("causal", [False, True])
def test_a_ring_weighs_keys_equally_in_a_row_that_is_masked_by_a_large_number(causal, backend):
    on_ranks(3, masked_by_a_large_number, causal, backend)


def cotangents_that_differ(strategy):
    rank, (front, back), sizes = dist.get_rank(), (3, 2), (4, 0, 5)
    layer = seqfuse.nn.SelfAttention(8, 2, causal=True, qk_norm=True, dtype=torch.float64)
    x, pulls = torch.randn(2, 14, 8).double().requires_grad_(), torch.randn(3, 2, 14, 8).double()
    rows = [
        [*range(front), *range(3 + sum(sizes[:r]), 3 + sum(sizes[: r + 1])), 12, 13]
        for r in range(3)
    ]
    leaves, whole = [x, *layer.parameters()], layer(x)
    expected = torch.autograd.grad(
        sum((whole * pulls[r])[:, rows[r]].sum() for r in range(3)), leaves
    )

    layer.parallel = SequenceParallel(strategy=strategy)
    y = layer(x[:, rows[rank]], shard_sizes=sizes, replicated=(front, back))
    torch.testing.assert_close(y, whole[:, rows[rank]])
    grads = torch.autograd.grad((y * pulls[rank][:, rows[rank]]).sum(), leaves)
    for grad in grads:
        dist.all_reduce(grad)
    torch.testing.assert_close(grads, expected)


@pytest.mark.parametrize("strategy", ["heads", "windows", "ring"])
def test_replicated_tokens_sum_the_ranks_cotangents(strategy):
    on_ranks(3, cotangents_that_differ, strategy)


def sent(grid, window, dim, strategy):
    """Elements that leave this rank in forward and in backward, and the kernels launched."""
    parallel = SequenceParallel(dim=dim, strategy=strategy)
    layer = seqfuse.nn.SelfAttention(16, 4, window=window, parallel=parallel)
    x = Case(grid, samples=1).random(1, *grid, 16)
    sizes = [len(shard) for shard in torch.arange(grid[dim - 1]).chunk(4)]
    x = seqfuse.split(x, dim, sizes=sizes).requires_grad_()
    with traffic() as forward:
        y = layer.to(x)(x, shard_sizes=sizes)
    with traffic() as backward:
        y.sum().backward()
    return forward, backward


@pytest.mark.parametrize(
    ("window", "dim"), [((-1, 1, 1), 2), ((-1, 1, 1), 3), ((1, -1, -1), 1), ((-1, 2, 5), 3)]
)
def test_nothing_travels_when_no_group_crosses_a_shard(window, dim):
    assert on_ranks(4, sent, (4, 7, 20), window, dim, "auto") == [([], [])] * 4


@pytest.mark.parametrize(("dim", "share"), [(1, 0.55), (2, 0.25), (3, 0.25)])
def test_auto_sends_a_share_of_what_heads_sends(dim, share):
    def total(strategy):
        results = on_ranks(4, sent, (4, 45, 80), (-1, 8, 8), dim, strategy)
        forward, backward = (sum(sum(result[i]) for result in results) for i in range(2))
        assert forward == backward
        return forward

    assert total("heads") == 4 * (4 * 45 * 80) * 16 * 3 // 4
    assert 0 < total("auto") <= share * total("heads")


def kernels_under_windows():
    parallel = SequenceParallel(strategy="windows", chunks=1)
    case = Case((6, 4), window=(4, 2), norm=True)
    with recording() as launches, seqfuse.use_backend("fused"), torch.no_grad():
        sharded(seqfuse.attention_block, parallel)(**case.block(), **case.options(), num_heads=2)
    return launches


def test_windows_keeps_the_layer_in_one_launch():
    assert on_ranks(2, kernels_under_windows) == [["block_forward"]] * 2
