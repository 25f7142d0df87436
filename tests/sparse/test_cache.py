"""Chunk after chunk with a `KVCache` gives `ChunkCausal`'s numbers."""

import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import seqfuse
from tests.support import DEVICE, patterns
from tests.support.layers import randomised
from tests.support.ranks import on_ranks
from tests.support.traffic import traffic

CHUNK, GRID = 2, (8, 3, 2)


def new_layer(qk_norm="rms", **options):
    layer = seqfuse.nn.SelfAttention(16, 4, num_kv_heads=2, head_dim=8, qk_norm=qk_norm, **options)
    return randomised(layer).to(DEVICE)


def frames_of(rope, first):
    return seqfuse.Rope(*(table[first : first + CHUNK] for table in (rope.cos, rope.sin)))


def rolled_out(window, sink, backend, qk_norm="rms", dim=None, compiler=None):
    layer, cache = new_layer(qk_norm), seqfuse.KVCache(window, sink)
    x = torch.randn(2, *GRID, 16).to(DEVICE)
    rope = seqfuse.Rope.axial(GRID, (4, 2, 2), device=DEVICE)
    with seqfuse.use_backend("torch"):
        expected = layer(x, rope=rope, pattern=seqfuse.ChunkCausal(CHUNK, window, sink))
    layer.parallel = dim and seqfuse.SequenceParallel(dim=dim)
    run = layer if compiler is None else torch.compile(layer, fullgraph=True, backend=compiler)
    for first in range(0, GRID[0], CHUNK):
        chunk = x[:, first : first + CHUNK]
        chunk = seqfuse.split(chunk, dim) if dim else chunk
        with seqfuse.use_backend(backend), torch.no_grad():
            for scale in (3, 1):  # a denoising step comes first
                y = run(scale * chunk, rope=frames_of(rope, first), cache=cache)
        cache.commit()
        assert_close(seqfuse.gather(y, dim) if dim else y, expected[:, first : first + CHUNK])
    assert cache.frames == GRID[0]
    return cache.nbytes


@pytest.mark.parametrize(("window", "sink"), [(None, 0), (None, 1), (2, 0), (5, 0), (4, 1), (6, 3)])
def test_a_rollout(window, sink):
    frame = 2 * 2 * 6 * 2 * 8 * 4
    assert rolled_out(window, sink, "torch") == (window or GRID[0]) * frame


@pytest.mark.more
@pytest.mark.parametrize("backend", ["triton", "fused"])
def test_a_rollout_on_triton(backend):
    rolled_out(5, 1, backend)


@pytest.mark.parametrize(("ranks", "qk_norm", "dim"), [(2, "rms_across_heads", 2), (3, "layer", 1)])
def test_a_sharded_rollout_keeps_each_head_once(ranks, qk_norm, dim):
    assert sum(on_ranks(ranks, rolled_out, 5, 1, "torch", qk_norm, dim)) == rolled_out(
        5, 1, "torch"
    )


@pytest.mark.more
def test_one_graph_serves_all_steps():
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    rolled_out(5, 1, "torch", compiler=counter)
    assert counter.frame_count == 1


def test_backward_sees_the_frames_of_its_forward():
    q, k, v = torch.randn(3, 1, 3, 4, 2, 8).to(DEVICE).double().unbind()
    cache, outs = seqfuse.KVCache(window=2), []
    for frame in zip(*(t.requires_grad_().split(1, 1) for t in (q, k, v)), strict=True):
        outs.append(seqfuse.attention(*frame, cache=cache))
        cache.commit()
    cache.reset()
    whole = patterns.attention(q, k, v, pattern=seqfuse.ChunkCausal(1, window=2))
    grads = (torch.autograd.grad(y.square().sum(), (q, k, v)) for y in (outs[1], whole[:, 1]))
    for ours, expected in zip(*grads, strict=True):
        assert_close(ours[:, 1], expected[:, 1])
        assert not ours[:, 0].any()


def test_misuse_leaves_the_cache_as_it_was():
    layer, cache, x = new_layer(), seqfuse.KVCache(), torch.randn(1, 1, 3, 16).to(DEVICE)
    with pytest.raises(ValueError, match="nothing to commit"):
        cache.commit()
    layer(x, cache=cache)
    cache.commit()
    twin = copy.deepcopy(cache)
    with pytest.raises(ValueError, match="cache holds frames with the shape"):
        layer(x[:, :, :2], cache=cache)
    assert_close(layer(2 * x, cache=cache), layer(2 * x, cache=twin))
    twin.commit()
    assert (cache.frames, twin.frames) == (1, 2)


def elements_by_step():
    layer, cache, steps = new_layer(parallel=seqfuse.SequenceParallel(dim=2)), seqfuse.KVCache(), []
    for _ in range(33):
        with traffic() as sent, torch.no_grad():
            layer(torch.ones(1, 1, 3, 16, device=DEVICE), cache=cache)
        cache.commit()
        steps.append(sum(sent))
    return steps


def test_a_steps_bytes_do_not_grow():
    for steps in on_ranks(2, elements_by_step):
        assert steps[1] == steps[32] > 0
