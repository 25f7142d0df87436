"""A pattern as the arguments of an op: a text for what is fixed, and tensors for the rest."""

import ast
import functools
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from seqfuse.core import checks
from seqfuse.layout.sparse.boxes import Boxes, ChunkCausal, Neighborhood, Shape, Sliding
from seqfuse.layout.sparse.given import BlockSparse, Packed, TopBlocks

UserPattern = Neighborhood | Sliding | ChunkCausal | BlockSparse | TopBlocks | Packed
BOXES = frozenset({"Neighborhood", "Sliding", "ChunkCausal"})
NAMES = BOXES | {"BlockSparse", "TopBlocks", "Packed"}


@dataclass(frozen=True)
class Listed:
    """A `BlockSparse` without its values."""

    tile: Shape


@dataclass(frozen=True)
class Runs:
    """A `Packed` without its values."""


Rule = Boxes | Listed | TopBlocks | Runs
_RULES = {"BlockSparse": Listed, "Packed": Runs} | {
    kind.__name__: kind for kind in (Neighborhood, Sliding, ChunkCausal, TopBlocks)
}


def text_of(pattern: UserPattern) -> str:
    """All of `pattern` but its tensors, such as `Sliding[3, 0]`. Exported programs store it."""
    fields = ", ".join([_written(getattr(pattern, name)) for name in pattern.FIELDS])
    return f"{type(pattern).__name__}[{fields}]"


def _written(value: Any) -> str:
    """A field as a literal. The compiler may have made it symbolic."""
    if isinstance(value, tuple):
        return "(" + "".join([f"{_written(each)}," for each in value]) + ")"
    if value is None or isinstance(value, bool):
        return str(value)
    return str(
        checks.size("pattern", value, -1) if checks.is_int(value) else checks.constant(value)
    )


def tensors_of(pattern: UserPattern | None) -> tuple[Tensor | None, Tensor | None]:
    """The options `indices` and `counts`. Packed lengths take the place of the first."""
    if isinstance(pattern, BlockSparse):
        return pattern.indices, pattern.counts
    return pattern.lengths if isinstance(pattern, Packed) else None, None  # type: ignore[return-value]


def name_in(text: str) -> str:
    return text.partition("[")[0]


@functools.lru_cache(1024)
def rule_of(text: str) -> Rule:
    name = name_in(text)
    rule: Rule = _RULES[name](*ast.literal_eval(text.removeprefix(name)))
    return rule
