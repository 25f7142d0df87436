"""What a strategy must do. Tensors are this rank's, with the grid flattened."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from seqfuse.layout.spec import SpecGrads, wide
from seqfuse.ops.backends.base import QKV, Attended, Cotangents, Weights
from seqfuse.ops.call import Call
from seqfuse.ops.options import Extras


class Kept(NamedTuple):
    """What forward leaves for backward, flat, in a layout that only the strategy knows."""

    stash: Tensor
    stats: Tensor

    @classmethod
    def nothing(cls, like: Tensor) -> "Kept":
        return cls(like.new_empty(0), like.new_empty(0, dtype=wide(like.dtype)))


class Strategy(ABC):
    def __init__(self, call: Call) -> None:
        self.call, self.backend, self.spec = call, call.backend, call.spec

    @abstractmethod
    def attention(self, inputs: QKV) -> tuple[Attended, Kept]: ...

    @abstractmethod
    def attention_backward(
        self,
        local: tuple[QKV, Attended] | None,
        kept: Kept,
        cotangents: Cotangents,
        grads: QKV,
        sums: SpecGrads,
    ) -> None:
        """Fill `grads`. `local` is forward's inputs and result, on one device."""

    @abstractmethod
    def block(self, x: Tensor, weights: Weights) -> tuple[Tensor, Tensor, Kept]:
        """The layer's output, and attention's for the same tokens."""

    @abstractmethod
    def block_backward(
        self,
        attended: Tensor,
        kept: Kept,
        weights: Weights,
        dy: Tensor,
        dqkv: Tensor,
        sums: SpecGrads,
        meanwhile: Callable[[], None],
    ) -> None:
        """Fill `dqkv`, and call `meanwhile` once on the caller's stream, to hide a transfer."""


def extras_gradients(sums: SpecGrads, extras: Extras) -> list[Tensor | None]:
    """The sums, each in the dtype of its tensor."""
    pairs = zip((sums.q_norm, sums.k_norm, sums.bias), extras, strict=False)
    return [None if total is None or t is None else total.to(t.dtype) for total, t in pairs]
