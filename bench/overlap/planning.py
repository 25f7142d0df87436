"""How long `auto` takes to plan a large layer, and that it does so once. It needs no ranks."""

import functools
from collections.abc import Iterator

import torch

from bench import measure
from bench.overlap.rows import row
from bench.record import Json
from seqfuse.comm.links import LINKS
from seqfuse.comm.plans.geometry import Geometry
from seqfuse.comm.plans.registry import plan_for
from seqfuse.layout.cache import TABLES
from seqfuse.layout.patterns import Windows
from seqfuse.tools.planning import sharded_grid

GRID, AXIS, RANKS, MOST_SECONDS = (35, 45, 80), 3, 64, 1.0


def rows(width: int, heads: int, window: tuple[int, ...]) -> Iterator[Json]:
    grid = sharded_grid(GRID, AXIS, RANKS, None)
    for name, pattern in (("dense", Windows()), ("windowed", Windows(window))):
        layer = Geometry(grid, grid, heads, heads, width // heads, pattern, widths=(width, width))
        plan = functools.partial(plan_for, layer, "auto", None, LINKS["infiniband"])
        title = f"planning {grid.tokens:,} tokens on {RANKS} ranks, {name}"
        yield row(title, [measure.seconds(plan, torch.device("cpu"))], "seconds", most=MOST_SECONDS)
        builds = TABLES.builds
        plan()
        yield row(f"{title}, tables built by a second call", [TABLES.builds - builds], "", most=0)
