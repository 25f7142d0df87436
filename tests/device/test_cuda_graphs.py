"""Training under `torch.compile(mode="reduce-overhead")`, which on a GPU replays CUDA graphs."""

import pytest
import torch
from torch._inductor import cudagraph_trees

import seqfuse
from tests.support import DEVICE, ON_GPU
from tests.support.ranks import on_ranks

OPTIONS = {"qk_norm": True, "device": DEVICE, "dtype": torch.bfloat16}
BACKENDS = ["auto", "fused", "torch"] if ON_GPU else ["auto"]


def assert_follows_its_inputs(layer, shape, options_at):
    """Inductor warms up, records, and then replays. `options_at(step)` gives further arguments."""
    torch.compiler.reset()
    compiled = torch.compile(layer, mode="reduce-overhead", fullgraph=True)
    for step in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        x, dy = (torch.randn(shape).to(DEVICE, torch.bfloat16) for _ in range(2))
        leaves, options, results = [x.requires_grad_(), *layer.parameters()], options_at(step), []
        for function in (compiled, layer):  # first, so that it is the one to build the tables
            y = function(x, **options)
            results.append([t.detach().clone() for t in (y, *torch.autograd.grad(y, leaves, dy))])
        for got, expected in zip(*results, strict=True):
            # PyTorch's kernels sum in any order. Stale inputs would give errors near 100%.
            assert (got - expected).float().norm() <= 0.01 * expected.float().norm()


def graphs_were_recorded():
    manager = cudagraph_trees.get_manager(DEVICE.index, create_if_none_exists=False)
    return manager is not None and any(True for _ in manager.get_roots())


@pytest.mark.parametrize("backend", BACKENDS)
def test_windows_with_rope(backend):
    layer = seqfuse.nn.SelfAttention(64, 2, window=(3, 2), **OPTIONS)
    rope = seqfuse.Rope.axial((7, 5), (16, 16), device=DEVICE)
    with seqfuse.use_backend(backend):
        assert_follows_its_inputs(layer, (2, 7, 5, 64), lambda step: {"rope": rope})
    assert not ON_GPU or graphs_were_recorded()


@pytest.mark.parametrize("where", sorted({"cpu", DEVICE.type}))
def test_new_key_lengths_at_each_step(where):
    def options_at(step):
        return {"key_lengths": torch.tensor([1 + step, 9 - 2 * step], device=where)}

    assert_follows_its_inputs(seqfuse.nn.SelfAttention(64, 2, **OPTIONS), (2, 9, 64), options_at)
    assert where == "cpu" or graphs_were_recorded()


def sharded(sizes):
    layer = seqfuse.nn.SelfAttention(64, 2, parallel=seqfuse.SequenceParallel(), **OPTIONS)
    assert_follows_its_inputs(layer, (2, 6, 64), lambda step: {"shard_sizes": sizes})


@pytest.mark.parametrize("sizes", [None, (6, 6)], ids=["sizes exchanged", "sizes given"])
def test_a_sharded_layer(sizes):
    on_ranks(2, sharded, sizes)
