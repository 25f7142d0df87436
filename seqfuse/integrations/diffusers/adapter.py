"""Adapters: a user's own way to shard a model class, with processors of their own."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from seqfuse.comm.group import SequenceParallel
from seqfuse.integrations.diffusers import hooks
from seqfuse.integrations.diffusers.plan import Parts
from seqfuse.integrations.inputs import Inputs

Replacements = list[tuple[Any, object]]  # attention layers, each with its new processor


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


ADAPTERS: dict[type, Adapter] = {}


def register(adapter: Adapter) -> None:
    """Make `parallelize` run `adapter.model` with this adapter, even if it has a plan for it."""
    if not isinstance(adapter, Adapter):
        raise TypeError(f"adapter must be an Adapter, got {type(adapter).__name__}")
    ADAPTERS[adapter.model] = adapter


def new_processors(model: nn.Module, adapter: Adapter) -> Replacements:
    """The adapter's processor for each layer that lacks it. Raises for an unknown one."""
    replacements, ours = [], list(adapter.processors.values())
    for name, module in model.named_modules():
        if hasattr(type(module), "set_processor"):
            kind = type(module.processor)
            if kind in adapter.processors:
                replacements.append((module, adapter.processors[kind]()))
            elif kind not in ours:
                raise TypeError(
                    f"cannot parallelize {type(model).__name__}: {name} has the attention "
                    f"processor {kind.__name__}, which would see only this rank's tokens"
                )
    return replacements


def put_back_processors(model: nn.Module, adapter: Adapter) -> None:
    """Give each layer that has one of the adapter's processors the one that it stands for."""
    theirs = {ours: kind for kind, ours in reversed(list(adapter.processors.items()))}
    layers: list[Any] = [m for m in model.modules() if hasattr(type(m), "set_processor")]
    for layer in layers:
        if type(layer.processor) in theirs:
            layer.set_processor(theirs[type(layer.processor)]())


def stand_ins(
    model: nn.Module, adapter: Adapter, parallel: SequenceParallel, inputs: Inputs
) -> Parts:
    """The adapter's stand-ins for one call."""
    mean = functools.partial(hooks.mean_over_ranks, parallel.group_name)
    for module in model.modules():
        hooks.decide_together(module, mean, parallel.group_name)
    return adapter.shard(model, parallel, inputs)
