"""Arguments that have an entry for each token, and how a rank gets its part of them.

A plan describes one by its shape, with `L` for the token axis, as in `"B L C"` or `"... L D"`. A
tensor with another number of axes, or with one entry along `L`, is the same for all tokens. A shape
covers every tensor in a tuple, list or dict, and a tuple of shapes covers them one by one.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from seqfuse.integrations import nested
from seqfuse.integrations.diffusers.split import Split

PerToken = str | tuple[str | None, ...] | Callable[[Any, Split], Any]


def own_part(value: Any, described: PerToken | None, split: Split) -> Any:
    """This rank's part of `value`. Tensors are views where they can be."""
    if value is None or described is None:
        return value
    if isinstance(described, tuple):
        return tuple(own_part(*pair, split) for pair in zip(value, described, strict=True))
    if not isinstance(described, str):
        return described(value, split)
    tensors = with_token_axis(value, described).items()
    parts = {name: split.own(tensor, axis) for name, (tensor, axis) in tensors}
    return nested.replaced(value, parts)


def with_token_axis(value: Any, shape: str) -> dict[str, tuple[Tensor, int]]:
    """The tensors within `value` that have an entry for each token, each with that axis."""
    axes = shape.split()
    axis = axes.index("L") - len(axes)
    return {
        name: (leaf, axis)
        for name, leaf in nested.leaves(value).items()
        if isinstance(leaf, Tensor)
        and (leaf.dim() == len(axes) or axes[0] == "...")
        and leaf.shape[axis] != 1
    }


def first_tokens(count: int, split: Split) -> int:
    """How many of the first `count` tokens this rank holds."""
    return max(0, min(count - split.start, split.held))


def last_tokens(count: int, split: Split) -> int:
    """How many of the last `count` tokens this rank holds."""
    return split.held - first_tokens(split.tokens - count, split)


def rows_by_token(rows: Tensor, split: Split) -> Tensor:
    """This rank's part of `[B·L, ...]`."""
    return split.own(rows.unflatten(0, (-1, split.tokens))).flatten(0, 1)
