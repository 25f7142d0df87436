"""ColossalAI's 1D linears: its arguments, mapped onto `seqfuse.nn`'s layers."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from seqfuse.comm.group import Group, by_name, existing_group, rank_and_size
from seqfuse.core import checks
from seqfuse.core.tensors import Device
from seqfuse.lazy.context import LazyInitContext
from seqfuse.tensor_parallel.linear_base import Initializer, LinearBase, Source
from seqfuse.tensor_parallel.linear_op import LinearPlan
from seqfuse.tensor_parallel.parallel_linear import (
    ColumnParallelLinear,
    ParallelLinear,
    RowParallelLinear,
)
from seqfuse.tensor_parallel.sharded_parameters import sum_gradient_over

SHARDING_MODES = ("split_gather", "ring")
MODES = (None, *SHARDING_MODES, "all_to_all", "ring_attn")

Output = Tensor | tuple[Tensor, Tensor]


class _Linear(LinearBase):
    skip_bias_add = False

    def _set_options(self, bias: bool, skip_bias_add: bool, use_zbv: bool) -> None:
        nn.Module.__init__(self)
        checks.flag("skip_bias_add", skip_bias_add)
        checks.flag("use_zbv", use_zbv)
        if skip_bias_add and not bias:
            raise ValueError("skip_bias_add=True needs a bias to return")
        self.skip_bias_add, self.use_zbv = skip_bias_add, use_zbv

    @property
    def use_zbv(self) -> bool:
        return self.defer_weight_grad

    @use_zbv.setter
    def use_zbv(self, value: bool) -> None:
        self.defer_weight_grad = value

    @property
    def _added_bias(self) -> Tensor | None:
        return None if self.skip_bias_add else self.bias

    def _output(self, y: Tensor) -> Output:
        return (y, self.bias) if self.skip_bias_add and self.bias is not None else y

    @classmethod
    def _converted(cls, module: nn.Linear, **options: Any) -> nn.Module:
        source = Source.of("module", module)
        features = module.in_features, module.out_features, source.bias is not None
        layer = cls(*features, weight=source.weight, bias_=source.bias, **options)
        return layer.train(module.training)


class _Linear1D(_Linear, ParallelLinear):
    def _sequence_dim(self, mode: str | None, dim: int, fp8_communication: bool) -> int | None:
        if fp8_communication:
            raise ValueError("fp8_communication=True is not supported: leave it False")
        if mode not in MODES:
            raise ValueError(f"seq_parallel_mode must be one of {MODES}, got {mode!r}")
        if not checks.is_int(dim):
            raise TypeError(f"seq_parallel_dim must be an int, got {dim!r}")
        self.seq_parallel_mode, self.seq_parallel_dim, self.ring = mode, dim, mode == "ring"
        return dim if mode in SHARDING_MODES else None

    @property
    def process_group(self) -> dist.ProcessGroup:
        return by_name(self.group_name)

    @classmethod
    def from_native_module(
        cls, module: nn.Linear, process_group: Group | Sequence[Group] = None, **kwargs: Any
    ) -> nn.Module:
        """Shard `module` in place: the new layer has the same Parameter objects.

        A module with fewer features to shard than there are ranks is returned itself. If this
        raises, `module` is as it was.
        """
        Source.of("module", module)
        group: Any = process_group
        if isinstance(group, (list, tuple)):
            if len(group) != 1:
                raise ValueError(f"process_group must be one group, got a list of {len(group)}")
            (group,) = group
        ranks = rank_and_size(existing_group(group))[1]
        if (module.out_features, module.in_features)[cls.SHARDED] < ranks:
            return LazyInitContext.materialize(module)
        return cls._converted(module, process_group=group, **kwargs)


class Linear1D_Col(_Linear1D, ColumnParallelLinear):
    """`ColumnParallelLinear` with ColossalAI's arguments. `overlap` has no effect."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        dtype: torch.dtype | None = None,
        device: Device = None,
        process_group: Group = None,
        gather_output: bool = False,
        seq_parallel_mode: str | None = None,
        seq_parallel_dim: int = 1,
        skip_bias_add: bool = False,
        weight: nn.Parameter | None = None,
        bias_: nn.Parameter | None = None,
        weight_initializer: Initializer | None = None,
        bias_initializer: Initializer | None = None,
        fp8_communication: bool = False,
        use_zbv: bool = False,
        overlap: object = None,
    ) -> None:
        self._set_options(bias, skip_bias_add, use_zbv)
        dim = self._sequence_dim(seq_parallel_mode, seq_parallel_dim, fp8_communication)
        source = Source(device, dtype, weight, bias_, weight_initializer, bias_initializer)
        features = in_features, out_features
        self._configure(features, bias, source, process_group, dim, None, gather_output)

    def forward(self, input_: Tensor, *, shard_sizes: Sequence[int] | None = None) -> Output:  # type: ignore[override]
        return self._output(self.project(input_, self._added_bias, shard_sizes))


class Linear1D_Row(_Linear1D, RowParallelLinear):
    """`RowParallelLinear` with ColossalAI's arguments. A `stream_chunk_num` over 1 is `chunks`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        dtype: torch.dtype | None = None,
        device: Device = None,
        process_group: Group = None,
        seq_parallel_mode: str | None = None,
        seq_parallel_dim: int = 1,
        parallel_input: bool = True,
        skip_bias_add: bool = False,
        weight: nn.Parameter | None = None,
        bias_: nn.Parameter | None = None,
        weight_initializer: Initializer | None = None,
        bias_initializer: Initializer | None = None,
        stream_chunk_num: int = 1,
        fp8_communication: bool = False,
        use_zbv: bool = False,
    ) -> None:
        self._set_options(bias, skip_bias_add, use_zbv)
        checks.flag("parallel_input", parallel_input)
        checks.positive_int("stream_chunk_num", stream_chunk_num)
        self.parallel_input, self.stream_chunk_num = parallel_input, stream_chunk_num
        dim = self._sequence_dim(seq_parallel_mode, seq_parallel_dim, fp8_communication)
        source = Source(device, dtype, weight, bias_, weight_initializer, bias_initializer)
        features = in_features, out_features
        chunks = stream_chunk_num if stream_chunk_num > 1 else None
        self._configure(features, bias, source, process_group, dim, chunks, not parallel_input)

    def forward(self, input_: Tensor, *, shard_sizes: Sequence[int] | None = None) -> Output:  # type: ignore[override]
        checks.tensor("input_", input_)
        dim, ranks = self._sequence_axis(input_, shard_sizes), len(self.feature_sizes)
        if dim is not None and shard_sizes is None and input_.shape[dim] % ranks:
            raise ValueError(
                f"input_ has length {input_.shape[dim]} along seq_parallel_dim {dim}, which is not "
                f"divisible by the {ranks} ranks: pass shard_sizes for uneven shards"
            )
        if not torch.compiler.is_compiling():  # it may have been frozen until now
            self._sum_returned_bias()
        return self._output(self.project(input_, self._added_bias, shard_sizes))

    def _mark(self) -> None:
        super()._mark()
        self._sum_returned_bias()

    def _sum_returned_bias(self) -> None:
        """Have the gradient of a bias that `skip_bias_add` returns summed over the ranks.

        The caller adds it to a shard of the sequence, so the gradient would otherwise be partial.
        """
        if self.bias is not None:
            partial = self.skip_bias_add and self.sequence_dim is not None
            sum_gradient_over(self.bias, self.group_name if partial else None)


class LinearWithGradAccum(_Linear):
    """An unsharded linear layer that can leave its weight's gradient to `WeightGradStore`.

    `parallel_input` and `seq_parallel_mode` have no effect.

    Example:
        >>> from seqfuse.compat.colossalai import WeightGradStore
        >>> layer = LinearWithGradAccum(4, 2, use_zbv=True)
        >>> layer(torch.ones(3, 4)).sum().backward()
        >>> layer.weight.grad is None
        True
        >>> WeightGradStore.flush()
        >>> WeightGradStore.pop()
        >>> layer.weight.grad[0]
        tensor([3., 3., 3., 3.])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        dtype: torch.dtype | None = None,
        device: Device = None,
        skip_bias_add: bool = False,
        weight: nn.Parameter | None = None,
        bias_: nn.Parameter | None = None,
        weight_initializer: Initializer | None = None,
        bias_initializer: Initializer | None = None,
        use_zbv: bool = False,
        *,
        parallel_input: object = None,
        seq_parallel_mode: object = None,
    ) -> None:
        self._set_options(bias, skip_bias_add, use_zbv)
        checks.positive_int("in_features", in_features)
        checks.positive_int("out_features", out_features)
        source = Source(device, dtype, weight, bias_, weight_initializer, bias_initializer)
        self._create(in_features, out_features, bias, None, source)

    @classmethod
    def from_native_module(cls, module: nn.Linear, **kwargs: Any) -> nn.Module:
        """A layer with the same Parameter objects as `module`, made real if they are lazy."""
        return cls._converted(module, **kwargs)

    def forward(self, input_: Tensor) -> Output:
        x, weight = self._checked(input_, self.in_features)
        return self._output(self._linear(x, weight, self._added_bias, LinearPlan()))
