"""Checks of `grid`, `pattern` and `relative_bias` that need only this rank."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from seqfuse.core import checks
from seqfuse.layout.sparse import given
from seqfuse.layout.sparse.boxes import ChunkCausal, Neighborhood, Sliding, checked_grid
from seqfuse.layout.sparse.given import BlockSparse, Packed, TopBlocks
from seqfuse.layout.sparse.rules import NAMES, tensors_of


def grid(value: Sequence[int], own: Sequence[int]) -> tuple[int, ...]:
    """`grid` as a tuple. `own` are the input's token axes."""
    whole = checked_grid(value)
    if len(own) != 1:
        raise ValueError(f"grid is for flat tokens, but the input has the grid {tuple(own)}")
    return whole


def pattern_type(value: object) -> None:
    kinds = Neighborhood, Sliding, ChunkCausal, BlockSparse, TopBlocks, Packed
    if value is not None and type(value) not in kinds:
        raise TypeError(
            f"pattern must be None or one of seqfuse's {', '.join(sorted(NAMES))}; "
            f"got {type(value).__name__}"
        )


def of_module(value: object, window: object, causal: bool) -> None:
    """Check the `pattern` that a module is built with."""
    pattern_type(value)
    if value is not None and (window is not None or (causal and not isinstance(value, Packed))):
        raise ValueError(f"pattern cannot be used with {'causal' if window is None else 'window'}")


def pattern(value: Any, axes: int, like: Tensor, heads: int) -> None:
    pattern_type(value)
    if isinstance(value, Packed):
        given.check_packed_axes(axes)
    elif isinstance(value, (BlockSparse, TopBlocks)):
        given.check_tile(value.tile, axes)
    elif value is not None:
        value.check(axes)
    names = ("lengths", "") if isinstance(value, Packed) else ("indices", "counts")
    for name, tensor in zip(names, tensors_of(value), strict=True):
        if tensor is not None and not tensor.is_cpu:
            checks.same_device(name, tensor, like)
        if tensor is not None and tensor.dim() > 1:
            samples, own_heads = tensor.shape[:2]
            if (samples != 1 and samples != like.shape[0]) or (
                own_heads != 1 and own_heads != heads
            ):
                raise ValueError(
                    f"{name} must begin with [{like.shape[0]} or 1, {heads} or 1], for the samples "
                    f"and the heads; got {list(tensor.shape)}"
                )


def relative_bias(value: Tensor | None, axes: int, like: Tensor, heads: int) -> None:
    if value is None:
        return
    checks.tensor("relative_bias", value, like, same_dtype=False)
    fits = value.dim() == axes + 1 and value.shape[0] == heads
    if not fits or any(size % 2 == 0 for size in value.shape[1:]):
        raise ValueError(
            f"relative_bias must be [{heads}, 2·r + 1 for each of the {axes} grid axes], "
            f"got shape {list(value.shape)}"
        )
