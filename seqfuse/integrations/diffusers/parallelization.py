"""`parallelize`: run a model's own forward on this rank's share of the tokens.

That forward is called on a stand-in for the model, in which a few children split or gather. The
stand-in is made anew for each call, so it finds whatever has wrapped those children since.
"""

import functools
import inspect
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from seqfuse.comm.agreement import raising_together
from seqfuse.comm.group import SequenceParallel, existing_group, rank_and_size, team_size
from seqfuse.integrations.diffusers import inputs as whole
from seqfuse.integrations.diffusers.adapter import Adapter, Inputs, Parts, known
from seqfuse.ops import checks

Model = TypeVar("Model", bound=nn.Module)

# These skip blocks by what they see in the tokens, so the ranks would skip different ones.
CACHES = {"fbc_leader_block_hook": "FirstBlockCache", "sea_cache_leader_block": "SeaCache"}


@dataclass(frozen=True, eq=False)
class _Setup:
    adapter: Adapter
    parallel: SequenceParallel
    names: tuple[str, ...]  # of the arguments of forward
    defaults: Inputs
    checked: Tensor


def parallelize(model: Model, parallel: SequenceParallel | None = None) -> Model:
    """Make a Wan, CogVideoX or Latte transformer sequence-parallel, in place.

    Every rank passes the whole input and gets the whole output, so pipelines run unchanged. The
    first call checks that the ranks have the same input. If every rank computes the same loss, the
    mean over the ranks of a parameter's gradient is the single-device one.

    The class, the parameters and the state dict stay as they are. A model that cannot be
    parallelized raises `TypeError` and is not changed.

    Args:
        model: the transformer, or a peft, DDP or `torch.compile` wrapper around it.
        parallel: None is the world. Calling this again replaces it.
    """
    checks.parallel_type(parallel)
    parallel = parallel or SequenceParallel()
    if parallel.dim != 1:
        raise ValueError(
            "parallelize knows the model's token axis: leave parallel.dim at its default of 1, "
            f"got {parallel.dim}"
        )
    inner: Any = _unwrapped(model)
    adapter = _adapter_for(inner)
    replacements = _new_processors(inner, adapter)
    stock = adapter.model.forward.__get__(inner)
    if not _is_parallel(inner) and inner.forward != stock:
        raise TypeError(
            f"this {type(inner).__name__} has had its forward replaced, as offloading and some "
            "caches do: call parallelize before those"
        )
    team_size(parallel.strategy, rank_and_size(existing_group(parallel.group))[1])

    arguments = inspect.signature(stock).parameters
    defaults = {name: a.default for name, a in arguments.items() if a.default is not a.empty}
    setup = _Setup(adapter, parallel, tuple(arguments), defaults, whole.unchecked())
    for layer, processor in replacements:
        layer.set_processor(processor)
    inner._seqfuse = setup
    if not _is_parallel(inner):
        # Not a hook, since peft calls `forward` directly. A partial follows the model into a copy.
        inner.forward = functools.update_wrapper(functools.partial(_forward, inner), stock)
        inner.forward.seqfuse = True
    return model


def _forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    setup: _Setup = model._seqfuse
    adapter, group = setup.adapter, setup.parallel.group_name
    with raising_together(None if torch.compiler.is_compiling() or setup.checked else group):
        inputs = _by_name(setup, args, kwargs)
        # `fuse_qkv_projections` may put back diffusers' processors, which attend within a shard.
        replacements = _new_processors(model, adapter)
    inputs = whole.compared(inputs, setup.checked, group)
    for layer, processor in replacements:
        layer.set_processor(processor)
    inputs = whole.with_whole_gradients(inputs, group)
    parts = adapter.shard(model, setup.parallel, inputs)
    return adapter.model.forward(_StandIn(model, parts), **inputs)


class _StandIn:
    def __init__(self, model: nn.Module, parts: Parts) -> None:
        self._model, self._parts = model, parts

    def __getattr__(self, name: str) -> Any:
        return self._parts[name] if name in self._parts else getattr(self._model, name)


def _by_name(setup: _Setup, args: tuple[Any, ...], kwargs: Inputs) -> Inputs:
    """What `inspect.Signature.bind` does, in a form that Dynamo can trace."""
    given = {**setup.defaults, **dict(zip(setup.names, args, strict=False)), **kwargs}
    unexpected = [name for name in kwargs if name not in setup.names[len(args) :]]
    if unexpected or len(args) > len(setup.names) or len(given) < len(setup.names):
        raise TypeError(
            f"{setup.adapter.model.__name__}.forward takes {setup.names}, got {len(args)} "
            f"positional arguments and {tuple(kwargs)}"
        )
    return {name: given[name] for name in setup.names}


def _unwrapped(model: Any) -> nn.Module:
    from torch._dynamo import OptimizedModule

    if not isinstance(model, nn.Module):
        raise TypeError(
            "model must be a torch.nn.Module, such as a pipeline's transformer, "
            f"got {type(model).__name__}"
        )
    if isinstance(model, (OptimizedModule, nn.parallel.DistributedDataParallel)):
        return _unwrapped(next(model.children()))
    peft_base = getattr(type(model), "get_base_model", None)
    return model if peft_base is None else _unwrapped(peft_base(model))


def _adapter_for(model: nn.Module) -> Adapter:
    adapters, name = known(), type(model).__name__
    adapter = next((adapters[kind] for kind in type(model).__mro__ if kind in adapters), None)
    if adapter is None:
        supported = ", ".join(kind.__name__ for kind in adapters)
        raise TypeError(f"cannot parallelize a {name}: the supported models are {supported}")
    if type(model).forward is not adapter.model.forward:
        raise TypeError(f"cannot parallelize a {name}, which has its own forward")
    return adapter


def _is_parallel(model: nn.Module) -> bool:
    """Whether `_forward` is in place. The hooks that wrap it copy its attributes."""
    return getattr(model.forward, "seqfuse", False)


def _new_processors(model: nn.Module, adapter: Adapter) -> list[tuple[Any, object]]:
    """Our processor for each layer that has one of diffusers'. Raises if the model cannot run."""
    replacements, ours = [], list(adapter.processors.values())
    for name, module in model.named_modules():
        if (rival := _rival(module)) is not None:
            raise TypeError(f"{type(model).__name__} cannot be parallelized and use {rival}")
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


def _rival(module: nn.Module) -> str | None:
    """The feature of diffusers, if any, that is enabled on `module` and needs all the tokens."""
    if getattr(module, "_parallel_config", None) is not None:
        return "diffusers' enable_parallelism"
    registry = getattr(module, "_diffusers_hook", None)
    for hook, cache in CACHES.items():
        if registry is not None and registry.get_hook(hook) is not None:
            return cache
    return None
