"""`explain`: what each attention call ran on, and why its projections were not fused."""

import contextlib
import itertools
import logging
from collections.abc import Iterator
from dataclasses import astuple, dataclass, fields

import torch
from torch import Tensor

from seqfuse.core.torch_internals import is_exporting

logger = logging.getLogger("seqfuse")


@dataclass(frozen=True)
class Record:
    """What ran in one forward call.

    Attributes:
        backend: the one that computed attention; never `"auto"`.
        strategy: how the ranks shared the work; None on one device.
        fused_projections: whether the QKV and output projections ran inside seqfuse's op.
        reason: why they did not, or None.
    """

    backend: str
    strategy: str | None
    fused_projections: bool
    reason: str | None

    def __str__(self) -> str:
        where = "on one device" if self.strategy is None else f"strategy {self.strategy}"
        fusion = "fused" if self.fused_projections else f"not fused: {self.reason}"
        return f"backend {self.backend}, {where}, projections {fusion}"


class Explanation(list[Record]):
    """A list of records. It prints as a table, with one line for equal records in a row."""

    def __str__(self) -> str:
        rows = [("calls", *(field.name for field in fields(Record)))]
        for record, equal in itertools.groupby(self):
            cells = len(list(equal)), *astuple(record)
            rows.append(tuple("-" if cell is None else str(cell) for cell in cells))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


_open: dict[int, Explanation] = {}  # by id, since two lists may be equal
_logged: set[Record] = set()


@contextlib.contextmanager
def explain() -> Iterator[Explanation]:
    """Yields a list that gains a record for each forward call of attention within the block.

    A record has the attributes `backend`, `strategy`, `fused_projections` and `reason`. Calls
    from all threads count, and a compiled call counts each time it runs. The replay of a CUDA
    graph runs no Python, and so is not recorded.

    Example:
        >>> import seqfuse
        >>> with explain() as records, seqfuse.use_backend("torch"):
        ...     y = seqfuse.nn.SelfAttention(16, 2)(torch.randn(1, 5, 16))
        >>> print(records)
        calls  backend  strategy  fused_projections  reason
        1      torch    -         True               -
    """
    records = Explanation()
    _open[id(records)] = records
    try:
        yield records
    finally:
        del _open[id(records)]


def report(record: Record) -> None:
    """Add `record` to the open explanations, and log it if it is new since debugging began."""
    for records in tuple(_open.values()):
        records.append(record)
    if not logger.isEnabledFor(logging.DEBUG):
        _logged.clear()
    elif record not in _logged:
        _logged.add(record)
        logger.debug("%s", record)


def reported(x: Tensor, strategy: str | None, reason: str) -> Tensor:
    """`x`, after reporting attention that is about to run on it in plain torch ops."""
    if not torch.compiler.is_compiling():
        report(Record("torch", strategy, False, reason))
        return x
    if is_exporting():  # the program then needs no op of ours
        return x
    return x * _report_in_graph(x.detach(), strategy, reason)


@torch.library.custom_op("seqfuse::report", mutates_args=())
def _report_in_graph(like: Tensor, strategy: str | None, reason: str) -> Tensor:
    """Returns 1. Multiplying by it keeps the compiler from dropping the op."""
    report(Record("torch", strategy, False, reason))
    return like.new_ones(())


_report_in_graph.register_fake(lambda like, strategy, reason: like.new_empty(()))
