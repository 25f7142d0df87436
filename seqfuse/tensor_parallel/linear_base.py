"""The parameters of a linear layer that may be sharded: creation, conversion and checkpoints."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from seqfuse.comm.agreement import exchange_sizes
from seqfuse.comm.dtensor import distribute_like
from seqfuse.comm.group import rank_and_size
from seqfuse.core import checks
from seqfuse.core.autocast import autocast
from seqfuse.core.dtypes import DTYPES
from seqfuse.core.tensors import Device, is_dtensor
from seqfuse.lazy.context import really
from seqfuse.lazy.record import draw_seed, seeded
from seqfuse.tensor_parallel.linear_op import LinearPlan, linear
from seqfuse.tensor_parallel.sharded_parameters import (
    Sharding,
    check_linear,
    check_parameter,
    mark,
    shard_in_place,
    sharding_of,
)

Initializer = Callable[..., object]


class Source(NamedTuple):
    """Where a layer's parameters come from: a whole `weight` and `bias`, or else initialisers."""

    device: Device = None
    dtype: torch.dtype | None = None
    weight: nn.Parameter | None = None
    bias: nn.Parameter | None = None
    weight_initializer: Initializer | None = None  # (shard, fan_in=, fan_out=)
    bias_initializer: Initializer | None = None  # (shard, fan_in=)

    @staticmethod
    def of(name: str, module: Any) -> "Source":
        if not isinstance(module, LinearBase):
            check_linear(name, module)
        return Source(weight=module.weight, bias=module.bias)


class LinearBase(nn.Module):
    """A linear layer whose parameters may be sharded.

    `weight` and `bias` are this rank's. `state_dict` is a collective, and gives whole ones.

    Set `defer_weight_grad` to leave the weight's gradient to `WeightGradStore`.
    """

    weight: nn.Parameter
    bias: nn.Parameter | None
    defer_weight_grad = False

    def _create(
        self, inputs: int, outputs: int, bias: bool, sharding: Sharding | None, source: Source
    ) -> None:
        """Takes over or makes the parameters. Nothing is changed unless every check passes."""
        checks.flag("bias", bias)
        if source.dtype is not None and source.dtype not in DTYPES:
            raise TypeError(f"dtype must be one of {DTYPES}, got {source.dtype}")
        if (source.bias is not None) != (source.weight is not None and bias):
            raise ValueError("a bias parameter goes with a weight parameter and bias=True")
        self.in_features, self.out_features = inputs, outputs
        of_bias = sharding if sharding is not None and sharding.dim == 0 else None
        self._shardings = {"weight": sharding, "bias": of_bias}
        shapes = {"weight": (outputs, inputs), "bias": (outputs,)}
        given = {"weight": source.weight, "bias": source.bias}
        for name, parameter in given.items():
            if parameter is not None:
                check_parameter(name, parameter, shapes[name], self._shardings[name])
        device = None if source.device is None else torch.device(source.device)
        if source.weight is not None and device is not None:
            with really():  # a move that cannot work must fail before anything is cut
                probe = torch.empty(0, device=source.weight.device)
                probe.data = probe.to(device)
        for name, parameter in given.items():
            layout = self._shardings[name]
            if parameter is not None:
                shard_in_place(parameter, layout)
                grad, parameter.grad = parameter.grad, None
                parameter.data = parameter.data.to(device, source.dtype)
                parameter.grad = None if grad is None else grad.to(parameter)
            elif name == "weight" or bias:
                shape = shapes[name] if layout is None else layout.shard_shape(shapes[name])
                parameter = nn.Parameter(torch.empty(shape, device=device, dtype=source.dtype))
            self.register_parameter(name, parameter)
        self._mark()
        if source.weight is None:
            self.reset_parameters(source.weight_initializer, source.bias_initializer)

    @torch.no_grad()
    def reset_parameters(
        self,
        weight_initializer: Initializer | None = None,
        bias_initializer: Initializer | None = None,
    ) -> None:
        """By default uniform in ±1/√in_features. Equal random states of the ranks stay equal.

        A collective where the ranks share one bias, which is equal whatever their seeds.
        """
        sharding, device = self._shardings["weight"], self.weight.device
        with really():
            shared = own = draw_seed()
            if sharding is not None:
                own += 1 + rank_and_size(sharding.group)[0]
                if self.bias is not None and sharding.dim == 1 and device.type != "meta":
                    layer = {"in_features": self.in_features, "out_features": self.out_features}
                    shared = exchange_sizes(sharding.group, [shared], layer)[0][0]
        of_weight, of_bias = weight_initializer or _uniform, bias_initializer or _uniform
        with seeded(own, device):
            of_weight(self.weight, fan_in=self.in_features, fan_out=self.out_features)
            bias_seed = shared if sharding is not None and sharding.dim == 1 else draw_seed()
        if self.bias is not None:
            with seeded(bias_seed, device):
                of_bias(self.bias, fan_in=self.in_features)

    def _checked(self, x: Tensor, features: int) -> tuple[Tensor, Tensor]:
        """`x` and the weight, checked and cast as autocast would."""
        x, weight = autocast(x), autocast(self.weight)
        checks.tensor("x", x)
        checks.tensor("weight", weight, x)
        if x.dim() == 0 or x.shape[-1] != features:
            raise ValueError(
                f"x must be [..., {features}] on this rank, for in_features = {self.in_features}; "
                f"got shape {tuple(x.shape)}"
            )
        if self.defer_weight_grad and not self.weight.is_leaf:
            raise ValueError("a weight whose gradient is deferred must be a leaf parameter")
        return x, weight

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, plan: LinearPlan) -> Tensor:
        defers = self.defer_weight_grad and weight.requires_grad and torch.is_grad_enabled()
        return linear(x, weight, autocast(bias), plan, self.weight if defers else None)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}"

    def _mark(self) -> None:
        """Note on each parameter how it is sharded.

        Copying, moving and loading may replace a parameter by one without its attributes.
        """
        for name, sharding in self._shardings.items():
            mark(self._parameters.get(name), sharding)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._mark()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._mark()
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, sharding in self._shardings.items():
            # `keep_vars` asks for the parameters themselves, as tracers do.
            if sharding is not None and prefix + name in destination and not keep_vars:
                value = destination[prefix + name]
                value = value.full_tensor() if is_dtensor(value) else value  # under FSDP2
                destination[prefix + name] = sharding.join(value)

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *rest: Any) -> None:
        shards, errors = dict(state_dict), []
        shapes = {"weight": (self.out_features, self.in_features), "bias": (self.out_features,)}
        for name, sharding in self._shardings.items():
            value = shards.get(prefix + name)
            if getattr(self, name) is None or not isinstance(value, Tensor):
                continue
            held = sharding_of(value)
            if held is not None and sharding is not None and held.same_as(sharding):
                continue
            if value.shape != shapes[name]:
                errors.append(
                    f"size mismatch for {prefix}{name}: it must be the whole tensor, of shape "
                    f"{shapes[name]}, got {tuple(value.shape)}"
                )
            elif sharding is not None:
                shards[prefix + name] = distribute_like(sharding.cut(value), getattr(self, name))
        if errors:
            rest[-1].extend(errors)
            return
        super()._load_from_state_dict(shards, prefix, *rest)
        self._mark()


def _uniform(tensor: Tensor, fan_in: int, fan_out: int | None = None) -> None:
    tensor.uniform_(-1 / math.sqrt(fan_in), 1 / math.sqrt(fan_in))
