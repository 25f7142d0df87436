"""Tells ordinary tensors from wrapped ones, such as DTensors."""

from typing import Any

import torch
from torch import Tensor, nn


def is_dtensor(value: object) -> bool:
    """Known by name, since importing the class loads Dynamo."""
    return type(value).__name__ == "DTensor"


def is_replica(value: Any) -> bool:
    """A DTensor that every rank holds whole."""
    return is_dtensor(value) and all(placement.is_replicate() for placement in value.placements)


def is_ordinary(weight: Tensor) -> bool:
    """Not quantised, sharded or otherwise wrapped. Tracing swaps in subclasses of its own."""
    tracing = ("FakeTensor", "FunctionalTensor")
    return type(weight) in (nn.Parameter, Tensor) or type(weight).__name__ in tracing


Device = torch.device | str | None
