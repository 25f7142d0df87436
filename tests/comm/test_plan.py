"""Plans on up to 64 simulated ranks: no process group, and no attention."""

import math
import random

import pytest
import torch

from seqfuse.comm.buffers.heads import HeadBuffers, HeadRoute, Leg, head_route
from seqfuse.comm.buffers.tokens import TokenBuffers, token_route
from seqfuse.comm.links import LINKS, Link, default_chunks, parse_link
from seqfuse.comm.plans import cost, registry
from seqfuse.comm.plans.geometry import Geometry
from seqfuse.comm.plans.head_chunks import assign_heads, heads_on_rank
from seqfuse.layout.cache import TABLES
from seqfuse.layout.groups import token_groups
from seqfuse.layout.patterns import Walk, Windows
from seqfuse.layout.shards import SHARD, Grid, chunk_sizes
from seqfuse.layout.spec import Spec
from seqfuse.ops.strategies import ring_pass, windows

CPU, LINK = torch.device("cpu"), LINKS["nvlink"]


def draw(seed):
    rng = random.Random(seed)
    ranks, axes = rng.choice([2, 3, 4, 6, 8, 16, 64]), rng.randint(1, 3)
    axis = rng.randrange(axes)

    def grid():
        shape = tuple(rng.randint(seed % 7 > 0, round(260 ** (1 / axes))) for _ in range(axes))
        cuts = [0, *sorted(rng.randint(0, shape[axis]) for _ in range(ranks - 1)), shape[axis]]
        uneven = tuple(cuts[i + 1] - cuts[i] for i in range(ranks))
        return Grid(shape, axis, rng.choice([uneven, chunk_sizes(shape[axis], ranks)]))

    queries, window, shift = grid(), None, None
    if rng.random() < 0.6:
        window = tuple(rng.choice([-1, 1, rng.randint(1, n + 2)]) for n in queries.shape)
        shift = tuple(rng.randint(0, 5) for _ in window)
    keys = grid() if window is None and rng.random() < 0.4 else queries
    heads, causal, numbered = rng.randint(1, 12), rng.random() < 0.5, rng.random() < 0.5
    pattern = Windows(window, shift, causal)
    geometry = Geometry(queries, keys, heads, heads, 1, pattern, numbered, itemsize=1)
    return geometry, rng.choice([None, 1, 2, 5]), rng


def coordinates(grid):
    """Of each row of memory, `[tokens, axes]`, and its number in row-major order."""
    axes = torch.meshgrid(*map(torch.arange, grid.shape), indexing="ij")
    numbers = grid.in_memory_order(torch.arange(grid.tokens).view(grid.shape))
    return torch.stack([grid.in_memory_order(axis) for axis in axes], 1), numbers


def wanted_pairs(geometry):
    """By the definition of windows and of the causal mask: `[queries, keys]` in memory order."""
    (at, query), (_, key) = coordinates(geometry.grid), coordinates(geometry.key_grid)
    pairs = torch.ones(len(query), len(key), dtype=torch.bool)
    for axis, size in enumerate(geometry.pattern.size or ()):
        if size != -1:
            number = (at[:, axis] + geometry.pattern.shift[axis]) // size
            pairs &= number[:, None] == number
    return (pairs & (key <= query[:, None]) if geometry.pattern.causal else pairs).int()


def count(seen, queries, keys, causal):
    block = torch.ones(len(queries), len(keys), dtype=torch.int32)
    seen[queries.long()[:, None], keys.long()] += block.tril() if causal else block


def deliver(exchanges):
    """An all-to-all among simulated ranks. Returns the elements that left each."""
    pieces = [exchange.send.split(exchange.send_counts) for exchange in exchanges]
    for rank, exchange in enumerate(exchanges):
        assert exchange.receive_counts == [other.send_counts[rank] for other in exchanges]
        exchange.receive.copy_(torch.cat([sent[rank] for sent in pieces]).view_as(exchange.receive))
    return torch.tensor([sum(e.send_counts) - e.send_counts[r] for r, e in enumerate(exchanges)])


def groups_of(groups, rows):
    table = rows if groups.rows is None else rows[groups.rows]
    return table.split([run.size for run in groups.runs for _ in range(run.count)])


@pytest.mark.parametrize("seed", range(60))
def test_windows_computes_each_pair_once(seed):
    geometry, chunks, _ = draw(seed)
    plan, ranks = registry.plan_for(geometry, "windows", chunks, LINK), range(geometry.ranks)
    chunks, held, sent = range(len(plan.travels)), [], torch.zeros(len(ranks), dtype=torch.int64)
    for grid, side in ((geometry.grid, plan.queries), (geometry.key_grid, plan.keys)):
        shards = torch.arange(grid.tokens).view(1, -1, 1).split(grid.shard_tokens, 1)
        routes = [token_route(plan, side, rank, CPU) for rank in ranks]
        buffers = [TokenBuffers(m, (1,), torch.full((m.held,), -1)) for m in routes]
        for chunk in chunks:
            for each, shard in zip(buffers, shards, strict=True):
                each.pack(chunk, shard)
            for exchanges in zip(*(each.dispatch(chunk) for each in buffers), strict=True):
                sent += deliver(exchanges) * (2 if held else 1)
            for exchanges in zip(*(each.combine(chunk) for each in buffers), strict=True):
                sent += deliver(exchanges) * (0 if held else 1)
        held.append([[rows.flatten() for rows in each.held] for each in buffers])

    seen = torch.zeros_like(wanted_pairs(geometry))
    for rank in ranks:
        for chunk in chunks:
            holding = windows._holding(plan, chunk * len(ranks) + rank, CPU)
            queries, keys = (side[rank][chunk] for side in held)
            assert torch.equal(holding.rows.long(), queries)
            sides = groups_of(holding.groups, queries), groups_of(holding.key_groups, keys)
            for pair in zip(*sides, strict=False):  # one side has no group if it has no token
                count(seen, *pair, geometry.pattern.causal)
    assert torch.equal(seen, wanted_pairs(geometry))
    assert cost.cost(plan, LINK).sent == tuple((sent * geometry.heads).tolist())
    assert sum(plan.flops) == 4 * geometry.heads * seen.sum()


@pytest.mark.parametrize("seed", range(60))
def test_heads_and_rings_compute_each_pair_once_for_each_head(seed):
    geometry, chunks, rng = draw(seed)
    ranks, heads = range(geometry.ranks), geometry.heads
    degree = rng.choice([n for n in range(1, len(ranks) + 1) if len(ranks) % n == 0])
    plan = registry.plan_for(
        geometry, f"heads{degree}xring{len(ranks) // degree}", chunks and 2, LINK
    )
    chunks, sides_sent, sent = (
        range(len(plan.chunks)),
        [],
        torch.zeros(len(ranks), dtype=torch.int64),
    )
    for grid, side in ((geometry.grid, plan.ring.queries), (geometry.key_grid, plan.ring.keys)):
        labels = torch.arange(grid.tokens * heads).view(1, -1, heads, 1)  # row · heads + head
        own = []
        for rank, shard in enumerate(labels.split(grid.shard_tokens, 1)):
            route = head_route(plan, side.assignment, rank, CPU)
            size = route.tokens * heads_on_rank(heads, route.ulysses_rank, degree)
            own.append(HeadBuffers(route, [1], torch.full((size,), -1)))
            for chunk in chunks:
                own[-1].pack(chunk, {SHARD: [shard]})
        for chunk in chunks if plan.moves else ():
            sent += deliver([each.dispatch(chunk)[0] for each in own]) * (2 if sides_sent else 1)
            sent += deliver([each.combine(chunk)[0] for each in own]) * (0 if sides_sent else 1)
        sides_sent.append(own)

    seen = torch.zeros(heads, *wanted_pairs(geometry).shape, dtype=torch.int32)

    def attend(queries, keys, causal):
        assert torch.equal(queries[:1] % heads, keys[:1] % heads)
        for head, label in enumerate(queries[0].tolist()):
            count(seen[label % heads], queries[:, head] // heads, keys[:, head] // heads, causal)

    grids = geometry.grid, geometry.key_grid
    tables = [
        token_groups(grid, geometry.pattern.size, geometry.pattern.shift, CPU) for grid in grids
    ]
    for chunk in chunks:
        inputs = [[side[rank].head_side(chunk)[0] for side in sides_sent] for rank in ranks]
        if plan.ring_degree == 1:
            for q, k in inputs:
                for pair in zip(
                    *map(groups_of, tables, (q[0, ..., 0], k[0, ..., 0])), strict=False
                ):
                    attend(*pair, geometry.pattern.causal)
            continue
        spec = Spec(Walk(*tables), 1.0, frozenset())
        rings = [
            ring_pass.RingPass(plan, r, None, spec, (q, k, k)) for r, (q, k) in enumerate(inputs)
        ]
        for member in rings:
            member.pack()
        for step in range(plan.ring_degree):
            sent += deliver([member.dispatch[step] for member in rings]) if step else 0
            for member in rings:
                for block_pair in member._block_pairs(step):
                    q, k = (
                        member.q[0, block_pair.queries.rows],
                        member.kv[step][block_pair.keys.rows],
                    )
                    assert (
                        len(k) == block_pair.keys.groups * block_pair.keys.size
                    )  # all have arrived
                    sides = (
                        q[..., 0].split(block_pair.queries.size),
                        k[:, 0, 0, :, 0].split(block_pair.keys.size),
                    )
                    for pair in zip(*sides, strict=True):
                        attend(*pair, block_pair.causal)
    assert torch.equal(seen, wanted_pairs(geometry).expand_as(seen))
    modelled = cost.cost(plan, LINK)
    assert modelled.sent == tuple(sent.tolist())
    assert sum(modelled.flops) == pytest.approx(4 * int(seen.sum()))


@pytest.mark.parametrize("seed", range(20))
def test_every_head_has_one_owner_and_counts_pass_32_bits(seed):
    rng = random.Random(seed)
    heads, ranks, depth = rng.randint(1, 48), rng.choice([2, 3, 8, 64]), rng.randint(1, 9)
    chunks = assign_heads(heads, ranks, depth)
    assert len(chunks) == min(depth, -(-heads // ranks))
    owned = [[range(heads)[chunk.heads_of(r)] for r in range(ranks)] for chunk in chunks]
    assert [head for chunk in owned for share in chunk for head in share] == list(range(heads))

    tokens = tuple(rng.choice([0, 1, 5, 2**30]) for _ in range(ranks))
    sides_sent = []
    for rank in range(ranks):
        own = heads_on_rank(heads, rank, ranks)
        assert own == sum(len(chunk[rank]) for chunk in owned)
        storage = torch.empty(sum(tokens) * 2 * 3 * own * 8, device="meta")
        route = HeadRoute(chunks, 0, rank, 2, {SHARD: Leg((slice(None),), (tokens[rank],), tokens)})
        sides_sent.append(HeadBuffers(route, [8] * 3, storage))
    for chunk in range(len(chunks)):
        assert len(chunks[chunk].blocks) <= 2
        exchanges = [each.dispatch(chunk)[0] for each in sides_sent]
        for rank, exchange in enumerate(exchanges):
            assert exchange.receive_counts == [other.send_counts[rank] for other in exchanges]
            assert sum(exchange.send_counts) == exchange.send.numel()
            assert sum(exchange.receive_counts) == exchange.receive.numel()


def layer(shape, axis, ranks, heads=16, head_dim=72, window=None, causal=False):
    grid, width = Grid(shape, axis, chunk_sizes(shape[axis], ranks)), heads * head_dim
    return Geometry(
        grid, grid, heads, heads, head_dim, Windows(window, None, causal), widths=(width, width)
    )


@pytest.mark.parametrize("link", LINKS.values())
@pytest.mark.parametrize("frames", [4, 13, 30])
@pytest.mark.parametrize(("axis", "share"), [(0, 0.55), (1, 0.25), (2, 0.25)])
def test_windows_of_720p_are_balanced_and_move_little(axis, share, frames, link):
    geometry = layer((frames, 45, 80), axis, 4, window=(-1, 8, 8))
    auto, heads = (
        cost.cost(registry.plan_for(geometry, s, None, link), link) for s in ("auto", "heads")
    )
    assert sum(auto.sent) <= share * sum(heads.sent)
    assert auto.imbalance <= 1.1


def test_a_causal_ring_is_balanced():
    plan = registry.plan_for(layer((8192,), 0, 8, causal=True), "ring", None, LINK)
    assert cost.cost(plan, LINK).imbalance == pytest.approx(1)


@pytest.mark.parametrize(
    ("geometry", "expected"),
    [
        (layer((75600,), 0, 8, 40, 128), "heads"),
        (layer((75600,), 0, 8, 12, 128), "heads4xring2"),
        (layer((75600,), 0, 4, 1, 128), "ring"),
        (layer((30, 45, 80), 2, 8, window=(-1, 8, 8)), "windows"),
        (layer((1, 45, 80), 0, 4, window=(1, -1, -1)), "heads"),  # a single group
        (layer((2, 135, 240), 1, 16, window=(1, -1, -1)), "heads"),  # most ranks would idle
    ],
)
def test_what_auto_chooses(geometry, expected):
    assert registry.choose(geometry, None, LINK) == expected


@pytest.mark.parametrize("link", LINKS.values())
def test_temporal_attention_stays_on_uneven_shards_of_space(link):
    geometry = layer((1024, 9, 8), 1, 4, window=(-1, 1, 1))  # the last shard is empty
    assert not registry.plan_for(geometry, "auto", None, link).moves


def test_a_plan_is_made_once():
    geometry = layer((35, 45, 80), 2, 64, window=(-1, 8, 8))
    assert math.prod(geometry.grid.shape) == 126_000
    plan, builds = registry.plan_for(geometry, "auto", None, LINK), TABLES.builds
    assert (
        registry.plan_for(layer((35, 45, 80), 2, 64, window=(-1, 8, 8)), "auto", None, LINK) is plan
    )
    assert TABLES.builds == builds


def test_links():
    assert parse_link("", "pcie") == LINKS["pcie"]
    assert parse_link("InfiniBand, bandwidth=12.5,tflops=300", "cpu") == Link(12.5, 40, 300)
    for text in ("ethernet", "bandwidth=0", "latency=nan", "pcie,speed=3", "tflops"):
        with pytest.raises(ValueError, match="a link is one of nvlink"):
            parse_link(text, "cpu")
    assert [default_chunks(n << 20, LINK) for n in (1, 17, 999)] == [1, 2, 4]
    assert [default_chunks(n << 18, LINKS["cpu"]) for n in (0, 3, 999)] == [1, 3, 8]
