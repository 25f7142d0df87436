"""What `parallelize` has to know about a model class, and the list of those it knows."""

import importlib.util
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from seqfuse.comm.group import SequenceParallel

BUILT_IN = ("wan", "cogvideox", "latte")

Inputs = dict[str, Any]  # the arguments of a model's forward, by name
Parts = dict[str, Any]  # what that forward is to find in place of the model's attributes


@dataclass(frozen=True, eq=False)
class Adapter:
    """How to run a model's own forward on one shard of the tokens.

    Args:
        model: the class.
        processors: for each of diffusers' attention processors that the model may have, the class
            that takes its place.
        shard: called before each forward with the model, `parallel` and the arguments, which it
            may change. It returns stand-ins for some of the model's attributes: at least one that
            keeps this rank's tokens, and one that gathers them.
    """

    model: type[nn.Module]
    processors: Mapping[type, type]
    shard: Callable[[Any, SequenceParallel, Inputs], Parts]


_ADAPTERS: dict[type, Adapter] = {}


def register(adapter: Adapter) -> None:
    """Make `parallelize` accept `adapter.model`."""
    if not isinstance(adapter, Adapter):
        raise TypeError(f"adapter must be an Adapter, got {type(adapter).__name__}")
    _ADAPTERS[adapter.model] = adapter


def known() -> dict[type, Adapter]:
    """The adapters by model class. This is what imports diffusers."""
    if importlib.util.find_spec("diffusers") is None:
        raise ImportError("parallelize needs diffusers: install seqfuse with the diffusers extra")
    adapters = [importlib.import_module(f"{__package__}.{name}").ADAPTER for name in BUILT_IN]
    return {adapter.model: adapter for adapter in adapters} | _ADAPTERS
