"""The linear layers around attention, and how q, k and v lie in the first one's output."""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor

from seqfuse.layout.heads import HeadLayout

QKV = tuple[Tensor, Tensor, Tensor]


class Linear(NamedTuple):
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None

    def transposed(self) -> "Linear":
        """The layer that turns this one's output gradient into its input gradient."""
        return Linear(self.weight.T)


# `Backend.project`: applies a layer to `[rows, inputs]`, into `[pieces, rows, outputs / pieces]`.
Matmul = Callable[[Tensor, Linear, Tensor], None]


class Projection(Protocol):
    """Turns tokens into q, k and v, which lie in one buffer `[B, L, *token_shape]`."""

    @property
    def head_layout(self) -> HeadLayout: ...

    @property
    def token_shape(self) -> tuple[int, ...]: ...

    @property
    def layer(self) -> Linear:
        """The whole projection as one layer, for a kernel that fuses it with attention."""

    def split(self, buffer: Tensor) -> QKV:
        """q, k and v as views `[B, L, heads, D]` of a buffer, which may hold only some heads."""

    def forward(self, matmul: Matmul, x: Tensor, buffer: Tensor) -> None:
        """Fill the contiguous `buffer` from `x[B, L, C]`."""

    def input_gradient(self, matmul: Matmul, gradient: Tensor, dx: Tensor) -> None:
        """Fill the contiguous `dx` from the gradient of the buffer."""

    def by_rank(self, key_heads: slice, ranks: int) -> Linear:
        """The layer for `key_heads` alone, whose output is one buffer for each of `ranks`."""


class PackedQKV(NamedTuple):
    """One layer whose rows are those of q, then of k, then of v, with equally many heads."""

    layer: Linear
    head_layout: HeadLayout

    @property
    def token_shape(self) -> tuple[int, ...]:
        return 3, self.head_layout.heads, self.head_layout.head_dim

    def split(self, buffer: Tensor) -> QKV:
        q, k, v = buffer.unbind(2)
        return q, k, v

    def forward(self, matmul: Matmul, x: Tensor, buffer: Tensor) -> None:
        matmul(x.flatten(0, 1), self.layer, one_piece(buffer))

    def input_gradient(self, matmul: Matmul, gradient: Tensor, dx: Tensor) -> None:
        matmul(as_matrix(gradient), self.layer.transposed(), one_piece(dx))

    def by_rank(self, key_heads: slice, ranks: int) -> Linear:
        return heads_by_rank(self.layer, self.token_shape, key_heads, ranks)


class Weights(NamedTuple):
    """Both projections of an attention layer."""

    qkv: Projection
    out: Linear


def heads_by_rank(layer: Linear, outputs: tuple[int, ...], heads: slice, ranks: int) -> Linear:
    """Of a layer with `outputs = (slots, heads, D)`, the rows of `heads`, ordered rank by rank."""

    def rows(features: Tensor) -> Tensor:
        chosen = features.unflatten(0, outputs)[:, heads]
        return chosen.unflatten(1, (ranks, -1)).transpose(0, 1).flatten(0, 3)

    return Linear(rows(layer.weight), None if layer.bias is None else rows(layer.bias))


def as_matrix(tensor: Tensor) -> Tensor:
    """A contiguous `[B, L, ...]` as `[B·L, features]`."""
    samples, tokens, *features = tensor.shape
    return tensor.view(samples * tokens, math.prod(features))


def one_piece(tensor: Tensor) -> Tensor:
    """A contiguous `[B, L, ...]` as `[1, B·L, features]`."""
    samples, tokens, *features = tensor.shape
    return tensor.view(1, samples * tokens, math.prod(features))
