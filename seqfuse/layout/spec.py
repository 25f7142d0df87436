"""Everything that attention needs besides q, k and v, as one value.

Below the public functions every activation is `[B, tokens, heads, D]`, with any strides.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import torch
from torch import Tensor

from seqfuse.core.dtypes import wide
from seqfuse.layout.cache import cached, capturing, lasting
from seqfuse.layout.cached_keys import CachedKeys
from seqfuse.layout.groups import Groups, equal_groups
from seqfuse.layout.patterns import Walk
from seqfuse.layout.qk_norm import NO_NORMS, Norms
from seqfuse.layout.relative import RelativeBias
from seqfuse.layout.shards import FRONT, SHARD, Grid, part_rows
from seqfuse.layout.sparse.rules import NAMES
from seqfuse.layout.sparse.walk import SparseWalk

# A weight that backward rebuilds from a log-sum-exp of x is off by about x roundings.
LARGE_LSE = 64.0
# The features that change q and k before attention.
TRANSFORMS = frozenset({"qk_norm", "rope"})
# The features that need a sparse walk.
GLOBAL_TOKENS, MASKED_WINDOW = "global tokens", "a bias or key_lengths with a window"
SPARSE = NAMES | {"relative_bias", GLOBAL_TOKENS, MASKED_WINDOW}


@dataclass(frozen=True, eq=False)
class Rotary:
    """Rope tables, addressed by row of memory."""

    cos: Tensor  # float32 [B or 1, entries, heads or 1, R], with the strides of `sin`
    sin: Tensor
    entries: Tensor | None  # int32 [tokens], each row's entry; None when it is the row itself
    halves: bool

    def at(self, rows: Tensor) -> "Rotary":
        """The same tables, addressed from memory that holds only `rows`."""
        return replace(self, entries=rows if self.entries is None else self.entries[rows])

    def within(self, rows: slice) -> "Rotary":
        """`at`, for consecutive rows."""
        if self.entries is not None:
            return replace(self, entries=self.entries[rows])
        return replace(self, cos=self.cos[:, rows], sin=self.sin[:, rows])


class RopeAddressing(NamedTuple):
    """How rope tables that broadcast to `[B, *grid, heads, R]` are read without expanding them."""

    shape: tuple[int, ...]  # of `Rotary.cos`
    entries: Tensor | None

    @classmethod
    def of(cls, grid: Grid, table_shape: Sequence[int], device: torch.device) -> "RopeAddressing":
        shape = (1,) * (len(grid.shape) + 3 - len(table_shape)) + tuple(table_shape)
        direct = grid.row_major and shape[1:-2] == grid.shape
        flat = shape[0], math.prod(shape[1:-2]), *shape[-2:]
        return cls(flat, None if direct else _entries(grid, shape[1:-2], device))

    def rotary(self, cos: Tensor, sin: Tensor, halves: bool) -> Rotary:
        cos, sin = cos.reshape(self.shape), sin.reshape(self.shape)
        if cos.stride() != sin.stride() or cos.stride(-1) != 1:
            cos, sin = cos.contiguous(), sin.contiguous()
        return Rotary(cos, sin, self.entries, halves)


@cached
def _entries(grid: Grid, table_grid: tuple[int, ...], device: torch.device) -> Tensor:
    entries = torch.arange(math.prod(table_grid), dtype=torch.int32, device="cpu")
    return lasting(grid.in_memory_order(entries.view(table_grid)), device)


@dataclass(frozen=True, eq=False)
class KeyRanges:
    """Sample b attends to `lengths[b]` keys.

    They are its own first keys, or, with `starts`, keys of one packed sample that all share.
    """

    lengths: Tensor  # int32 [B], on the device of the keys
    starts: Tensor | None  # int32 [B]
    known: tuple[int, ...] | None  # the lengths, where reading them cost no device sync

    @classmethod
    def of(cls, lengths: Tensor, packed: bool, keys: int, device: torch.device) -> "KeyRanges":
        """Ranges within `keys` rows. Lengths on a GPU cannot be checked, so they are clamped."""
        known = tuple(lengths.tolist()) if lengths.device.type == "cpu" else None
        if known is not None and capturing():  # a graph would copy from memory that is long gone
            lengths = torch.empty(len(known), dtype=torch.int32, device=device)
            for entry, length in zip(lengths, known, strict=True):
                entry.fill_(length)
        lengths = lengths.clamp(0, keys).int().to(device, non_blocking=device.type == "cuda")
        if not packed:
            return cls(lengths, None, known)
        ends = lengths.cumsum(0).clamp(max=keys).int()
        starts = torch.cat([ends.new_zeros(1), ends])[:-1]
        return cls(ends - starts, starts, known)

    def within(self, first: int, keys: int) -> "KeyRanges":
        """The same ranges, which are not packed, over the `keys` keys from `first` on."""
        known = self.known and tuple(max(0, min(n - first, keys)) for n in self.known)
        return KeyRanges((self.lengths - first).clamp(0, keys), None, known)

    def on_host(self) -> tuple[int, ...]:
        return tuple(self.lengths.tolist()) if self.known is None else self.known


@dataclass(frozen=True, eq=False)
class Dropout:
    """Dropout whose mask is a function of `seed` and the global sample, head, query and key."""

    p: float
    seed: Tensor  # int32 [2]
    first_head: int = 0
    # For attention on some of the tokens: each query's entry in the row table of all of them, by
    # its entry in this one, and the place of the first key in its group.
    entries: Tensor | None = None  # int32 [queries]
    first_key: int = 0


class Context(NamedTuple):
    """The second stream of joint attention: tokens at one end, with norms of their own."""

    norms: Norms
    ends: tuple[int, int]  # how many of them this memory holds, in front and at the back


@dataclass(frozen=True, eq=False)
class Spec:
    """What a backend computes: normalise q and k, rotate them, then attend along `walk`.

    A field that has the name of an option in `ops/options.py` is filled from it.
    """

    walk: Walk
    scale: float
    features: frozenset[str]  # those that the call uses; a backend must support all of them
    softcap: float | None = None
    norms: Norms = NO_NORMS
    context: Context | None = None
    norm_eps: float = 1e-6
    centred: bool = False  # whether the norms are layer norms
    rotary: Rotary | None = None
    bias: Tensor | None = None  # [B or 1, heads or 1, Lq or 1, Lk or 1]
    relative: RelativeBias | None = None  # only with a sparse walk
    cached: CachedKeys | None = None
    key_ranges: KeyRanges | None = None
    dropout: Dropout | None = None
    # These are only some of the queries' keys. Backward is given the output and the log-sum-exp
    # over all of them, and must not normalise the weights again. Never with a bias.
    partial: bool = False
    needs_lse: bool = True  # whether anything will read the log-sum-exp

    @property
    def groups(self) -> Groups:
        return self.walk.groups

    @property
    def key_groups(self) -> Groups:
        return self.walk.key_groups

    @property
    def transforms(self) -> bool:
        """Whether q or k is changed before attention."""
        return self.norms is not NO_NORMS or self.rotary is not None or self.context is not None

    def across_heads(self, head_dim: int) -> bool:
        """Whether a norm needs all heads of a token at once."""
        context = self.context is not None and self.context.norms.across_heads(head_dim)
        return context or self.norms.across_heads(head_dim)

    @property
    def chooses(self) -> bool:
        """Whether q and k decide which pairs are allowed."""
        return self.walk.sparse is not None and self.walk.sparse.chooses

    def fusable(self, head_dim: int) -> bool:
        """Whether an attention kernel can normalise and rotate the head that it has loaded.

        Every head must be normalised alone and alike, and nothing else may need the result.
        """
        needed = self.cached is not None or self.chooses
        return not (needed or self.context is not None or self.norms.across_heads(head_dim))

    def along(self, sparse: SparseWalk | None) -> "Spec":
        """The same attention with another sparse walk."""
        return replace(self, walk=replace(self.walk, sparse=sparse))

    def over(self, keys: int) -> "Spec":
        """The same attention over so many `keys`, once the cached ones are among them."""
        walk = replace(self.walk, key_groups=equal_groups(1, keys))
        return replace(self, walk=walk, cached=None, features=self.features - {"cache"})

    def for_part(self, part: int, rows: slice) -> "Spec":
        """Norm and RoPE for memory that holds only `rows`, which lie in one part of a sequence."""
        norms = self.norms if part == SHARD or self.context is None else self.context.norms
        return replace(
            self, norms=norms, context=None, rotary=self.rotary and self.rotary.within(rows)
        )

    def for_rows(self, rows: slice, tokens: int) -> "Spec":
        """`for_part`, for the `rows` of one stream among so many `tokens`."""
        own = self.context is None or rows == part_rows(tokens, self.context.ends)[SHARD]
        return self.for_part(SHARD if own else FRONT, rows)

    def streams(self, tokens: int) -> list[tuple[int, slice, "Spec"]]:
        """Each stream's part, its rows among these `tokens`, and its own norm and RoPE."""
        if self.context is None:
            return [(SHARD, slice(None), self)]
        parts = enumerate(part_rows(tokens, self.context.ends))
        return [(n, rows, self.for_part(n, rows)) for n, rows in parts if rows.stop > rows.start]

    def without_transforms(self) -> "Spec":
        """The same attention, for q and k that are normalised and rotated already."""
        if not self.transforms:
            return self
        plain = self.features - TRANSFORMS
        return replace(self, features=plain, norms=NO_NORMS, context=None, rotary=None)

    def for_tokens(self, walk: Walk, rows: Tensor, entries: Tensor) -> "Spec":
        """The same attention in memory that holds only `rows`, whose table holds `entries`."""
        rotary, dropout = self.rotary and self.rotary.at(rows), self.dropout
        if dropout is not None and walk.sparse is None:
            dropout = replace(dropout, entries=entries)
        return replace(self, walk=walk, rotary=rotary, dropout=dropout)

    def for_heads(self, heads: slice) -> "Spec":
        """The same attention on some of the query heads."""
        rotary, bias, dropout = self.rotary, self.bias, self.dropout
        if rotary is not None:
            cos, sin = part(rotary.cos, 2, heads), part(rotary.sin, 2, heads)
            rotary = replace(rotary, cos=cos, sin=sin)
        if bias is not None:
            bias = part(bias, 1, heads)
        if dropout is not None:
            dropout = replace(dropout, first_head=dropout.first_head + heads.start)
        relative = self.relative and replace(self.relative, table=self.relative.table[heads])
        cached, sparse = self.cached and self.cached.for_heads(heads), self.walk.sparse
        spec = self if sparse is None else self.along(sparse.for_heads(heads))
        masks = {"bias": bias, "relative": relative, "dropout": dropout}
        return replace(spec, rotary=rotary, cached=cached, **masks)  # type: ignore[arg-type]


@dataclass(frozen=True, eq=False)
class SpecGrads:
    """Sums into which backward adds the gradients of a spec's tensors. None is not wanted."""

    norms: Norms = NO_NORMS
    context_norms: Norms | None = None  # None if the spec has no `context`
    bias: Tensor | None = None
    relative: Tensor | None = None

    @classmethod
    def zeros(cls, spec: Spec, bias: bool, relative: bool = False) -> "SpecGrads":
        """Sums of at least float32 for the norms' parameters, and for each bias that is wanted."""

        def zeros(like: Tensor) -> Tensor:
            return like.new_zeros(like.shape, dtype=wide(like.dtype))

        context = None if spec.context is None else spec.context.norms.map(zeros)
        of_bias = zeros(spec.bias) if bias and spec.bias is not None else None
        of_table = zeros(spec.relative.table) if relative and spec.relative is not None else None
        return cls(spec.norms.map(zeros), context, of_bias, of_table)

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        """The sums, in the order of the learned options of `ops/options.py`."""
        q, k, *biases = self.norms.tensors
        return q, k, self.bias, *biases, *(self.context_norms or NO_NORMS).tensors, self.relative

    def for_heads(self, heads: slice) -> "SpecGrads":
        bias = None if self.bias is None else part(self.bias, 1, heads)
        return replace(
            self, bias=bias, relative=None if self.relative is None else self.relative[heads]
        )

    def for_part(self, part: int) -> "SpecGrads":
        """The sums for `Spec.for_part`."""
        own = part == SHARD or self.context_norms is None
        return SpecGrads(self.norms if own else cast(Norms, self.context_norms))

    def add_(self, other: "SpecGrads") -> None:
        for total, more in zip(self.tensors, other.tensors, strict=True):
            if total is not None and more is not None:
                total.add_(more)


def part(tensor: Tensor, dim: int, index: slice) -> Tensor:
    """Slice an axis, unless it is broadcast."""
    return tensor if tensor.shape[dim] == 1 else tensor[(slice(None),) * dim + (index,)]
