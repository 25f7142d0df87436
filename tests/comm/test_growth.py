"""What a rank keeps for its plans, and what happens when that does not fit."""

import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import seqfuse
from seqfuse.comm import executor
from seqfuse.comm.plans.geometry import Geometry
from seqfuse.comm.plans.ring_segments import ring_segments
from seqfuse.layout import cache
from seqfuse.layout.patterns import Windows
from seqfuse.layout.shards import Grid, chunk_sizes

PATTERNS = [
    ((-1, 8, 8), None),
    ((-1, 8, 8), (0, 4, 4)),
    ((8, 8, -1), None),
    ((8, 8, -1), (4, 4, 0)),
]


def built_by_each_step(grid, limit):
    """On one of 64 ranks. Everything is planned and allocated, but nothing is computed."""
    dist.init_process_group("fake", store=FakeStore(), rank=3, world_size=64)
    tables, sizes, counts = cache.Cache(limit), chunk_sizes(grid[2], 64), []
    q = torch.zeros(1, *grid[:2], sizes[3], 16, 1)
    options = {"parallel": seqfuse.SequenceParallel(dim=3), "shard_sizes": sizes}
    try:
        with mock.patch.object(cache, "TABLES", tables), mock.patch.object(executor, "run"):
            for _ in range(3):
                before = tables.builds
                for window, shift in PATTERNS:
                    seqfuse.attention(q, q, q, window=window, shift=shift, **options)
                counts.append(tables.builds - before)
    finally:
        dist.destroy_process_group()
    return counts


@pytest.mark.more
def test_a_million_tokens_on_64_ranks_are_planned_once():
    first, *later = built_by_each_step((60, 110, 180), cache.DEFAULT_MIB << 20)
    assert first > 0
    assert later == [0, 0]


def test_thrashing_warns_once():
    tables = cache.Cache(limit=2 * cache.ENTRY_BYTES)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for key in range(100):  # new entries that push out old ones are no cause
            tables.get(key, object)
        assert not caught
        for key in [*"abc"] * 10:
            tables.get(key, object)
    assert len(caught) == 1
    assert "SEQFUSE_CACHE_MIB" in str(caught[0].message)


def test_the_limit_can_be_set(monkeypatch):
    monkeypatch.setenv("SEQFUSE_CACHE_MIB", "1000")
    assert cache._configured_limit() == 1000 << 20
    monkeypatch.setenv("SEQFUSE_CACHE_MIB", "1GB")
    with pytest.raises(ValueError, match="SEQFUSE_CACHE_MIB must be"):
        cache._configured_limit()


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", [None, (20,), (37,)])
def test_the_table_of_a_rings_traffic_is_what_each_pair_needs(window, causal):
    grid = Grid((45,), 0, (20, 0, 5, 13, 7))
    ring = ring_segments(Geometry(grid, grid, 2, 2, 8, Windows(window, None, causal)), 5)
    pairs = [[ring.needed(rank, other) for rank in range(5)] for other in range(5)]
    assert ring.all_needed().tolist() == pairs
