"""Reads a `Rule` off a mask function, by calling it with symbols in place of indices.

A mask function says whether a query sees a key, as in `kv_idx > q_idx - window`. The symbols know
the few operations that windows and packing are made of, and raise on all others. They are plain
Python, so `torch.compile` follows them.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from seqfuse.integrations.transformers.rule import OPEN, Rule

MaskFunction = Callable[..., Any]


def recognise(function: MaskFunction, is_custom: bool) -> Rule | None:
    """What `function` allows, or None if a `Rule` cannot say that.

    Args:
        is_custom: whether a model added parts of its own to those of transformers. It is then
            unknown what the tensors in it mean.
    """
    sample = _Opaque() if is_custom else _Sample()
    try:
        with _Lookups():
            found = function(sample, _Opaque(), _Index(1, 0), _Index(0, 1))
    except (TypeError, AttributeError):
        return None
    return found.rule if isinstance(found, _Allowed) else None


class _Opaque:
    """A symbol on which nothing may depend. Subclasses add what is understood."""

    def _unknown(self, *_: object) -> Any:
        raise TypeError("not part of a window or of packing")

    def __eq__(self, other: object) -> Any:
        return self._unknown()

    __bool__ = __ne__ = __floordiv__ = __mod__ = __mul__ = __or__ = _unknown


class _Lookups(TorchFunctionMode):
    """Understands `table[sample, index]`, the form in which transformers packs sequences."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ in ("__getitem__", "getitem") and isinstance(args[1], tuple):
            sample, index = args[1][0], args[1][-1]
            if len(args[1]) == 2 and isinstance(sample, _Sample) and isinstance(index, _Index):
                return _Index(index.query, index.key, index.offset, args[0])
        raise TypeError("not part of a window or of packing")


class _Sample(_Opaque):
    """The index of the sample."""


class _Allowed(_Opaque):
    """A truth value for each pair."""

    device = None

    def __init__(self, rule: Rule) -> None:
        self.rule = rule

    def to(self, device: None) -> "_Allowed":
        return self if device is None else self._unknown()

    def __and__(self, other: object) -> "_Allowed":
        if not isinstance(other, _Allowed):
            return self._unknown()
        one, two = self.rule, other.rule
        left, right = _nearer(one.left, two.left), _nearer(one.right, two.right)
        return _Allowed(Rule(left, right, runs=two.runs if one.runs is None else one.runs))


def _nearer(one: int, other: int) -> int:
    return max(one, other) if one == OPEN or other == OPEN else min(one, other)


class _Index(_Opaque):
    """`query`·q_idx + `key`·kv_idx + `offset`, or its absolute value.

    With a `table`, the indices were looked up in it. That is either the number of each token's
    packed sequence, or its position there, and positions are as far apart as the tokens themselves.
    """

    def __init__(
        self,
        query: int,
        key: int,
        offset: int = 0,
        table: Tensor | None = None,
        is_absolute: bool = False,
    ) -> None:
        self.query, self.key, self.offset = query, key, offset
        self.table, self.is_absolute = table, is_absolute

    def new_ones(self, shape: tuple[()], dtype: object) -> _Allowed:
        """How `and_masks` begins."""
        return _Allowed(Rule())

    def __sub__(self, other: object) -> "_Index":
        if isinstance(other, int):
            other = _Index(0, 0, other)
        if not isinstance(other, _Index) or self.is_absolute or other.is_absolute:
            return self._unknown()
        return _Index(self.query - other.query, self.key - other.key, self.offset - other.offset)

    def __add__(self, other: object) -> "_Index":
        return self - -other if isinstance(other, int) else self._unknown()

    def __abs__(self) -> "_Index":
        return _Index(self.query, self.key, self.offset, is_absolute=True)

    def __le__(self, other: object) -> _Allowed:
        return self._at_most(other, 0)

    def __lt__(self, other: object) -> _Allowed:
        return self._at_most(other, -1)

    def __ge__(self, other: object) -> _Allowed:
        return (_Index(0, 0) - (self - other))._at_most(0, 0)

    def __gt__(self, other: object) -> _Allowed:
        return (_Index(0, 0) - (self - other))._at_most(0, -1)

    def __eq__(self, other: object) -> Any:
        if not isinstance(other, _Index) or self.table is None or self.table is not other.table:
            return self._unknown()
        return _Allowed(Rule(runs=self.table))

    def _at_most(self, other: object, slack: int) -> _Allowed:
        """Where `self <= other + slack`."""
        if self.is_absolute:
            inner = _Index(self.query, self.key, self.offset)
            return inner._at_most(other, slack) & (_Index(0, 0) - inner)._at_most(other, slack)
        difference = self - other
        factors, limit = (difference.query, difference.key), slack - difference.offset
        if limit >= 0 and factors == (1, -1):
            return _Allowed(Rule(left=limit))
        if limit >= 0 and factors == (-1, 1):
            return _Allowed(Rule(right=limit))
        if limit >= 0 and factors == (-1, 0):  # no index is negative
            return _Allowed(Rule())
        return self._unknown()
