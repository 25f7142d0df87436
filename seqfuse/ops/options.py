"""The checked arguments of a call, in the plain types that a `torch.library` op can take."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Extras(NamedTuple):
    """The optional tensors. The first three may take a gradient."""

    q_norm: Tensor | None = None
    k_norm: Tensor | None = None
    bias: Tensor | None = None
    cos: Tensor | None = None
    sin: Tensor | None = None
    key_lengths: Tensor | None = None
    seed: Tensor | None = None


class Options(NamedTuple):
    heads: int
    window: Sequence[int] | None
    shift: Sequence[int] | None
    causal: bool
    scale: float | None
    norm_eps: float
    halves: bool
    packed: bool  # the samples' keys lie one after another in one sample of k and v
    dropout_p: float
    return_lse: bool
    group: str | None  # None is one device
    dim: int
    strategy: str
    chunks: int | None
    shard_sizes: Sequence[int] | None
    backend: str
    save: bool  # whether backward may follow
    front: int = 0  # tokens that every rank holds before its shard
    back: int = 0
    varying_scale: Tensor | None = None  # on the CPU; `scale`, in a graph for all its values

    def with_scale_read(self) -> "Options":
        if self.varying_scale is None:
            return self
        return self._replace(scale=self.varying_scale.item(), varying_scale=None)

    @property
    def replicated(self) -> tuple[int, int]:
        return self.front, self.back

    @property
    def may_stay(self) -> bool:
        """Whether the arguments alone show that no group crosses a shard, so no token need move."""
        if self.group is None:
            return True
        apart = self.window is not None and self.window[self.dim - 1] == 1
        return apart and self.strategy in ("auto", "windows")


EXTRAS_SCHEMA = ", ".join(f"Tensor? {name}" for name in Extras._fields)
OPTIONS_SCHEMA = (
    "int heads, SymInt[]? window, SymInt[]? shift, bool causal, float? scale, float norm_eps, "
    "bool halves, bool packed, float dropout_p, bool return_lse, str? group, int dim, "
    "str strategy, int? chunks, SymInt[]? shard_sizes, str backend, bool save, "
    "SymInt front=0, SymInt back=0, Tensor? varying_scale=None"
)
