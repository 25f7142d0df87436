"""A workload's seeded tensors, the two passes over them, and the check of a contender's numbers."""

import copy
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from bench import peers
from bench.workloads import WithText, Workload

Layer = Callable[[Tensor], Tensor | tuple[Tensor, Tensor]]  # a joint one also returns the text
Results = dict[str, Any]  # each a tensor, the pieces of one, or None
Pieces = Mapping[str, Sequence[Tensor]]  # a contender's own leaves, in place of packed ones

PASSES = ("forward", "forward+backward")
OUTPUTS = ("the output", "the text's output")
# On the norm of the error over the norm of the tensor. Rounding gives about one epsilon in half
# precision, and a wrong window, norm or rotation gives tens of percent.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4 * 2.0**-10, torch.bfloat16: 4 * 2.0**-7}


def as_tuple(outputs: Tensor | tuple[Tensor, Tensor]) -> tuple[Tensor, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)


class Problem:
    def __init__(self, workload: Workload, device: torch.device, dtype: torch.dtype) -> None:
        self.workload, self.device, self.dtype = workload, device, dtype
        generator = torch.Generator(device).manual_seed(0)

        def random(shape: tuple[int, ...]) -> Tensor:
            return torch.randn(shape, generator=generator, device=device)

        self.layer, self.rope = workload.layer(device, dtype), workload.tables(device)
        # Scores of unit size and small biases, so that the output depends on who attends to whom.
        with torch.no_grad():
            for name, parameter in self.layer.named_parameters():
                noise = random(parameter.shape)
                if "norm" in name:
                    parameter.copy_(1 + 0.2 * noise)
                else:
                    parameter.copy_(noise * (1 if name == "text" else workload.width**-0.5))
        self.x = random(workload.shape).to(dtype).requires_grad_()
        self.dy = random(workload.shape).to(dtype)
        self.dtext = random((workload.batch, workload.text, workload.width)).to(dtype)
        self.windows = peers.Windows(workload, device)
        self.leaves: dict[str, Tensor] = {"x": self.x, **dict(self.layer.named_parameters())}

    def plain(self, core: peers.Core) -> Layer:
        if isinstance(self.layer, WithText):
            return peers.PlainJointLayer(self.layer, self.rope, core)
        return peers.PlainLayer(self.workload, self.layer, self.windows, core)

    def run(self, layer: Layer, which: str, pieces: Pieces | None = None) -> Results:
        """One of `PASSES`: the outputs, and after backward the gradient of every leaf."""
        with torch.set_grad_enabled(which != "forward"):
            ys = as_tuple(layer(self.x))
        results: Results = dict(zip(OUTPUTS, (y.detach() for y in ys), strict=False))
        if which == "forward":
            return results
        own = {name: (pieces or {}).get(name, [leaf]) for name, leaf in self.leaves.items()}
        leaves, cotangents = [*itertools.chain(*own.values())], (self.dy, self.dtext)[: len(ys)]
        grads = iter(torch.autograd.grad(ys, leaves, cotangents, allow_unused=True))
        for name, tensors in own.items():  # pieces are joined later, outside the timing
            found = [next(grads) for _ in tensors]
            results[f"the gradient of {name}"] = found if len(found) > 1 else found[0]
        return results

    @functools.cached_property
    def expected(self) -> Results:
        """From the eager layer in float32."""
        wide = copy.copy(self)
        wide.layer = copy.deepcopy(self.layer).float()
        wide.x, wide.dy = self.x.detach().float().requires_grad_(), self.dy.float()
        wide.dtext = self.dtext.float()
        wide.leaves = {"x": wide.x, **dict(wide.layer.named_parameters())}
        return wide.run(wide.plain(peers.sdpa_core(self.windows)), "forward+backward")

    def worst_error(self, results: Results) -> tuple[float, str]:
        """The largest relative error, and where it is. NaN and a missing gradient are infinite."""
        errors = []
        for name, got in results.items():
            expected = self.expected[name]
            assert expected is not None
            error, got = torch.inf, torch.cat(got) if isinstance(got, list) else got
            if got is not None and got.shape == expected.shape:
                ratio = (got - expected).norm() / expected.norm()
                error = ratio.nan_to_num(torch.inf, torch.inf).item()
            errors.append((error, name))
        return max(errors)
