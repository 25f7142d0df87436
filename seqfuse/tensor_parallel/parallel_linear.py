"""Linear layers whose weight is sharded over a group, with collectives hidden behind matmuls."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from seqfuse.comm import agreement, collectives
from seqfuse.comm.agreement import agree_once, raising_together
from seqfuse.comm.group import Group, existing_group, rank_and_size
from seqfuse.comm.joining import guarded
from seqfuse.core import checks
from seqfuse.core.tensors import Device
from seqfuse.layout.shards import chunk_sizes
from seqfuse.tensor_parallel.linear_base import LinearBase, Source
from seqfuse.tensor_parallel.linear_op import LinearPlan, agree
from seqfuse.tensor_parallel.sharded_parameters import Sharding


class ParallelLinear(LinearBase):
    """What the column and the row layer share.

    Set `ring` to pass shards from neighbour to neighbour in forward, in P-1 exchanges.
    """

    SHARDED: ClassVar[int]  # the axis of the weight
    ALL_FEATURES: ClassVar[str]  # the option that gives the sharded end all of them
    ring = False

    def _configure(
        self,
        features: tuple[int, int],
        bias: bool,
        source: Source,
        group: Group,
        sequence_dim: int | None,
        chunks: int | None,
        all_features: bool,
    ) -> None:
        checks.flag(self.ALL_FEATURES, all_features)
        setattr(self, self.ALL_FEATURES, all_features)
        names = "in_features", "out_features"
        for name, value in zip(names, features, strict=True):
            checks.positive_int(name, value)
        if sequence_dim is not None and not checks.is_int(sequence_dim):
            raise TypeError(f"sequence_dim must be an int or None, got {sequence_dim!r}")
        if sequence_dim == -1:
            raise ValueError("sequence_dim must not be -1, which is the axis of the features")
        if chunks is not None:
            checks.positive_int("chunks", chunks)
        self.group_name = existing_group(group)
        self.sequence_dim, self.chunks = sequence_dim, chunks
        ranks, sharded = rank_and_size(self.group_name)[1], features[1 - self.SHARDED]
        if sharded % ranks:
            raise ValueError(
                f"{names[1 - self.SHARDED]} = {sharded} must be divisible by the {ranks} ranks of "
                "the group"
            )
        self.feature_sizes = (sharded // ranks,) * ranks
        sharding = Sharding(self.SHARDED, self.feature_sizes, self.group_name)
        self._create(*features, bias, sharding, source)

    @classmethod
    def from_linear(cls, linear: nn.Linear, **options: Any) -> Self:
        """Shard `linear` in place, after making it real if it is lazy.

        The new layer has the same Parameter objects, so tied weights stay tied, and `linear` must
        not be called any more. `options` are the constructor's keywords. If this raises, `linear`
        is as it was.
        """
        source = Source.of("linear", linear)
        source = source._replace(
            device=options.pop("device", None), dtype=options.pop("dtype", None)
        )
        layer = cls.__new__(cls)
        nn.Module.__init__(layer)
        features = linear.in_features, linear.out_features
        known = [options.pop(name, None) for name in ("group", "sequence_dim", "chunks")]
        known.append(options.pop(cls.ALL_FEATURES, False))
        if options:
            raise TypeError(f"{cls.__name__} takes no option {', '.join(options)}")
        layer._configure(features, linear.bias is not None, source, *known)
        return layer.train(linear.training)

    def _sequence_axis(self, x: Tensor, shard_sizes: Sequence[int] | None) -> int | None:
        if self.sequence_dim is None:
            if shard_sizes is not None:
                raise ValueError("shard_sizes needs a layer with a sequence_dim")
            return None
        if not -x.dim() <= self.sequence_dim < x.dim() - 1:
            raise ValueError(
                f"sequence_dim must be an axis of x before its last, got {self.sequence_dim} for "
                f"shape {tuple(x.shape)}"
            )
        return self.sequence_dim % x.dim()

    def _plan(
        self,
        collective: str,
        dim: int = 0,
        sizes: Sequence[int] | None = None,
        verify: bool = False,
    ) -> LinearPlan:
        if len(self.feature_sizes) == 1:
            return LinearPlan()
        return LinearPlan(collective, self.group_name, dim, sizes, self.chunks, self.ring, verify)

    def _peers(self, exchanges: bool, shard_sizes: Sequence[int] | None) -> str | None:
        """The group, if its ranks will wait for this one in an exchange; otherwise None.

        A layer that `exchanges` nothing, and is not told its sizes, has its settings compared on
        its first call.
        """
        if len(self.feature_sizes) == 1:
            return None
        if not exchanges and shard_sizes is None and not self.weight.is_meta:
            names = "in_features", "out_features", "sequence_dim", "chunks", "ring"
            settings = {name: getattr(self, name) for name in (*names, self.ALL_FEATURES)}
            agree_once(self, self.group_name, settings)
        return self.group_name if exchanges or agreement.DEBUG else None

    def _checked_sizes(self, shard_sizes: Sequence[int]) -> tuple[int, ...]:
        sizes = collectives.checked_sizes(shard_sizes, len(self.feature_sizes), "shard_sizes")
        return checks.frozen(sizes) or ()

    def extra_repr(self) -> str:
        values = {
            name: getattr(self, name) for name in ("sequence_dim", "chunks", self.ALL_FEATURES)
        }
        options = [f"{name}={v}" for name, v in values.items() if v is not None and v is not False]
        return ", ".join([super().extra_repr(), f"ranks={len(self.feature_sizes)}", *options])


class ColumnParallelLinear(ParallelLinear):
    """A linear layer of which each rank computes an equal share of the output features.

    Args:
        group: a process group, a 1-D DeviceMesh, or None for the world.
        sequence_dim: the input is this rank's shard of that axis, and is gathered behind the
            matmul. None means that every rank has the whole input.
        gather_output: return all output features, not only this rank's.
        chunks: the most pieces that a collective is pipelined in. None chooses, and 1 turns
            overlap off.

    Every gradient is complete on its rank.
    """

    SHARDED, ALL_FEATURES = 0, "gather_output"
    gather_output: bool

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        group: Group = None,
        sequence_dim: int | None = None,
        gather_output: bool = False,
        chunks: int | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        features, source = (in_features, out_features), Source(device, dtype)
        self._configure(features, bias, source, group, sequence_dim, chunks, gather_output)

    def forward(self, x: Tensor, *, shard_sizes: Sequence[int] | None = None) -> Tensor:
        """`[..., in_features]` to `[..., out_features / P]`, over the whole sequence.

        Args:
            shard_sizes: every rank's length along `sequence_dim`. Saves exchanging them; under
                `torch.compile`, uneven shards need it.
        """
        return self.project(x, self.bias, shard_sizes)

    def project(self, x: Tensor, bias: Tensor | None, shard_sizes: Sequence[int] | None) -> Tensor:
        """`forward`, with the given bias."""
        rank, ranks = rank_and_size(self.group_name)
        unknown = self.sequence_dim is not None and shard_sizes is None and ranks > 1
        exchanges = unknown and not torch.compiler.is_compiling()
        with raising_together(self._peers(exchanges, shard_sizes)):
            x, weight = self._checked(x, self.in_features)
            dim = self._sequence_axis(x, shard_sizes)
            sizes = None if shard_sizes is None else self._checked_sizes(shard_sizes)
            if sizes is not None and dim is not None and sizes[rank] != x.shape[dim]:
                raise ValueError(
                    f"shard_sizes {sizes} give rank {rank} a length of {sizes[rank]}, but x has "
                    f"{x.shape[dim]} along sequence_dim {dim}"
                )
        joins: Sequence[int] = ()
        if dim is None:
            plan = self._plan("replicated")
        elif exchanges:
            sizes, joins = agree(x, self._plan("gather", dim))
            plan = self._plan("gather", dim, sizes)
        else:
            plan = self._plan("gather", dim, sizes or (x.shape[dim],) * ranks, verify=sizes is None)
        y = self._linear(x, weight, bias, plan)
        if joins and joins[rank]:  # otherwise this rank's backward sends nothing
            y = guarded(y, joins)
        if self.gather_output and ranks > 1:
            layout = y.dim() - 1, self.feature_sizes, self.group_name
            y = collectives.GatherForward.apply(y, *layout, 1.0)
        return y


class RowParallelLinear(ParallelLinear):
    """A linear layer of which each rank takes an equal share of the input features.

    The ranks' results are summed behind the matmul, and the bias is added once.

    Args:
        sequence_dim: return this rank's shard of that axis. None gives every rank all of it.
        split_input: the input has all features, not only this rank's.

    The other arguments are those of `ColumnParallelLinear`. Every gradient is complete on its
    rank, the bias's too.
    """

    SHARDED, ALL_FEATURES = 1, "split_input"
    split_input: bool

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        group: Group = None,
        sequence_dim: int | None = None,
        split_input: bool = False,
        chunks: int | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        features, source = (in_features, out_features), Source(device, dtype)
        self._configure(features, bias, source, group, sequence_dim, chunks, split_input)

    def forward(self, x: Tensor, *, shard_sizes: Sequence[int] | None = None) -> Tensor:
        """`[..., in_features / P]`, over the whole sequence, to `[..., out_features]`.

        Args:
            shard_sizes: every rank's length of the result along `sequence_dim`. By default they
                are those of `seqfuse.split`.
        """
        return self.project(x, self.bias, shard_sizes)

    def project(self, x: Tensor, bias: Tensor | None, shard_sizes: Sequence[int] | None) -> Tensor:
        """`forward`, with the given bias."""
        ranks = len(self.feature_sizes)
        features = self.in_features if self.split_input else self.feature_sizes[0]
        with raising_together(self._peers(False, shard_sizes)):
            x, weight = self._checked(x, features)
            dim = self._sequence_axis(x, shard_sizes)
            sizes = None if shard_sizes is None else self._checked_sizes(shard_sizes)
            if sizes is not None and dim is not None and sum(sizes) != x.shape[dim]:
                raise ValueError(
                    f"shard_sizes {sizes} must add up to {x.shape[dim]}, the length of x along "
                    f"sequence_dim {dim}"
                )
        if dim is None:
            plan = self._plan("all_reduce")
        else:
            plan = self._plan("scatter", dim, sizes or chunk_sizes(x.shape[dim], ranks))
        if self.split_input and ranks > 1:
            layout = x.dim() - 1, self.feature_sizes, self.group_name
            x = collectives.split_forward(x, *layout, 1.0)
        return self._linear(x, weight, bias, plan)
