"""500 parallel training steps with changing shapes: nothing may pile up."""

import gc
import random
import sys
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

import seqfuse
from seqfuse.layout.cache import TABLES
from seqfuse.layout.shards import chunk_sizes
from tests.support import DENSE_STRATEGIES, DEVICE
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.slow

STEPS, WARM_UP, WIDTH = 500, 150, 64
CACHE_LIMIT = 256 << 10  # these small tables would never fill the usual limit
# From the end of the warm-up to the last step. Keeping one object per step exceeds that limit.
GROWTH = {
    "tensor bytes": 0,
    "objects": 300,
    "resident bytes": 8 << 20,
    "memoised results": 0,
    "threads": 0,
    "open files": 0,
}


def _usage():
    assert TABLES.nbytes <= CACHE_LIMIT
    with mock.patch.object(TABLES, "limit", 0):  # what the cache holds varies, so empty it
        TABLES.get(object(), lambda: None)
    gc.collect()
    objects, process = gc.get_objects(), psutil.Process()
    tensors = [one for one in objects if type(one) in (torch.Tensor, torch.nn.Parameter)]
    modules = [module for name, module in sys.modules.items() if name.startswith("seqfuse")]
    memos = {one for m in modules for one in vars(m).values() if hasattr(type(one), "cache_info")}
    return {
        "tensor bytes": sum(tensor.nbytes for tensor in tensors),
        "objects": len(objects),
        "resident bytes": process.memory_info().rss,
        "memoised results": sum(memo.cache_info().currsize for memo in memos),
        "threads": process.num_threads(),
        "open files": process.num_fds(),
    }


def _step(layers, draw):
    """Windows on a grid, then full attention with replicated tokens; sizes told or exchanged."""
    windowed, dense = layers
    ranks, front = dist.get_world_size(), draw.randint(0, 3)
    grid = draw.randint(1, 6), draw.randint(3, 9), draw.randint(3, 9)
    x = torch.randn(draw.randint(1, 2), *grid, WIDTH, device=DEVICE, requires_grad=True)
    sizes = chunk_sizes(grid[0], ranks)
    told = draw.random() < 0.5
    rope = seqfuse.Rope.axial(grid, (4, 6, 6), device=DEVICE)
    y = windowed(seqfuse.split(x, 1), rope=rope, shard_sizes=sizes if told else None)
    sizes = [size * grid[1] for size in sizes]
    y = torch.cat([x[:, 0, 0, :front], y.mean(3).flatten(1, 2)], 1)
    y = dense(y, shard_sizes=sizes if told else None, replicated=(front, 0))
    loss = seqfuse.gather(y[:, front:], 1).square().mean()
    if draw.random() < 0.9:  # some graphs are dropped unused
        loss.backward()
    assert loss.isfinite()


def _soak(strategy, steps=STEPS, warm_up=WARM_UP, leak=False):
    parallel = seqfuse.SequenceParallel(strategy=strategy, chunks=2)
    layers = torch.nn.ModuleList(
        seqfuse.nn.SelfAttention(WIDTH, 4, window=window, qk_norm=True, parallel=parallel)
        for window in ((2, 6, 6), None)
    ).to(DEVICE)
    kept, draw = [], random.Random(0)
    if leak:
        layers[0].register_forward_hook(lambda _, __, y: kept.append(y.detach()))
    builds = TABLES.builds
    with mock.patch.object(TABLES, "limit", CACHE_LIMIT), seqfuse.use_backend("torch"):
        for step in range(steps):
            if step == warm_up:
                before = _usage()
            _step(layers, draw)
        after = _usage()
    assert TABLES.builds - builds > steps / 2, "the shapes hardly change"
    growth = {name: after[name] - before[name] for name in GROWTH}
    return {name: amount for name, amount in growth.items() if amount > GROWTH[name]}


@pytest.mark.parametrize(
    ("strategy", "ranks"), [*((name, 2) for name in DENSE_STRATEGIES), ("heads2xring2", 4)]
)
def test_memory_is_flat_and_caches_are_bounded(strategy, ranks):
    assert on_ranks(ranks, _soak, strategy) == [{}] * ranks


def test_a_leak_is_noticed():
    assert "tensor bytes" in on_ranks(2, _soak, "auto", 4, 2, True)[0]
