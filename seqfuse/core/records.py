"""Named tuples in code that `torch.compile` traces."""

from typing import Any, NamedTuple, TypeVar

Record = TypeVar("Record", bound=NamedTuple)


def replaced(record: Record, **changes: Any) -> Record:
    """`record._replace(**changes)`, whose result torch 2.11 cannot carry across a graph break."""
    kind: Any = type(record)
    result: Record = kind(**{**dict(zip(kind._fields, record, strict=True)), **changes})
    return result
