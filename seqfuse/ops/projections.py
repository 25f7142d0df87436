"""The linear layers around attention, and how q, k and v lie in the first one's output."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from seqfuse.layout.heads import HeadLayout

QKV = tuple[Tensor, Tensor, Tensor]
ALL = slice(None)


class Linear(NamedTuple):
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None

    def transposed(self) -> "Linear":
        """The layer that turns this one's output gradient into its input gradient."""
        return Linear(self.weight.T)

    def outputs(self, features: slice) -> "Linear":
        """The layer that gives only some of the features. It copies nothing."""
        return Linear(self.weight[features], None if self.bias is None else self.bias[features])

    def of_heads(self, heads: slice, width: int) -> "Linear":
        """`outputs`, for consecutive heads of `width` features."""
        return self.outputs(slice(heads.start * width, heads.stop * width))


# Layers whose outputs lie side by side in one buffer, each with its columns there.
Columns = Sequence[tuple[slice, Linear]]


class Projection(NamedTuple):
    """Turns tokens into a buffer `[B, L, features]`: the heads of q, then of k, then of v."""

    layers: tuple[Linear, ...]  # one for all three, or one for each
    head_layout: HeadLayout

    @property
    def features(self) -> int:
        return sum(self.head_layout.widths)

    @property
    def packed(self) -> Linear | None:
        """The one layer for q, k and v, if there is one."""
        return self.layers[0] if len(self.layers) == 1 else None

    @property
    def apart(self) -> Sequence[Linear]:
        """The layers of q, of k and of v."""
        if (packed := self.packed) is None:
            return self.layers
        return [packed.outputs(own) for own in side_by_side(self.head_layout.widths)]

    @property
    def columns(self) -> Columns:
        """The layers that fill the buffer."""
        if (packed := self.packed) is not None:
            return [(ALL, packed)]
        return list(zip(side_by_side(self.head_layout.widths), self.layers, strict=True))

    @property
    def qk_columns(self) -> Columns:
        """The layers that fill a buffer of q and k alone."""
        if (packed := self.packed) is None:
            return self.columns[:2]
        return [(ALL, packed.outputs(slice(sum(self.head_layout.widths[:2]))))]

    def split(self, buffer: Tensor) -> QKV:
        """q, k and v as views `[B, L, heads, D]` of a buffer."""
        heads, key_heads, head_dim = self.head_layout
        by_head = buffer.view(*buffer.shape[:2], heads + 2 * key_heads, head_dim)
        q, k, v = by_head.split_with_sizes([heads, key_heads, key_heads], 2)
        return q, k, v

    def by_rank(self, key_heads: slice, ranks: int, only_v: bool = False) -> Columns:
        """The layers for `key_heads` alone, with an equal share of each for each of `ranks`.

        The columns are those of one rank's buffer. A packed weight's rows are gathered, so that
        one wide matmul does for all three.
        """
        widths = [width // self.head_layout.key_heads for width in self.head_layout.widths]
        layers = [layer.of_heads(key_heads, w) for layer, w in zip(self.apart, widths, strict=True)]
        if only_v or self.packed is None:
            columns = side_by_side([len(layer.weight) // ranks for layer in layers])
            return list(zip(columns, layers, strict=True))[2 * only_v :]

        def gathered(qkv: Sequence[Tensor]) -> Tensor:
            return torch.cat([each.unflatten(0, (ranks, -1)) for each in qkv], 1).flatten(0, 1)

        biases = [layer.bias for layer in layers if layer.bias is not None]
        weight = gathered([layer.weight for layer in layers])
        return [(ALL, Linear(weight, gathered(biases) if biases else None))]


class Stream(NamedTuple):
    """Tokens with both their projections. A layer has one stream, or in joint attention two."""

    x: Tensor  # [B, L, C]
    qkv: Projection
    out: Linear

    def new_result(self) -> Tensor:
        return self.x.new_empty((*self.x.shape[:2], self.out.weight.shape[0]))

    def on(self, x: Tensor) -> "Stream":
        """The same layers, on other tokens."""
        return Stream(x, self.qkv, self.out)


class StreamGrads(NamedTuple):
    """A stream's side of backward. `dy` and `dx` are contiguous.

    `qkv` and `out` take that projection's input and its output's gradient, both as rows. A strategy
    calls each once, on the caller's CUDA stream. The weights' gradients follow without an exchange.
    """

    dy: Tensor
    dx: Tensor | None  # to be filled, if it is wanted
    qkv: Callable[[Tensor, Tensor], None]
    out: Callable[[Tensor, Tensor], None]


def side_by_side(sizes: Sequence[int]) -> list[slice]:
    """Consecutive slices of these sizes, from 0 on."""
    return [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def by_stream(tensor: Tensor, streams: Sequence[Stream]) -> Sequence[Tensor]:
    """Each stream's tokens of `tensor[B, L, ...]`."""
    return [tensor] if len(streams) == 1 else tensor.split([s.x.shape[1] for s in streams], 1)


def k_and_v(kv: Tensor) -> tuple[Tensor, Tensor]:
    """Views `[B, tokens, heads, D]` of the `[tokens, B, 2, heads, D]` in which both travel."""
    k, v = kv.transpose(0, 1).unbind(2)
    return k, v


def as_matrix(tensor: Tensor) -> Tensor:
    """`[B, L, ...]` as `[B·L, features]`. It is a copy only if the samples lie apart."""
    samples, tokens, *features = tensor.shape
    return tensor.reshape(samples * tokens, math.prod(features))
