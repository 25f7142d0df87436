"""Every pattern with all that goes with it, against float64: on one device and on two to five."""

import random

import pytest

import seqfuse
from tests.support import TRITON_BACKENDS
from tests.support.pattern_calls import BOXES, KINDS, draw
from tests.support.ranks import on_ranks
from tests.support.sharded import cut


@pytest.mark.slow(except_for=48)
@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize("kind", KINDS)
def test_torch(kind, seed):
    draw(seed, kind, 250).check("torch", block=seed % 2 == 1)


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(0, marks=pytest.mark.more),
        *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 12)),
    ],
)
@pytest.mark.parametrize("kind", KINDS)
def test_triton(kind, seed):
    block = (seed + KINDS.index(kind)) % 2
    draw(seed, kind, 150, most_heads=2).check(TRITON_BACKENDS[block], block)


def on_shards(seed, kind, strategy, ranks, backend):
    call = draw(seed, kind, *((150, 6) if backend == "torch" else (60, 2)))
    rng, grid = random.Random(seed), call.case.grid
    dim = rng.randint(1, len(grid))
    sizes = cut(rng, grid[dim - 1] - sum(call.replicated), ranks) if rng.random() < 0.7 else None
    parallel = seqfuse.SequenceParallel(None, dim, strategy, rng.choice([None, 1, 2]))
    tell = sizes is not None and rng.random() < 0.5
    call.check(backend, rng.random() < 0.5, parallel, sizes, tell)


PAIRS = [
    *((kind, "halo") for kind in BOXES),
    *((kind, strategy) for kind in KINDS for strategy in ("heads", "auto")),
]


@pytest.mark.slow(except_for=40)
@pytest.mark.more(except_for=16)
@pytest.mark.parametrize("ranks", [2, 3, 4, 5])
@pytest.mark.parametrize(("kind", "strategy"), PAIRS)
def test_strategies(kind, strategy, ranks):
    for seed in range(3):
        on_ranks(
            ranks,
            on_shards,
            100 * ranks + 10 * len(strategy) + seed,
            kind,
            strategy,
            ranks,
            "torch",
        )


@pytest.mark.slow(except_for=8)
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("ranks", [2, 3, 5])
@pytest.mark.parametrize("kind", BOXES)
def test_halo(kind, ranks, seed):
    on_ranks(ranks, on_shards, 1000 * ranks + seed, kind, "halo", ranks, "torch")


@pytest.mark.slow(except_for=3)
@pytest.mark.more
@pytest.mark.parametrize("backend", TRITON_BACKENDS)
@pytest.mark.parametrize(("kind", "strategy"), [pair for pair in PAIRS if pair[1] != "auto"])
def test_strategies_on_triton(kind, strategy, backend):
    on_ranks(3, on_shards, len(kind) + len(backend), kind, strategy, 3, backend)
