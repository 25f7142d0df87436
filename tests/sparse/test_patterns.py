"""The patterns as values, the work that they save, and what is refused."""

import random

import pytest
import torch
import torch.distributed as dist

import seqfuse
from seqfuse import BlockSparse, ChunkCausal, KVCache, Neighborhood, Packed, Sliding, TopBlocks
from seqfuse.layout.patterns import Sparse
from seqfuse.layout.shards import Grid
from tests.support import DEVICE, patterns
from tests.support.cases import Case
from tests.support.compare import assert_accurate
from tests.support.pattern_calls import BOXES, PatternCall, draw_pattern
from tests.support.ranks import on_ranks

BOTH = pytest.mark.parametrize("backend", ["torch", "triton"])


@pytest.mark.parametrize("kind", [*BOXES, "BlockSparse", "Packed"])
def test_mask_is_the_definition(kind):
    rng = random.Random(kind)
    for _ in range(40):
        grid = tuple(rng.randint(1, 9) for _ in range(1 if kind == "Packed" else rng.randint(1, 3)))
        pattern = draw_pattern(rng, kind, grid, 2, 2)["pattern"]
        assert torch.equal(pattern.mask(grid).cpu(), patterns.mask_of(pattern, grid)), pattern


def test_the_other_constructors():
    kept = torch.rand(2, 3, 5, 5) < 0.5
    assert torch.equal(BlockSparse.from_mask(kept, (1,)).mask((5,)), kept)
    assert Packed.from_cu_seqlens(torch.tensor([0, 2, 2, 7]).int()).lengths.tolist() == [2, 0, 5]


@BOTH
@pytest.mark.parametrize(("queries", "keys"), [(5, 90), (90, 20)])
def test_sliding_aligns_the_last_query_with_the_last_key(queries, keys, backend):
    case = Case((queries,), 1, 1, key_grid=(keys,), lse=True)
    PatternCall(case, {"pattern": Sliding(30, 0)}, {}).check(backend)


@pytest.mark.parametrize(("stride", "least"), [(1, 5), ((16, 8, 8), 10.5)])
def test_kernels_visit_few_blocks(stride, least):
    grid = Grid((30, 48, 80))
    walk = Sparse(Neighborhood((18, 24, 24), stride)).walk(grid, grid, False, DEVICE).sparse
    spans = walk.lists(by_key=False).spans
    assert (
        grid.tokens**2 / ((spans[..., 3] - spans[..., 0]).sum() * walk.blocks().size ** 2) >= least
    )


def test_ties_go_to_the_lower_tile():
    v = torch.arange(8.0).view(1, 8, 1, 1).to(DEVICE)
    out = seqfuse.attention(0 * v, 0 * v, v, pattern=TopBlocks((2,), 0.5))
    assert out.flatten().tolist() == [1.5] * 8


@BOTH
def test_large_scores_in_masked_and_in_full_blocks(backend):
    tensors, pattern = Case((400,), 1, 1, dtype=torch.float16).qkv(), Sliding(200, 0)
    with seqfuse.use_backend(backend):
        assert_accurate(
            lambda q, k, v: seqfuse.attention(8 * q, 8 * k, v, pattern=pattern),
            lambda q, k, v: patterns.attention(8 * q, 8 * k, v, pattern=pattern),
            tensors,
        )


@BOTH
def test_values_that_cannot_be_checked_stay_in_bounds(backend, monkeypatch):
    """As on a GPU. The interpreter's guard fails any access outside a tensor."""
    monkeypatch.setattr("seqfuse.layout.sparse.tile_walk.check_lists", lambda *_: None)
    monkeypatch.setattr("seqfuse.layout.sparse.packed_walk.check_lengths", lambda *_: None)
    indices, counts = torch.tensor([[[[-5, 99], [1, 1], [2**40, 0]]]]), torch.tensor([[[9, 2, -1]]])
    wild = [BlockSparse(indices.to(DEVICE), (16,), counts.to(DEVICE))]
    wild += [Packed(torch.tensor([30, -7, 2**62]).to(DEVICE))] if backend == "triton" else []
    for pattern in wild:
        q = Case((40,)).random(1, 40, 1, 16).requires_grad_()
        with seqfuse.use_backend(backend):
            out = seqfuse.attention(q, q, q, pattern=pattern)
        assert out.isfinite().all() and torch.autograd.grad(out.sum(), q)[0].isfinite().all()


@pytest.mark.parametrize("grid", [(0,), (3, 0)])
@pytest.mark.parametrize("kind", [*BOXES, "TopBlocks"])
def test_an_empty_grid(kind, grid):
    pattern = draw_pattern(random.Random(0), kind, (4,) * len(grid), 1, 1)["pattern"]
    q = torch.ones(1, *grid, 2, 8, device=DEVICE, requires_grad=True)
    seqfuse.attention(q, q, q, pattern=pattern).sum().backward()
    assert q.grad.shape == q.shape


def lists(*rows):
    return torch.tensor(rows)[None, None]


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("size", lambda: Neighborhood(0)),
        ("stride", lambda: Neighborhood(3, 4)),
        ("dilation", lambda: Neighborhood(3, dilation=0)),
        ("size", lambda: Neighborhood((3, 3), (1, 1, 1))),
        ("left", lambda: Sliding(-2, 0)),
        ("chunk", lambda: ChunkCausal(0)),
        ("window", lambda: ChunkCausal(2, window=2, sink=1)),
        ("window", lambda: KVCache(window=1, sink=1)),
        ("tile", lambda: TopBlocks((0,), 0.5)),
        ("keep", lambda: TopBlocks((2,), 1.5)),
        ("indices", lambda: BlockSparse(torch.zeros(3, 1).long(), (4,))),
        ("mask", lambda: BlockSparse.from_mask(torch.ones(1, 1, 2, 3).bool(), (4,))),
        ("cu_seqlens", lambda: Packed.from_cu_seqlens([1, 3])),
        ("cu_seqlens", lambda: Packed.from_cu_seqlens([0, 3, 2])),
    ],
)
def test_a_bad_value_is_named(name, make):
    with pytest.raises(ValueError, match=name):
        make()


NEAR, TABLE = Sliding(1, 1), torch.ones(2, 3)
BAD_CALLS = [
    ("size", {"pattern": Neighborhood((3, 3))}),
    ("tile", {"pattern": TopBlocks((2, 2), 0.5)}),
    ("indices", {"pattern": BlockSparse(lists([0], [1]), (4,))}),
    ("indices", {"pattern": BlockSparse(lists([0], [2]), (6,))}),
    ("indices", {"pattern": BlockSparse(lists([0, 0], [0, 1]), (6,))}),
    ("indices", {"pattern": BlockSparse(lists([0], [1]).expand(1, 3, 2, 1), (6,))}),
    ("counts", {"pattern": BlockSparse(lists([0], [1]), (6,), lists(1, 2))}),
    ("lengths", {"pattern": Packed([5, 6])}),
    ("lengths", {"pattern": Packed([13, -1])}),
    ("Packed", {"pattern": Packed([12]), "grid": (3, 4)}),
    ("grid", {"pattern": NEAR, "grid": (3, 5)}),
    ("window", {"pattern": NEAR, "window": (2,)}),
    ("causal", {"pattern": NEAR, "causal": True}),
    ("replicated", {"pattern": NEAR, "replicated": (1, 0)}),
    ("causal", {"grid": (11,), "replicated": (1, 0), "causal": True}),
    ("relative_bias", {"relative_bias": torch.ones(2, 4)}),
    ("relative_bias", {"relative_bias": TABLE, "pattern": ChunkCausal(2)}),
    ("cache", {"cache": KVCache(), "pattern": NEAR}),
    ("cache", {"cache": KVCache(), "causal": True}),
    ("window", {"cache": KVCache(window=4)}),
]


def bad_calls(ranks):
    parallel = seqfuse.SequenceParallel() if ranks > 1 else None
    q = torch.ones(1, 12 // ranks, 2, 8, device=DEVICE)
    for name, options in BAD_CALLS:
        options = {k: v.to(DEVICE) if torch.is_tensor(v) else v for k, v in options.items()}
        with pytest.raises(ValueError, match=name):
            seqfuse.attention(q, q, q, parallel=parallel, **options)
    for own in ([Sliding(1, 1), Sliding(2, 1)], [Packed([5, 7]), Packed([7, 5])])[: 2 * ranks - 2]:
        with pytest.raises(ValueError, match=r"ranks disagree on.* pattern"):
            seqfuse.attention(q, q, q, parallel=parallel, pattern=own[dist.get_rank()])
    torch.testing.assert_close(seqfuse.attention(q, q, q, parallel=parallel, pattern=NEAR), q)


def test_a_bad_call_is_named():
    bad_calls(1)


def test_a_bad_call_is_named_on_every_rank():
    on_ranks(2, bad_calls, 2)


def test_a_grid_whose_coordinates_do_not_fit_is_refused():
    q = torch.ones(1, *[3] * 8, 1, 1)
    with pytest.raises(ValueError, match="too large"):
        seqfuse.attention(q, q, q, pattern=Sliding(0, 1))
