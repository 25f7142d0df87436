"""On a group that has NCCL alone, a repeated call never makes the host wait for the GPU."""

import functools

import pytest
import torch
import torch.distributed as dist

import seqfuse
from seqfuse.compat import opensora
from seqfuse.integrations.diffusers import parallelize
from tests.integrations import models
from tests.support.cases import Case
from tests.support.gpu_stand_in import simulated_gpu, without_gpu
from tests.support.ranks import on_ranks

pytestmark = without_gpu
CASE = Case((2, 5, 3), samples=1, heads=4, head_dim=8, dtype=torch.float16)


def syncs_of(step, backend="auto"):
    """Of the second call. The first copies its tables to the GPU."""
    with simulated_gpu() as gpu, seqfuse.use_backend(backend):
        step()
        gpu.syncs.clear()
        step()
    return gpu.syncs


def default_call(window, strategy, backend):
    """As in the README: neither the layer nor `gather` is told the sizes."""
    parallel, x = seqfuse.SequenceParallel(dim=2, strategy=strategy), CASE.random(1, 2, 5, 3, 16)
    layer = seqfuse.nn.SelfAttention(16, 2, window=window, qk_norm=True, parallel=parallel).half()

    def step():
        rope = seqfuse.Rope.axial(CASE.grid, (2, 2, 4), device="cuda")
        seqfuse.gather(layer(seqfuse.split(x, 2), rope=rope), 2).square().mean().backward()

    return syncs_of(step, backend)


@pytest.mark.parametrize(
    ("window", "strategy", "backend"),
    [
        ((-1, 2, 2), "auto", "auto"),
        ((-1, 1, 1), "auto", "auto"),
        (None, "heads", "torch"),
        ((-1, 2, 2), "windows", "torch"),
        ((1, -1, -1), "ring", "torch"),
        (None, "ring", "auto"),
    ],
)
def test_the_default_sharded_call(window, strategy, backend):
    assert on_ranks(2, default_call, window, strategy, backend) == [[], []]


def other_layers():
    opensora.set_sequence_parallel_group(dist.group.WORLD)
    parallel, x = seqfuse.SequenceParallel(), torch.randn(2, 3 + dist.get_rank(), 16)
    multihead = seqfuse.nn.MultiheadAttention(16, 2, batch_first=True, parallel=parallel)
    spatial, cross = opensora.SeqParallelAttention(16, 2), seqfuse.nn.CrossAttention(16, 2)
    column = seqfuse.nn.ColumnParallelLinear(16, 4, sequence_dim=1)

    def step():
        y = cross(spatial(multihead(x, x, x, need_weights=False)[0]), x[:1, :3], [1, 2])
        column(cross(y, x[:1, :3], torch.tensor([2, 1]))).sum().backward()

    try:
        return syncs_of(step, "torch")
    finally:
        opensora.set_sequence_parallel_group(None)


def test_the_other_layers_that_exchange_sizes():
    assert on_ranks(2, other_layers) == [[], []]


def with_a_pattern(name, backend, strategy=None):
    """Its values live on the GPU, or come from the host in each call."""
    parallel = strategy and seqfuse.SequenceParallel(strategy=strategy)
    cache = functools.cache(seqfuse.KVCache)  # within the simulation
    q = CASE.random(1, 14 if strategy else 26, 2, 16).requires_grad_()
    flat, kept = {"grid": (4, 6), "replicated": (2, 0)}, torch.eye(4).bool()[None, None]
    biases = {"relative_bias": CASE.random(2, 3, 3), "bias": CASE.random(26)}
    biases, lengths = {n: t.requires_grad_() for n, t in biases.items()}, torch.tensor([20, 6])
    options = {
        "Neighborhood": lambda: flat | biases | {"pattern": seqfuse.Neighborhood(3)},
        "window": lambda: biases | {"grid": (2, 13), "window": (2, 4)},
        "BlockSparse": lambda: flat | {"pattern": seqfuse.BlockSparse.from_mask(kept, (2, 3))},
        "TopBlocks": lambda: flat | {"pattern": seqfuse.TopBlocks((2, 3), 0.5)},
        "Packed": lambda: {"pattern": seqfuse.Packed(lengths), "causal": True},
        "Packed from a list": lambda: {"pattern": seqfuse.Packed([20, 6])},
        "cache": lambda: {"cache": cache()},
    }[name]

    def step():
        seqfuse.attention(q, q, q, parallel=parallel, **options()).sum().backward()
        if name == "cache":
            cache().commit()

    return syncs_of(step, backend)


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "name",
    ["Neighborhood", "window", "BlockSparse", "TopBlocks", "Packed", "Packed from a list", "cache"],
)
def test_a_pattern(name, backend):
    assert with_a_pattern(name, backend) == []


@pytest.mark.parametrize(("name", "strategy"), [("Neighborhood", "halo"), ("cache", "heads")])
def test_a_sharded_pattern(name, strategy):
    assert on_ranks(2, with_a_pattern, name, "torch", strategy) == [[], []]


def diffusers_model(family, mode):
    model, inputs = models.build(family, (2, 2, 2))
    parallel = functools.cache(lambda: parallelize(model, inputs=mode))  # within the simulation
    return syncs_of(lambda: parallel()(**inputs)[0].sum().backward(), "torch")


@pytest.mark.more(except_for=1)
@pytest.mark.parametrize("family", ["wan", "cogvideox", "latte"])
def test_a_parallelized_model(family):
    assert on_ranks(2, diffusers_model, family, "broadcast") == [[], []]


def test_a_model_that_checks_its_inputs_reads_only_their_fingerprint():
    for syncs in on_ranks(2, diffusers_model, "wan", "check"):
        assert len(syncs) == 1 and "integrations.packing" in syncs[0]


def as_product(line):
    """The syncs of `line`, had seqfuse run it."""
    with simulated_gpu() as gpu:
        host = "host = torch.arange(3, device='cpu')"
        exec(f"{host}; {line}", {"__name__": "seqfuse.planted", "torch": torch, "x": torch.ones(3)})
    return gpu.syncs


@pytest.mark.parametrize(
    "line",
    [
        "x.tolist()",
        "int(x.sum())",
        "bool(x.any())",
        "x.cpu()",
        "x[x > 0]",
        "x[host]",
        "x.copy_(host)",
        "(host + 1).to(x.device)",
        "torch.tensor([1], device=x.device)",
    ],
)
def test_a_planted_sync_shows(line):
    assert len(as_product(line)) == 1


def test_work_on_one_side_is_no_sync_and_work_on_both_is_an_error():
    assert as_product("(host * 2).tolist(); x + host.to(x.device, non_blocking=True)") == []
    with pytest.raises(RuntimeError, match="same device"):
        as_product("x + host")


def errors_are_shared():
    rank, parallel = dist.get_rank(), seqfuse.SequenceParallel()
    q = CASE.random(1, 2 + rank, 2, 8)
    with simulated_gpu() as gpu, seqfuse.use_backend("torch"):
        with pytest.raises(TypeError, match="causal must be True or False"):
            seqfuse.attention(q, q, q, causal=rank or False, parallel=parallel)
        with pytest.raises(ValueError, match="ranks disagree on scale"):
            seqfuse.attention(q, q, q, scale=1.0 + (rank == 2), parallel=parallel)
        with pytest.raises(ValueError, match="dim must be an axis"):
            seqfuse.gather(q, 7 if rank == 1 else 1)
        assert seqfuse.gather(seqfuse.attention(q, q, q, parallel=parallel), 1).shape[1] == 9
    return gpu.syncs


def test_every_rank_still_raises():
    assert on_ranks(3, errors_are_shared) == [[]] * 3
