import itertools
import random

import pytest
import torch

from seqfuse.layout.cache import ENTRY_BYTES, Cache
from seqfuse.layout.groups import token_groups
from seqfuse.layout.shards import Grid, chunk_sizes
from seqfuse.tools.reference import allowed_pairs

CPU = torch.device("cpu")


@pytest.mark.parametrize("seed", range(60))
def test_groups_are_the_windows_in_row_major_order(seed):
    rng = random.Random(seed)
    shape = tuple(rng.randint(1, 7) for _ in range(rng.randint(1, 3)))
    window = tuple(rng.choice([-1, 1, 2, 3, 9]) for _ in shape)
    shift = tuple(rng.randint(-3, 10) for _ in shape) if seed % 2 else None
    axis = rng.randrange(len(shape))
    grid = Grid(shape, axis, chunk_sizes(shape[axis], rng.randint(1, 4)))
    groups = token_groups(grid, window, shift, CPU)

    pieces = torch.arange(grid.tokens).view(shape).split(grid.shards, axis)
    tokens = torch.cat([piece.flatten() for piece in pieces])
    tokens = tokens if groups.rows is None else tokens[groups.rows]
    sizes = [run.size for run in groups.runs for _ in range(run.count)]
    assert sizes == sorted(sizes, reverse=True)
    if groups.offsets is not None:
        assert groups.offsets.tolist() == [0, *itertools.accumulate(sizes)]
    together = torch.zeros(grid.tokens, grid.tokens, dtype=torch.int64)
    for members in tokens.split(sizes):
        assert members.tolist() == sorted(members.tolist())
        together[members[:, None], members] += 1
    assert torch.equal(together, allowed_pairs(shape, window, shift).long())


@pytest.mark.parametrize("window", [None, (-1, -1, -1), (1, -1, -1), (1, 1, 4)])
def test_contiguous_groups_need_no_table(window):
    assert token_groups(Grid((3, 5, 8)), window, None, CPU).nbytes == 0


@pytest.mark.parametrize(("length", "ranks"), [*itertools.product([1, 5, 7, 8], [1, 2, 4, 9])])
def test_shards_are_cut_as_torch_chunk_cuts(length, ranks):
    cut = [len(piece) for piece in torch.empty(length).chunk(ranks)]
    assert list(chunk_sizes(length, ranks)) == cut + [0] * (ranks - len(cut))


def test_the_cache_drops_the_least_recently_used_to_stay_within_its_bytes():
    cache = Cache(limit=3 * (ENTRY_BYTES + 400))
    for key in "abcadab":
        cache.get(key, lambda: torch.zeros(100))
        assert cache.nbytes <= cache.limit
    assert cache.builds == 5  # a, b, c, d, and b again
