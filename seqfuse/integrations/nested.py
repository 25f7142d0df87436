"""Tensors and numbers within dicts, lists and tuples, by names such as `image_rotary_emb.0`."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor


def leaves(value: object, name: str = "") -> dict[str, Any]:
    """The tensors and numbers within `value`. No name has a space."""
    if isinstance(value, (Tensor, int, float)):
        return {name: value}
    return {k: leaf for path, item in _items(value, name) for k, leaf in leaves(item, path).items()}


def replaced(value: Any, new: Mapping[str, Any], name: str = "") -> Any:
    """`value` with the `new` leaves in place of its own. The given containers are not changed."""
    if name in new:
        return new[name]
    if not any(path in new for path in leaves(value, name)):
        return value
    items = [replaced(item, new, path) for path, item in _items(value, name)]
    if isinstance(value, dict):
        other = {} if type(value) is dict else copy.copy(value)  # such as a `ModelOutput`
        for key, item in zip(value, items, strict=True):
            other[key] = item
        return other
    return type(value)(*items) if hasattr(type(value), "_fields") else type(value)(items)


def _items(value: object, name: str) -> list[tuple[str, Any]]:
    if not isinstance(value, (dict, list, tuple)):
        return []
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return [((f"{name}.{k}" if name else f"{k}").replace(" ", "%20"), item) for k, item in items]
