"""Inside an op: agree with the other ranks, and turn the arguments into a `Call`."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from seqfuse.comm.agreement import exchange_sizes, peers_of, raising_together, shape_around
from seqfuse.comm.cost import Plan, plan_for
from seqfuse.comm.geometry import Geometry
from seqfuse.comm.group import by_name
from seqfuse.comm.heads_plan import HeadsPlan
from seqfuse.comm.links import link_for
from seqfuse.comm.windows_plan import WindowsPlan
from seqfuse.kernels.estimate import Work
from seqfuse.kernels.tiles import length_bucket
from seqfuse.kernels.tuning_file import Layer
from seqfuse.layout.cache import cached
from seqfuse.layout.groups import Groups, members, token_groups
from seqfuse.layout.shards import Grid
from seqfuse.layout.spec import Dropout, KeyRanges, Rotary, Spec
from seqfuse.ops import checks
from seqfuse.ops.backends import selection
from seqfuse.ops.backends.base import Backend
from seqfuse.ops.options import Extras, Options

MOST_TOKENS = 2**31 - 1024  # rows are numbered in int32, up to the end of a tile
# These may differ between ranks. All other options must not.
LOCAL_OPTIONS = ("backend", "save", "group")


class Sizes(NamedTuple):
    """What the exchange tells of each rank."""

    queries: tuple[int, ...]
    keys: tuple[int, ...]
    joins: tuple[int, ...] = ()  # whether it can run backward


@dataclass(frozen=True)
class Shapes:
    """This rank's shapes, whether the op was given x or q, k and v."""

    samples: int
    grid: tuple[int, ...]
    key_grid: tuple[int, ...]
    key_heads: int
    head_dim: int
    widths: tuple[int, int] | None = None  # of x and y

    @property
    def projections(self) -> bool:
        return self.widths is not None


@dataclass(frozen=True)
class Call:
    """What a strategy works from. Grids are global."""

    options: Options
    shapes: Shapes
    device: torch.device
    plan: Plan | None  # None is one device
    grid: Grid
    key_grid: Grid
    spec: Spec
    layer: Layer
    work: Work | None  # if the backend runs the projections too
    backend: Backend


Observer = Callable[[Tensor, Call, Extras], None]
_observers: list[Observer] = []


@contextlib.contextmanager
def observed(observer: Observer) -> Iterator[None]:
    """Show `observer` each call within the block, in compiled code too."""
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)


def agree(
    operands: Mapping[str, Tensor | None], shapes: Shapes, extras: Extras, options: Options
) -> Sizes | None:
    """Check that the backend can run, and exchange the shard sizes unless they were given."""
    like = next(iter(operands.values()))
    assert like is not None
    masked = "bias" if extras.bias is not None else "dropout_p" if options.dropout_p else None
    if options.group is not None and options.return_lse and options.save:  # it always travels
        masked = masked or "a gradient for the log-sum-exp"
    peers = peers_of(options.group, options.shard_sizes)
    with raising_together(peers):
        if error := selection.obstacle(options.backend, like, shapes.head_dim, masked):
            raise error
    if peers is None:
        return None

    call: dict[str, object] = {
        name: list(value) if isinstance(value, (list, tuple)) else value
        for name, value in options._asdict().items()
        if name not in LOCAL_OPTIONS
    }
    for name, value in {**operands, **extras._asdict()}.items():
        name = "rope" if name in ("cos", "sin") else name
        sharded = options.dim if name in ("x", "q", "k", "v") else -1
        call[f"the shape of {name}"] = None if value is None else shape_around(value.shape, sharded)
        call[f"the dtype of {name}"] = None if value is None else value.dtype
    if extras.key_lengths is not None and extras.key_lengths.device.type == "cpu":
        call["key_lengths"] = extras.key_lengths.tolist()
    call["replicated"] = call.pop("front"), call.pop("back")
    own = [
        grid[options.dim - 1] - sum(options.replicated) for grid in (shapes.grid, shapes.key_grid)
    ]
    sizes = Sizes(*exchange_sizes(peers, (*own, int(options.save)), call))
    return sizes if options.shard_sizes is None else None


def prepare(
    like: Tensor, shapes: Shapes, extras: Extras, options: Options, sizes: Sizes | None
) -> Call:
    """Checks what depends on the global grid. That is the same on every rank, so all raise."""
    grid, key_grid = Grid(shapes.grid), Grid(shapes.key_grid)
    if options.group is not None:
        given = tuple(options.shard_sizes or ())
        sizes = sizes or Sizes(given, given)
        grid = _whole(shapes.grid, options, sizes.queries)
        key_grid = _whole(shapes.key_grid, options, sizes.keys)
        if any(options.replicated) and key_grid != grid:
            raise ValueError(
                f"with replicated, k must have the shards of q {sizes.queries}, got {sizes.keys}"
            )
    if shapes.samples * max(grid.tokens, key_grid.tokens) > MOST_TOKENS:
        raise ValueError(f"the input may have {MOST_TOKENS:,} tokens over all samples and ranks")

    window = None if options.window is None else tuple(options.window)
    shift = None if options.shift is None else tuple(options.shift)
    masked = any(mask is not None for mask in (extras.bias, extras.seed, extras.key_lengths))
    ordered = masked or options.causal
    groups = key_groups = _groups(grid, window, shift, ordered, like.device)
    if key_grid != grid:
        key_groups = _groups(key_grid, None, None, ordered, like.device)
    rotary = key_ranges = None
    if extras.cos is not None and extras.sin is not None:
        target = (shapes.samples, *grid.shape, options.heads, extras.cos.shape[-1])
        hint = "" if options.group is None else f" (if the shards are of dim {options.dim})"
        _check_broadcast("rope", extras.cos, target, f"[B, *global grid{hint}, heads, R]")
        rotary = Rotary.over(grid, extras.cos, extras.sin, options.halves)
    if extras.bias is not None:
        target = (shapes.samples, options.heads, grid.tokens, key_grid.tokens)
        _check_broadcast("bias", extras.bias, target, "[B, heads, Lq, Lk]")
    if extras.key_lengths is not None:
        checks.length_values("key_lengths", extras.key_lengths, key_grid.tokens, options.packed)
        key_ranges = KeyRanges.of(extras.key_lengths, options.packed, key_grid.tokens, like.device)
    spec = Spec(
        groups=groups,
        key_groups=key_groups,
        scale=shapes.head_dim**-0.5 if options.scale is None else options.scale,
        causal=options.causal,
        q_norm=extras.q_norm,
        k_norm=extras.k_norm,
        norm_eps=options.norm_eps,
        rotary=rotary,
        bias=extras.bias,
        key_ranges=key_ranges,
        dropout=None if extras.seed is None else Dropout(options.dropout_p, extras.seed),
    )
    plan = None
    if options.group is not None:
        geometry = Geometry(
            grid, key_grid, options.heads, shapes.key_heads, shapes.head_dim, window, shift,
            options.causal, masked, shapes.samples, like.itemsize, shapes.widths,
        )  # fmt: skip
        link = link_for(by_name(options.group))
        plan = plan_for(geometry, options.strategy, options.chunks, link)
    # A ring sorts its tokens first, and attends to them without a row table.
    ring = isinstance(plan, HeadsPlan) and plan.ring.teams > 1
    layer = Layer(
        projections=shapes.projections and (plan is None or isinstance(plan, WindowsPlan)),
        dtype=str(like.dtype).removeprefix("torch."),
        head_dim=shapes.head_dim,
        length=length_bucket(spec.key_groups.longest),
        indirect=groups.rows is not None and not ring,
        transforms=spec.transforms,
        masks=options.return_lse or masked,
        training=options.save,
    )
    work = None
    if layer.projections and shapes.widths is not None:
        ranks = max(1, len(grid.shards))
        tokens, count = (-(-shapes.samples * n // ranks) for n in (grid.tokens, groups.count))
        head = options.heads, shapes.head_dim
        work = Work(tokens, count, groups.longest, *head, *shapes.widths, options.save)
    backend = selection.resolve(options.backend, like, layer, work)
    call = Call(options, shapes, like.device, plan, grid, key_grid, spec, layer, work, backend)
    for observer in _observers:
        observer(like, call, extras)
    return call


def sizes_as_tensor(sizes: Sizes | None, like: Tensor) -> Tensor:
    """Exchanged sizes are kept for backward, on the CPU so that reading them needs no sync.

    Exported programs fix the shape at `[2, ranks]`, so a rank that will not join backward is
    marked by inverting the bits of its first size.
    """
    if sizes is None:
        return like.new_empty(0, dtype=torch.int64)
    marked = [n if joins else ~n for n, joins in zip(sizes.queries, sizes.joins, strict=True)]
    return torch.tensor([marked, sizes.keys], dtype=torch.int64, device="cpu")


def sizes_from_tensor(sizes: Tensor) -> Sizes | None:
    if sizes.numel() == 0:
        return None
    marked, keys = sizes.tolist()
    return Sizes(tuple(max(n, ~n) for n in marked), tuple(keys), tuple(n >= 0 for n in marked))


def by_token(tensor: Tensor, trailing: int) -> Tensor:
    """`[B, *grid, ...]` as `[B, tokens, ...]`, where `...` is `trailing` axes."""
    shape = tensor.shape
    return tensor.reshape(shape[0], math.prod(shape[1:-trailing]), *shape[-trailing:])


def _whole(shard: tuple[int, ...], options: Options, sizes: tuple[int, ...]) -> Grid:
    """Replicated tokens count as part of the first and the last rank's shard."""
    axis = options.dim - 1
    sizes = sizes[0] + options.front, *sizes[1:-1], sizes[-1] + options.back
    return Grid((*shard[:axis], sum(sizes), *shard[axis + 1 :]), axis, sizes)


def _groups(
    grid: Grid,
    window: tuple[int, ...] | None,
    shift: tuple[int, ...] | None,
    ordered: bool,
    device: torch.device,
) -> Groups:
    """`ordered` says that a mask or dropout depends on the tokens' places.

    If none does, one group of all tokens needs no row table, in whatever order shards arrive.
    Rope has a table of its own.
    """
    shuffled = not grid.row_major and not ordered
    if shuffled and (window is None or _one_window(grid, window, shift)):
        return token_groups(Grid(grid.shape), None, None, device)
    return token_groups(grid, window, shift, device)


@cached  # so that a repeated call does not keep `members`, four times the size of a row table
def _one_window(grid: Grid, window: tuple[int, ...], shift: tuple[int, ...] | None) -> bool:
    return len(members(grid, window, shift).sizes) == 1


def _check_broadcast(name: str, tensor: Tensor, target: Sequence[int], meaning: str) -> None:
    pairs = zip(reversed(tensor.shape), reversed(target), strict=False)
    if tensor.dim() > len(target) or any(size not in (1, wanted) for size, wanted in pairs):
        raise ValueError(
            f"{name} must broadcast to {meaning} = {list(target)}, got {list(tensor.shape)}"
        )
