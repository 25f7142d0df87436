"""The norm of q and k: as users give it, and as the backends get it."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from torch import Tensor

from seqfuse.core import checks

KINDS = ("rms", "layer")


@dataclass(frozen=True, eq=False)
class QKNorm:
    """Normalises q and k, before RoPE. It is computed in at least float32, and rounded once.

    Args:
        q_weight, k_weight: `[D]` normalises each head. `[heads·D]`, for k `[key heads·D]`,
            normalises all heads of a token together, as Wan and LTX do. None leaves that side as
            it is.
        kind: `"rms"` is `x / sqrt(mean(x²) + eps) · weight`. `"layer"` first subtracts the mean.
        q_bias, k_bias: for `"layer"` only. Each has the shape of its weight, and is added last.

    Example:
        >>> import seqfuse, torch
        >>> q = k = v = torch.randn(2, 10, 4, 16)
        >>> across_heads = QKNorm(torch.ones(4 * 16), torch.ones(4 * 16))
        >>> seqfuse.attention(q, k, v, qk_norm=across_heads).shape
        torch.Size([2, 10, 4, 16])
    """

    q_weight: Tensor | None
    k_weight: Tensor | None
    _: KW_ONLY
    kind: str = "rms"
    q_bias: Tensor | None = None
    k_bias: Tensor | None = None
    eps: float = 1e-6

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise ValueError(f"kind must be one of {KINDS}, got {self.kind!r}")
        object.__setattr__(self, "eps", checks.number("eps", self.eps, 0))
        sides = ("q", self.q_weight, self.q_bias), ("k", self.k_weight, self.k_bias)
        for side, weight, bias in sides:
            for name, value in (("weight", weight), ("bias", bias)):
                if value is not None and not isinstance(value, Tensor):
                    got = type(value).__name__
                    raise TypeError(f"{side}_{name} must be a tensor or None, got {got}")
            if bias is not None and self.kind != "layer":
                raise ValueError(f"{side}_bias needs kind='layer', got kind={self.kind!r}")
            if bias is not None and weight is None:
                raise ValueError(f"{side}_bias needs a {side}_weight: pass ones")


class Affine(NamedTuple):
    """The parameters of one side's norm, or their gradients."""

    weight: Tensor  # [D], or [heads·D] across heads
    bias: Tensor | None = None


class Norms(NamedTuple):
    """The parameters for q and for k, or their gradients. None is no norm."""

    q: Affine | None = None
    k: Affine | None = None

    @classmethod
    def of(
        cls, q: Tensor | None, k: Tensor | None, q_bias: Tensor | None, k_bias: Tensor | None
    ) -> "Norms":
        if q is None and k is None:
            return NO_NORMS
        return cls(*(None if w is None else Affine(w, b) for w, b in ((q, q_bias), (k, k_bias))))

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        """The arguments of `of`."""
        q, k = self.q or (None, None), self.k or (None, None)
        return q[0], k[0], q[1], k[1]

    def map(self, function: Callable[[Tensor], Tensor]) -> "Norms":
        return Norms.of(*[None if t is None else function(t) for t in self.tensors])

    def across_heads(self, head_dim: int) -> bool:
        """Whether either side needs all heads of a token at once."""
        return any(side is not None and side.weight.shape[0] != head_dim for side in self)


NO_NORMS = Norms()
