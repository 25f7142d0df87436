"""The `heads` strategy on real process groups, against one device in float64."""

import random
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import seqfuse
from seqfuse import SequenceParallel
from seqfuse.kernels.runtime.launch import recording
from tests.support import BACKENDS, DEVICE
from tests.support.cases import Case, check_attention, check_block, draw
from tests.support.compare import evaluate
from tests.support.ranks import on_ranks
from tests.support.sharded import sharded


def both_ops(case, backend, options, sizes=None, tell=False):
    parallel = SequenceParallel(strategy="heads", **options)
    with recording() as launches:
        if case.key_grid is None and case.key_heads is None:
            check_block(case, backend, sharded(seqfuse.attention_block, parallel, sizes, tell))
        if backend != "fused":
            check_attention(case, backend, sharded(seqfuse.attention, parallel, sizes, tell))
    return len(launches)


@pytest.mark.slow(except_for=24)
@pytest.mark.more(except_for=14)
@pytest.mark.parametrize("seed", range(36))
def test_random_cases(seed):
    rng = random.Random(seed)
    backend, ranks = rng.choice(["torch", *BACKENDS]), rng.choice([2, 3, 4])
    case = replace(draw(300 + seed, 90), heads=rng.choice([1, 2, 5, 8]), rope_shape=None)
    case = replace(case, head_dim=min(case.head_dim, 24))
    dim = rng.randint(1, len(case.grid))
    cuts = [0, *sorted(rng.randint(0, case.grid[dim - 1]) for _ in range(ranks - 1))]
    sizes = tuple(b - a for a, b in zip(cuts, [*cuts[1:], case.grid[dim - 1]], strict=True))
    options = {"dim": dim, "chunks": rng.choice([None, 1, 2, 3, 9])}
    launches = on_ranks(ranks, both_ops, case, backend, options, sizes, rng.random() < 0.5)
    assert bool(launches[0]) == (backend != "torch")


@pytest.mark.slow(except_for=6)
@pytest.mark.more(except_for=1)
@pytest.mark.parametrize("backend", ["torch", "fused"])
@pytest.mark.parametrize("dim", [1, 2, 3])
@pytest.mark.parametrize("window", [None, (3, 4, -1)])
def test_each_axis_with_global_positions(window, dim, backend):
    rope = {"rope": "adjacent", "rope_shape": (3, 4, 6, 5, 5, 8)}  # per sample and head
    case = Case((4, 6, 5), 3, 5, 8, window=window, causal=True, norm=True, **rope)
    on_ranks(2, both_ops, case, backend, {"dim": dim, "chunks": 3})


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize(
    "case",
    [
        Case((5,), heads=2, norm=True, lse=True),
        Case((0,), heads=4),
        Case((7,), samples=0, heads=4),
        Case((7,), heads=12, key_heads=6, rope="halves", lse=True),
        Case((9,), heads=5, key_grid=(3,), causal=True),
        Case((11,), heads=5, key_lengths=(3, 11)),
        Case((150,), samples=1, heads=6, norm=True),
    ],
    ids=["idle ranks", "no tokens", "no samples", "GQA", "other keys", "key_lengths", "long"],
)
def test_awkward_shapes(case, backend):
    on_ranks(4, both_ops, case, backend, {"chunks": 2})


def with_bias(shape, backend):
    case, parallel = Case((3, 4), heads=5), SequenceParallel(None, 2, "heads", 3)
    check_attention(case, backend, sharded(seqfuse.attention, parallel), bias=case.random(*shape))
    check_block(case, backend, sharded(seqfuse.attention_block, parallel), bias=case.random(*shape))


@pytest.mark.parametrize("shape", [(2, 5, 12, 12), (12,)])
@pytest.mark.parametrize("backend", ["torch", "fused"])
def test_bias_describes_the_whole_sequence(shape, backend):
    on_ranks(2, with_bias, shape, backend)


def dropout_as_on_one_device(window, backend):
    tensors = Case((4, 5), heads=5).block()
    results = []
    for op in (
        seqfuse.attention_block,
        sharded(seqfuse.attention_block, SequenceParallel(None, 2, "heads", 2)),
    ):
        torch.manual_seed(3)
        options = {"num_heads": 5, "window": window, "dropout_p": 0.4}
        with seqfuse.use_backend(backend if results else "torch"):
            results.append(evaluate(lambda op=op, o=options, **t: op(**t, **o), tensors))
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("window", [None, (3, 2)])
@pytest.mark.parametrize("backend", ["torch", "fused"])
def test_dropout_masks_are_global(window, backend):
    on_ranks(3, dropout_as_on_one_device, window, backend)


def on_mesh_axes():
    mesh = init_device_mesh(DEVICE.type, (2, 2), mesh_dim_names=("data", "sequence"))
    case = Case((7,), heads=3, norm=True)
    for axis in mesh.mesh_dim_names:  # "data" joins ranks 0 and 2: group ranks are not global
        check_block(
            case,
            "torch",
            sharded(seqfuse.attention_block, SequenceParallel(mesh[axis].get_group())),
        )
    tensors = case.qkv()
    by_mesh, by_group = (
        seqfuse.attention(**tensors, parallel=SequenceParallel(group))
        for group in (mesh["data"], mesh["data"].get_group())
    )
    assert torch.equal(by_mesh, by_group)
    with pytest.raises(ValueError, match="1-D DeviceMesh"):
        SequenceParallel(mesh)


def test_subgroups_and_meshes():
    on_ranks(4, on_mesh_axes)


def count_collectives(tell):
    case, calls, real = Case((6,), heads=8), [], dist.all_to_all_single
    tensors = {name: t.requires_grad_() for name, t in case.block().items()}

    def counting(output, source, *rest, **options):
        calls.append((source.dtype, source.numel()))
        return real(output, source, *rest, **options)

    dist.all_to_all_single = counting
    try:
        options = {"parallel": SequenceParallel(chunks=4), "shard_sizes": (6, 6) if tell else None}
        seqfuse.attention_block(**tensors, num_heads=8, **options).sum().backward()
    finally:
        dist.all_to_all_single = real
    data = [count for dtype, count in calls if dtype == torch.float32]
    assert len(calls) - len(data) == (0 if tell else 1)
    assert len(data) == 4 * 4  # chunks, there and back, forward and backward
    assert sum(data) == 2 * 4 * tensors["x"].numel()


@pytest.mark.parametrize("tell", [False, True])
def test_nothing_else_travels(tell):
    on_ranks(2, count_collectives, tell)
