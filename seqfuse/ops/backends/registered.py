"""A backend around a function that the user has registered, such as SageAttention's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from seqfuse.layout.qk_norm import Affine
from seqfuse.layout.spec import TRANSFORMS, Spec, SpecGrads
from seqfuse.ops.backends.base import Attended, Backend, Cotangents, RunningSoftmax
from seqfuse.ops.backends.pytorch.core import batches
from seqfuse.ops.options import GROUPED_HEADS, LSE_GRADIENT
from seqfuse.ops.projections import QKV

AttentionFunction = Callable[..., Tensor | tuple[Tensor, Tensor]]
PROBE_TOKENS = 128


class RegisteredBackend(Backend):
    """Forward attention by `function`, on dense batches of equally long groups.

    Args:
        ours: gives the backend that does everything else for tensors like its argument.
    """

    features = TRANSFORMS | {"window", "causal", "return_lse", "cache", GROUPED_HEADS, LSE_GRADIENT}

    def __init__(
        self, name: str, function: AttentionFunction, ours: Callable[[Tensor], Backend]
    ) -> None:
        self.name, self.function, self.ours = name, function, ours
        self._gives_lse: dict[tuple[torch.dtype, torch.device, int], bool] = {}

    def gives_lse(self, like: Tensor, head_dim: int) -> bool:
        """Whether the function returns a log-sum-exp, as a small call shows the first time.

        A rank without tokens or heads never calls it otherwise, and must refuse with the others.
        """
        key = like.dtype, like.device, head_dim
        if key not in self._gives_lse:
            q, k, v = like.new_ones((3, 1, PROBE_TOKENS, 1, head_dim))
            self._gives_lse[key] = self._call((q, k, v), False, head_dim**-0.5)[1] is not None
        return self._gives_lse[key]

    def lacks_lse(self) -> ValueError:
        return ValueError(
            f"the {self.name!r} backend returns no log-sum-exp, which training and return_lse "
            "need: make its function return (out, lse), or call it under torch.no_grad()"
        )

    def merge(self, running: RunningSoftmax, part: Attended, factors: Tensor | None) -> None:
        self.ours(part.out).merge(running, part, factors)

    def _transform(self, raw: Tensor, out: Tensor, norm: Affine | None, spec: Spec) -> None:
        self.ours(raw)._transform(raw, out, norm, spec)

    def _transform_backward(
        self, raw: Tensor, grad: Tensor, norm: Affine | None, total: Affine | None, spec: Spec
    ) -> None:
        self.ours(raw)._transform_backward(raw, grad, norm, total, spec)

    def _attend(self, inputs: QKV, result: Attended, spec: Spec) -> None:
        q, k = self.transform(inputs[0], inputs[1], spec)
        for rows, keys in batches(q, spec):
            taken = rows.take(q), keys.take(k), keys.take(inputs[2])
            dense = [_with_heads(each.flatten(0, 1), q.shape[2]) for each in taken]
            out, lse = self._call((dense[0], dense[1], dense[2]), spec.walk.causal, spec.scale)
            if lse is None and spec.needs_lse:
                raise self.lacks_lse()
            for target, values in zip(result, (out, lse), strict=True):
                if values is not None:  # a view, so that the function's own memory is never kept
                    rows.put(target[:], values.unflatten(0, (-1, rows.count)))

    def _attend_backward(
        self,
        inputs: QKV,
        result: Attended,
        cotangents: Cotangents,
        grads: QKV,
        spec: Spec,
        sums: SpecGrads,
    ) -> None:
        self.ours(inputs[0])._attend_backward(inputs, result, cotangents, grads, spec, sums)

    def _call(self, inputs: QKV, causal: bool, scale: float) -> tuple[Tensor, Tensor | None]:
        with torch.no_grad():
            returned: Any = self.function(*inputs, causal=causal, scale=scale)
        out, lse = returned if _is_pair(returned) else (returned, None)
        if not isinstance(out, Tensor) or not (lse is None or isinstance(lse, Tensor)):
            raise TypeError(
                f"the {self.name!r} backend must return a tensor or (out, lse), "
                f"got {type(returned).__name__}"
            )
        shape = inputs[0].shape
        for what, found, axes, wanted in (
            ("an output", out, "[B, L, heads, D]", shape),
            ("a log-sum-exp", lse, "[B, L, heads]", shape[:3]),
        ):
            if found is not None and found.shape != wanted:
                raise ValueError(
                    f"the {self.name!r} backend must return {what} of {axes} = {list(wanted)}, "
                    f"got {list(found.shape)}"
                )
        return out, lse


def _is_pair(value: object) -> bool:
    return isinstance(value, (tuple, list)) and len(value) == 2


def _with_heads(x: Tensor, heads: int) -> Tensor:
    """`x[B, L, own heads, D]`, with each head repeated to make `heads`, and with dense channels."""
    if x.shape[2] != heads:
        return x.repeat_interleave(heads // x.shape[2], 2)
    return x if x.stride(3) == 1 else x.contiguous()
