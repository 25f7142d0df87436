"""The accuracy rule: at most twice plain PyTorch's error against float64, plus a rounding floor."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

# In units of the dtype's epsilon times the tensor's own largest value. Half precision sums in
# float32, so one rounding is enough; float32 and float64 sum in their own precision, in another
# order than torch.
FLOOR = {torch.float16: 1, torch.bfloat16: 1, torch.float32: 8, torch.float64: 256}
# A result this much smaller than the largest one is zero, apart from float64's own rounding.
ZERO = 1e-12

Results = dict[str, Any]


class Error(NamedTuple):
    """The largest absolute error of one tensor."""

    name: str
    ours: float
    plain: float
    limit: float

    @property
    def share(self) -> float:
        """The error as a share of its limit. The rule holds up to 1."""
        share = self.ours / self.limit
        return math.inf if math.isnan(share) else share


def evaluate(
    function: Callable[..., Any], tensors: Mapping[str, Any], dtype: torch.dtype | None = None
) -> Results:
    """The outputs of `function(**tensors)`, and every gradient under a seeded random cotangent."""
    learned = {
        name: t.detach().to(dtype or t.dtype).requires_grad_()
        for name, t in tensors.items()
        if isinstance(t, Tensor) and t.is_floating_point()
    }
    outputs = function(**{**tensors, **learned})
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    torch.autograd.backward(outputs, [cotangent(output) for output in outputs])
    results = {f"output {i}": output.detach() for i, output in enumerate(outputs)}
    return results | {f"gradient of {name}": t.grad for name, t in learned.items()}


def cotangent(like: Tensor) -> Tensor:
    """A seeded random gradient for an output, with the same values in every dtype."""
    generator = torch.Generator(like.device).manual_seed(1)
    values = torch.randn(like.shape, generator=generator, device=like.device)
    return ((values * 32).round() / 32).to(like.dtype)


def worst_error(
    got: Results, plain: Results, truth: Results, dtype: torch.dtype, terms: float = 0.0
) -> Error:
    """The error of the tensor that comes closest to its limit. Infinities must match exactly.

    Args:
        terms: the size of what is summed, for results that are known to cancel to nearly zero.
    """
    errors = [Error("nothing", 0.0, 0.0, 1.0)]
    for name, size in sizes(truth).items():
        ours, usual = (_distance(results[name], truth[name]) for results in (got, plain))
        # Below the smallest normal number, steps no longer shrink with the values.
        floor = FLOOR[dtype] * torch.finfo(dtype).eps * max(size, terms, torch.finfo(dtype).tiny)
        errors.append(Error(name, ours, usual, 2 * usual + floor))
    return max(errors, key=lambda error: error.share)


def sizes(truth: Results) -> dict[str, float]:
    """The largest finite value of each tensor that has any elements.

    A result that is zero, such as the gradient of a query with one key, is what remains when its
    operands cancel, and is rounded at their scale. The smallest other result stands for that.
    """
    sizes = {n: t.nan_to_num(0, 0, 0).abs().max().item() for n, t in truth.items() if t.numel()}
    zero = ZERO * max(sizes.values(), default=0.0)
    operands = min((size for size in sizes.values() if size > zero), default=0.0)
    return {name: max(size, operands) for name, size in sizes.items()}


def _distance(tensor: Tensor, expected: Tensor) -> float:
    return (tensor - expected).abs().masked_fill(tensor == expected, 0).max().item()
