"""`python -m seqfuse plan`: the cost model's view of one layer, as plain data and as a table."""

import ast
import math
from dataclasses import dataclass, replace
from typing import Any

from seqfuse.comm.collectives import checked_sizes
from seqfuse.comm.links import LINKS, Link, Nodes, link_text
from seqfuse.comm.plans import cost, registry
from seqfuse.comm.plans.geometry import Geometry
from seqfuse.comm.plans.plan import Plan
from seqfuse.comm.plans.ring import rings
from seqfuse.layout.patterns import Sparse
from seqfuse.layout.shards import Grid, chunk_sizes
from seqfuse.layout.sparse.boxes import Boxes, ChunkCausal, Neighborhood, Sliding, Tiles
from seqfuse.layout.sparse.given import TopBlocks
from seqfuse.layout.spec import GLOBAL_TOKENS
from seqfuse.ops.options import GROUPED_HEADS
from seqfuse.tools import memory, plan_text
from seqfuse.tools.models import Model
from seqfuse.tools.plan_text import COLUMNS as COLUMNS
from seqfuse.tools.plan_text import Json

# Planning holds about 200 bytes per token, and a few tables of ranks² entries.
MOST_TOKENS, MOST_RANKS = 20_000_000, 1024
FORMAT = 1  # of `figures`. Keys may be added; raise it if one goes or changes its meaning


@dataclass(frozen=True)
class Setup:
    """A layer, and the machines that it is planned for."""

    geometry: Geometry
    chunks: int | None
    link: Link  # within a node
    nodes: Nodes | None = None  # None is one node
    model: Model | None = None  # whose layer it is, with flat tokens
    size: tuple[int, ...] = ()  # of the model's video or image

    @property
    def run_link(self) -> Link:
        """The one link that a run should be told: it decides the chunks, and what `auto` picks."""
        return self.link if self.nodes is None else self.nodes.link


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


def kinds_for(geometry: Geometry) -> list[type[Plan]]:
    """The kinds of plan that have every feature of a call with this geometry."""
    pattern = geometry.pattern
    used = {
        "window": pattern.grouped,
        "causal": pattern.causal,
        "replicated": any(geometry.replicated),
        GROUPED_HEADS: geometry.key_heads != geometry.heads,
    }
    if isinstance(pattern, Sparse):
        rule: type = type(pattern.rule)
        name = "window" if rule is Tiles else rule.__name__
        used |= {name: True, "causal": pattern.in_order, GLOBAL_TOKENS: any(pattern.ends)}
    features = {feature for feature, is_used in used.items() if is_used}
    return [kind for kind in registry.KINDS.values() if features <= kind.features]


def report(geometry: Geometry, chunks: int | None, link: Link) -> str:
    """The table of one layer on one link."""
    return plan_text.short(_timings(Setup(geometry, chunks, link), detailed=False))


def figures(setup: Setup) -> Json:
    """All that is modelled of `setup`. This is what `--json` prints: see docs/planning.md."""
    found, geometry = _timings(setup, detailed=True), setup.geometry
    auto, kinds = found["auto"], kinds_for(geometry)

    def picked(layer: Geometry, link: Link) -> str:
        if (layer, link) == (geometry, setup.run_link):
            return auto["strategy"]
        return registry.choose(layer, setup.chunks, link, kinds)

    auto["without_link"] = picked(geometry, LINKS["nvlink"])
    auto["without_projections"] = picked(
        replace(geometry, widths=None, joint=False), setup.run_link
    )
    rows = found["strategies"]
    fastest = min(rows, key=lambda row: (row["seconds"], row["strategy"] != auto["strategy"]))
    given = {"dim": found["axis"], "strategy": fastest["strategy"], "chunks": setup.chunks}
    return found | {
        "fastest": given,
        "SEQFUSE_LINK": link_text(setup.run_link),
        "model": _model(setup),
    }


def _timings(setup: Setup, detailed: bool) -> Json:
    geometry, nodes, kinds = setup.geometry, setup.nodes, kinds_for(setup.geometry)
    candidates = registry.candidates(geometry, kinds)
    # Beside what `auto` weighs, show what it passes over. A model has no use for a single window.
    windows = ["windows"] if setup.model is None or "windows" in candidates else []
    others = ["heads", *windows, *rings(geometry)]
    names = [name for name in others if registry.kind_of(name, geometry.ranks) in kinds]
    rows, as_run = [], {}
    for name in dict.fromkeys([*names, *candidates]):
        plan = registry.make_plan(geometry, name, setup.chunks, setup.run_link)
        as_run[name] = modelled = cost.cost(plan, setup.run_link)
        if nodes is not None:
            modelled = cost.cost(plan, setup.link, nodes)
        row = {"strategy": name, **_row(modelled, setup.link)}
        if detailed:
            row["sent_off_node_most"] = 0 if nodes is None else max(cost.sent_off_node(plan, nodes))
            row["memory"] = memory.of_plan(plan, setup.model)._asdict()
        rows.append(row)
    choice = cost.cheapest({name: as_run[name] for name in candidates})
    return {
        "format": FORMAT,
        "modelled": True,
        "layer": _layer(setup),
        "ranks": geometry.ranks,
        "axis": geometry.grid.axis + 1,
        "shard_sizes": memory.shard_sizes(geometry),
        "ranks_per_node": geometry.ranks if nodes is None else nodes.ranks,
        "link": setup.link._asdict(),
        "inter_node_link": None if nodes is None else nodes.link._asdict(),
        "strategies": rows,
        "auto": {"strategy": choice, "considers": candidates},
    }


def _row(modelled: cost.Cost, link: Link) -> Json:
    sent, flops, chunks, seconds = modelled
    return {
        "chunks": chunks,
        "sent_mean": sum(sent) / len(sent),
        "sent_most": max(sent),
        "imbalance": modelled.imbalance,
        "seconds": seconds,
        "speed_up": sum(flops) / (link.tflops * 1e12) / seconds,
    }


def _layer(setup: Setup) -> Json:
    geometry, model = setup.geometry, setup.model
    return {
        "grid": list(geometry.grid.shape if model is None else model.grid(setup.size)),
        "tokens": geometry.grid.tokens - sum(geometry.replicated),
        "text_tokens": sum(geometry.replicated),
        "batch": geometry.samples,
        **geometry.head_layout._asdict(),
        "itemsize": geometry.itemsize,
        "projections": geometry.widths is not None,
    }


def _model(setup: Setup) -> Json | None:
    if (model := setup.model) is None:
        return None
    return {
        "name": model.name,
        "size": list(setup.size),
        "layers": model.layers,
        "feed_forward": model.feed_forward,
        "parameters": model.parameters,
        "transformers": model.transformers,
        "weights": memory.weights(model, setup.geometry),
        "feed_forward_hidden": max(memory.feed_forward(model, setup.geometry)),
    }
