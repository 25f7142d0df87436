"""A call, prepared once: its global grids, row tables, plan and backend.

A `Call` holds none of the call's own tensors, so every later call of the same shapes reuses it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqfuse.comm.group import by_name
from seqfuse.comm.links import Link, default_chunks, link_for
from seqfuse.comm.plans.geometry import Geometry
from seqfuse.comm.plans.plan import Plan
from seqfuse.comm.plans.registry import may_ring, plan_for
from seqfuse.kernels.runtime.estimate import Work
from seqfuse.kernels.runtime.tiles import length_bucket
from seqfuse.kernels.runtime.tuning_file import Layer
from seqfuse.layout import cache
from seqfuse.layout.heads import HeadLayout
from seqfuse.layout.relative import RelativeBias, coordinates_of
from seqfuse.layout.shards import Grid
from seqfuse.layout.spec import TRANSFORMS, Context, Dropout, KeyRanges, RopeAddressing, Spec
from seqfuse.ops import attention_checks
from seqfuse.ops.backends import selection
from seqfuse.ops.backends.base import Backend
from seqfuse.ops.explanation import Record
from seqfuse.ops.options import (
    NO_LSE,
    NUMBERED,
    TABLE,
    TENSORS,
    Options,
    features_of,
    needs_one_grid,
    tensors_of,
    without_tensors,
)
from seqfuse.ops.shard_sizes import Sizes

MOST_TOKENS = 2**31 - 1024  # rows are numbered in int32, up to the end of a tile
# The options that a `Spec` takes as they are, since it has a field of their name.
_IN_SPEC = [field.name for field in fields(Spec) if field.name in TABLE and field.name != "scale"]
_TENSORS_IN_SPEC = [name for name in _IN_SPEC if name in TENSORS]


class Shapes(NamedTuple):
    """This rank's shapes, whether the op was given x or q, k and v."""

    samples: int
    grid: tuple[int, ...]
    key_grid: tuple[int, ...]
    head_layout: HeadLayout
    widths: tuple[int, int] | None = None  # of x and y
    packed: bool = True  # whether one weight gives q, k and v

    @property
    def projections(self) -> bool:
        """Whether the op runs the projections too."""
        return self.widths is not None


@dataclass(frozen=True, eq=False)
class Call:
    """What a strategy works from. Grids are global."""

    options: Options  # without their tensors
    shapes: Shapes
    sizes: Sizes | None  # if they were exchanged
    device: torch.device
    grid: Grid
    key_grid: Grid
    plan: Plan | None  # None is one device
    layer: Layer
    work: Work | None  # if one launch could run the whole layer at its best
    backend: Backend
    record: Record
    bare_spec: Spec  # without the options' tensors
    has_tensors: bool
    rope: RopeAddressing | None
    coordinates: Tensor | None  # for a relative bias

    def spec(self, options: Options) -> Spec:
        """What the backend computes in a call that has the tensors of `options`."""
        if not self.has_tensors:
            return self.bare_spec
        given: dict[str, Any] = {name: getattr(options, name) for name in _TENSORS_IN_SPEC}
        given["norms"] = norms = options.norms
        if options.joint and (any(norms) or any(options.context_norms)):
            given["context"] = Context(options.context_norms, options.replicated)
        if self.rope is not None and options.cos is not None and options.sin is not None:
            given["rotary"] = self.rope.rotary(options.cos, options.sin, options.halves)
        if (lengths := options.key_lengths) is not None:
            keys = self.key_grid.tokens
            attention_checks.length_values("key_lengths", lengths, keys, options.packed)
            given["key_ranges"] = KeyRanges.of(lengths, options.packed, keys, self.device)
        if options.seed is not None:
            given["dropout"] = Dropout(options.dropout_p, options.seed)
        if options.relative_bias is not None and self.coordinates is not None:
            given["relative"] = RelativeBias(options.relative_bias, self.coordinates)
        if (walk := self.bare_spec.walk).sparse is not None and options.indices is not None:
            given["walk"] = replace(walk, sparse=walk.sparse.given(options.indices, options.counts))
        return replace(self.bare_spec, **given)


def prepare(like: Tensor, shapes: Shapes, options: Options, sizes: Sizes | None) -> Call:
    """The `Call` for tensors like `like`. Its errors depend on nothing that differs among ranks."""
    link = None if options.group is None else link_for(by_name(options.group))
    key = Call, like.dtype, like.device, shapes, sizes, link, *map(_summary, options)
    return cache.TABLES.get(key, lambda: _new_call(like, shapes, options, sizes, link), True)


def _summary(value: object) -> object:
    """All that preparing reads of an option, as part of a key."""
    if isinstance(value, Tensor):
        return value.shape
    return tuple(value) if isinstance(value, list) else value


def _new_call(
    like: Tensor, shapes: Shapes, options: Options, sizes: Sizes | None, link: Link | None
) -> Call:
    grid, key_grid = _global_grids(shapes, options, sizes)
    _check_grid(options, grid)
    _check_broadcasts(shapes, options, grid, key_grid)
    head_layout, pattern = shapes.head_layout, options.pattern
    features = features_of(options, head_layout.key_heads)
    numbered = bool(features.of_backend & NUMBERED)
    plan = None
    if link is not None:
        geometry = Geometry(
            grid, key_grid, *head_layout, pattern, numbered, shapes.samples, like.itemsize,
            shapes.widths, options.replicated, options.joint and shapes.projections,
        )  # fmt: skip
        of_plan = features.of_plan | _lacking_lse(like, geometry, options)
        chunks = options.chunks
        if chunks is None and options.cache is not None:  # or a rank's heads would vary with a step
            chunks = default_chunks(2**62, link)
        plan = plan_for(geometry, options.strategy, chunks, link, of_plan)

    walk = pattern.walk(grid, key_grid, numbered, like.device)
    scale = head_layout.head_dim**-0.5 if options.scale is None else options.scale
    bare = without_tensors(options)
    as_given = {name: getattr(bare, name) for name in _IN_SPEC}
    spec = Spec(walk, scale, features.of_backend, needs_lse=options.needs_lse, **as_given)
    rope = None if options.cos is None else RopeAddressing.of(grid, options.cos.shape, like.device)
    coordinates = None
    if options.relative_bias is not None:
        coordinates = coordinates_of(
            tuple(options.grid or grid.shape), options.replicated, like.device
        )

    layer = Layer(
        projections=shapes.projections and (plan is None or plan.keeps_heads_together),
        dtype=str(like.dtype).removeprefix("torch."),
        head_dim=head_layout.head_dim,
        length=length_bucket(walk.key_groups.longest),
        indirect=not walk.groups_hold
        or (walk.groups.rows is not None and not (plan and plan.sorts_tokens)),
        transforms=bool(spec.features & TRANSFORMS),
        masks=not spec.features <= selection.UNMASKED,
        training=options.save,
    )
    work = None
    if (
        layer.projections
        and shapes.widths is not None
        and walk.groups_hold
        and _one_pass(shapes, options)
    ):
        ranks = max(1, len(grid.shards))
        tokens, count = (-(-shapes.samples * n // ranks) for n in (grid.tokens, walk.groups.count))
        head = head_layout.heads, head_layout.head_dim
        work = Work(tokens, count, walk.groups.longest, *head, *shapes.widths, options.save)
    name = selection.resolve(options.backend, like, layer, work, spec.features)
    if options.causal and selection.is_registered(name) and grid.tokens != key_grid.tokens:
        raise ValueError(
            f"the {name!r} backend takes causal only with as many keys as queries, got "
            f"{key_grid.tokens} and {grid.tokens}: use the 'torch' or 'auto' backend"
        )
    reason = None if shapes.projections else options.unfused or "attention was given q, k and v"
    record = Record(name, plan.name if plan else None, shapes.projections, reason)
    has_tensors = any(tensor is not None for tensor in tensors_of(options))
    return Call(
        bare, shapes, sizes, like.device, grid, key_grid, plan, layer, work,
        selection.instance(name), record, spec, has_tensors, rope, coordinates,
    )  # fmt: skip


def _one_pass(shapes: Shapes, options: Options) -> bool:
    """Whether `block_forward` could get a head's q, k and v from one pass over x."""
    layout = shapes.head_layout
    together = shapes.packed and layout.q_per_kv == 1
    alone = not options.joint and options.cache is None
    return together and alone and not options.across_heads(layout.head_dim)


def _lacking_lse(like: Tensor, geometry: Geometry, options: Options) -> frozenset[str]:
    """`NO_LSE`, if a ring could be chosen and the backend has nothing to merge its steps by."""
    if not selection.is_registered(options.backend) or not may_ring(geometry, options.strategy):
        return frozenset()
    gives_lse = selection.gives_lse(options.backend, like, geometry.head_dim)
    return frozenset() if gives_lse else frozenset({NO_LSE})


def _global_grids(shapes: Shapes, options: Options, sizes: Sizes | None) -> tuple[Grid, Grid]:
    """The grids of the queries and of the keys, over all ranks."""
    grid, key_grid = Grid(shapes.grid), Grid(shapes.key_grid)
    if options.group is not None:
        given = tuple(options.shard_sizes or ())
        sizes = sizes or Sizes(given, given)
        grid = _whole(shapes.grid, options, sizes.queries)
        key_grid = _whole(shapes.key_grid, options, sizes.keys)
        if key_grid != grid and (because := needs_one_grid(options, len(shapes.grid))):
            raise ValueError(
                f"with {because}, k must have the shards of q {sizes.queries}, got {sizes.keys}"
            )
    if shapes.samples * max(grid.tokens, key_grid.tokens) > MOST_TOKENS:
        raise ValueError(f"the input may have {MOST_TOKENS:,} tokens over all samples and ranks")
    return grid, key_grid


def _whole(shard: tuple[int, ...], options: Options, sizes: tuple[int, ...]) -> Grid:
    """The global grid. Replicated tokens count as part of the first and the last rank's shard."""
    axis = options.dim - 1
    sizes = sizes[0] + options.front, *sizes[1:-1], sizes[-1] + options.back
    return Grid((*shard[:axis], sum(sizes), *shard[axis + 1 :]), axis, sizes)


def _check_grid(options: Options, grid: Grid) -> None:
    if (
        options.grid is not None
        and math.prod(options.grid) + sum(options.replicated) != grid.tokens
    ):
        raise ValueError(
            f"grid {tuple(options.grid)} must have the {grid.tokens - sum(options.replicated)} "
            f"tokens of all shards that are not replicated, got {math.prod(options.grid)}"
        )


def _check_broadcasts(shapes: Shapes, options: Options, grid: Grid, key_grid: Grid) -> None:
    if options.cos is not None:
        target = (shapes.samples, *grid.shape, options.heads, options.cos.shape[-1])
        hint = "" if options.group is None else f" (if the shards are of dim {options.dim})"
        _check_broadcast("rope", options.cos, target, f"[B, *global grid{hint}, heads, R]")
    if options.bias is not None:
        target = (shapes.samples, options.heads, grid.tokens, key_grid.tokens)
        _check_broadcast("bias", options.bias, target, "[B, heads, Lq, Lk]")


def _check_broadcast(name: str, tensor: Tensor, target: Sequence[int], meaning: str) -> None:
    pairs = zip(reversed(tensor.shape), reversed(target), strict=False)
    if tensor.dim() > len(target) or any(size not in (1, wanted) for size, wanted in pairs):
        raise ValueError(
            f"{name} must broadcast to {meaning} = {list(target)}, got {list(tensor.shape)}"
        )
