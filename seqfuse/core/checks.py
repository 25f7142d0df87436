"""Checks of numbers, flags and tensors, for any function's arguments.

They run under Dynamo too, so a message is formatted only once its check has failed.
"""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import TypeVar, cast

import torch
from torch import Tensor

from seqfuse.core.dtypes import DTYPES
from seqfuse.core.tensors import is_dtensor

Value = TypeVar("Value")


def fit_int64(name: str, values: Sequence[int]) -> None:
    """Raise unless `values` fit an op's schema.

    The compiler's symbolic sizes do fit, and get no guard.
    """
    if not torch.compiler.is_compiling() and any(not -(2**62) <= n < 2**63 for n in values):
        raise ValueError(f"{name} must lie between -2**62 and 2**63 - 1, got {list(values)}")


def is_int(value: object) -> bool:
    return isinstance(value, (int, torch.SymInt, Integral)) and not isinstance(value, bool)


def frozen(values: Sequence[int] | None) -> tuple[int, ...] | None:
    """`values` as a tuple of ints, which the caller cannot change before backward reads it."""
    if values is None:
        return None
    return tuple(n if isinstance(n, (int, torch.SymInt)) else int(n) for n in values)


def positive_int(name: str, value: int) -> None:
    if not is_int(value):
        raise TypeError(f"{name} must be an int, got {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, got {value}")
    fit_int64(name, [value])


def size(name: str, value: int, least: int, may_be_open: bool = False) -> int:
    """`value` as a plain int from `least` on, or -1 if it `may_be_open`. It is never symbolic."""
    if not is_int(value):
        raise TypeError(f"{name} must be an int, got {value!r}")
    if torch.compiler.is_compiling():
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        value = cast(int, guard_scalar(value))
    if not (least <= value < 2**31 or (may_be_open and value == -1)):
        others = ", or be -1" if may_be_open else ""
        raise ValueError(f"{name} must lie between {least} and 2**31 - 1{others}, got {value}")
    return int(value)


def head_size(name: str, width: int, num_heads: int) -> int:
    positive_int(name, width)
    positive_int("num_heads", num_heads)
    if width % num_heads:
        raise ValueError(f"num_heads must divide {name} = {width}, got {num_heads}")
    return width // num_heads


def flag(name: str, value: bool) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")


def constant(value: Value) -> Value:
    """`value`, fixed in the graph if it is a float that the compiler would keep symbolic.

    With `dynamic=True` every default and attribute is symbolic. Dynamo reads it within the first
    checkpointed region that uses it, and crashes if a second region computes with it.
    """
    if torch.compiler.is_dynamo_compiling() and isinstance(value, (float, torch.SymFloat)):
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        return cast(Value, guard_scalar(value))
    return value


def number(name: str, value: float, low: float = -math.inf, high: float = math.inf) -> float:
    """`value` as a float within the bounds. Each new value costs a compilation."""
    return varying_number(name, constant(value), low, high)


def varying_number(
    name: str, value: float, low: float = -math.inf, high: float = math.inf
) -> float:
    """`number`, for a value that may differ between the calls of one compiled graph."""
    if isinstance(value, bool) or not isinstance(value, (int, float, torch.SymFloat, Real)):
        raise TypeError(f"{name} must be a number, got {value!r}")
    value = math.inf if isinstance(value, int) and abs(value) > 1e308 else float(value)
    if not (low <= value <= high and -1e308 < value < 1e308):
        raise ValueError(f"{name} must be finite and within [{low}, {high}], got {value}")
    return value


def tensor(name: str, value: Tensor, like: Tensor | None = None, same_dtype: bool = True) -> None:
    """Raise unless `value` is a dense floating-point tensor with the device and dtype of `like`."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if is_dtensor(value):
        raise TypeError(f"{name} cannot be a DTensor here: pass its local or its full tensor")
    if value.is_nested or value.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, not a nested or sparse one")
    if value.dtype not in DTYPES:
        raise TypeError(f"{name} must have a dtype of {DTYPES}, got {value.dtype}")
    if like is not None:
        if same_dtype and value.dtype != like.dtype:
            raise TypeError(f"{name} must have the input's dtype {like.dtype}, got {value.dtype}")
        same_device(name, value, like)


def same_device(name: str, value: Tensor, like: Tensor) -> None:
    if value.device != like.device:
        raise ValueError(f"{name} must be on the input's device {like.device}, got {value.device}")


def shaped(name: str, value: Tensor, shape: tuple[int, ...]) -> None:
    if tuple(value.shape) != shape:
        raise ValueError(f"{name} must have shape {shape}, got {tuple(value.shape)}")
