"""`python -m seqfuse plan`: the cost model's view of one layer, as a table."""

import ast
import math
from typing import Any

from seqfuse.comm.collectives import checked_sizes
from seqfuse.comm.links import Link
from seqfuse.comm.plans import cost, registry
from seqfuse.comm.plans.geometry import Geometry
from seqfuse.comm.plans.ring import rings
from seqfuse.layout.patterns import Sparse
from seqfuse.layout.shards import Grid, chunk_sizes
from seqfuse.layout.sparse.boxes import Boxes, ChunkCausal, Neighborhood, Sliding
from seqfuse.layout.sparse.given import TopBlocks

# Planning holds about 200 bytes per token, and a few tables of ranks² entries.
MOST_TOKENS, MOST_RANKS = 20_000_000, 1024
COLUMNS = (
    "strategy",
    "chunks",
    "MB/rank, mean",
    "MB/rank, most",
    "work, most/mean",
    "ms",
    "speed-up",
)


def pattern_of(text: str) -> Boxes | TopBlocks:
    """From its constructor's call with literals, such as `Neighborhood((3, 7, 7))`."""
    kinds = {kind.__name__: kind for kind in (Neighborhood, Sliding, ChunkCausal, TopBlocks)}
    try:
        call: Any = ast.parse(text.strip(), mode="eval").body
        keywords = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
        return kinds[call.func.id](*map(ast.literal_eval, call.args), **keywords)
    except (SyntaxError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"--pattern must be a call of one of {', '.join(kinds)}, with literals: {error}"
        ) from error


def sharded_grid(
    shape: tuple[int, ...], axis: int, ranks: int, sizes: tuple[int, ...] | None
) -> Grid:
    """The grid with its shards. `axis` counts from 1, as `SequenceParallel.dim` does."""
    if not 1 <= axis <= len(shape):
        raise ValueError(f"--axis must be a grid axis, from 1 to {len(shape)}, got {axis}")
    if math.prod(shape) > MOST_TOKENS or ranks > MOST_RANKS:
        raise ValueError(f"--grid may have {MOST_TOKENS:,} tokens, and --ranks be {MOST_RANKS}")
    length = shape[axis - 1]
    sizes = checked_sizes(sizes or chunk_sizes(length, ranks), ranks, "--shard-sizes")
    if sum(sizes) != length:
        raise ValueError(f"--shard-sizes {sizes} must add up to {length}, the length of the axis")
    return Grid(shape, axis - 1, sizes)


def report(geometry: Geometry, chunks: int | None, link: Link) -> str:
    grid, names = geometry.grid, ["heads", "windows", *rings(geometry)]
    candidates = registry.candidates(geometry)
    if isinstance(geometry.pattern, Sparse):
        names = candidates = ["heads", *(["halo"] if geometry.pattern.boxes else [])]
    costs = {
        name: cost.cost(registry.make_plan(geometry, name, chunks, link), link) for name in names
    }
    choice = cost.cheapest({name: costs[name] for name in candidates})
    rows: list[tuple[str, ...]] = [COLUMNS]
    for name, modelled in costs.items():
        sent, flops, depth, seconds = modelled
        megabytes = (f"{count / 1e6:.1f}" for count in (sum(sent) / len(sent), max(sent)))
        times = f"{seconds * 1e3:.3f}", f"{sum(flops) / (link.tflops * 1e12) / seconds:.2f}"
        rows.append((name, str(depth), *megabytes, f"{modelled.imbalance:.2f}", *times))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, figures, widths[1:])])
        for name, *figures in rows
    ]
    shards = f"{min(grid.shards)} to {max(grid.shards)} each of axis {grid.axis + 1}"
    considered = ", ".join(candidates)
    return "\n".join(
        [
            f"{grid.tokens:,} tokens on {geometry.ranks} ranks, {shards}",
            f"One forward pass, modelled for {link}; speed-up is over one device",
            "",
            *table,
            "",
            f"auto picks {choice} (it considers {considered})",
        ]
    )
