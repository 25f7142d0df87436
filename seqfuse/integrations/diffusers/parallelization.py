"""`parallelize`: run a model's own forward on this rank's share of the tokens.

That forward is called on a stand-in for the model, in which a few children split or gather. The
stand-in is made anew for each call, so it finds whatever has wrapped those children since.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from seqfuse.comm.agreement import raising_together
from seqfuse.comm.group import SequenceParallel, existing_group, rank_and_size, ulysses_degree
from seqfuse.integrations.diffusers import hooks
from seqfuse.integrations.diffusers import inputs as whole
from seqfuse.integrations.diffusers.adapter import Adapter, Inputs, Parts, known
from seqfuse.ops import attention_checks

Model = TypeVar("Model")  # or a pipeline
Replacements = list[tuple[Any, object]]  # attention layers, each with its new processor


@dataclass(frozen=True, eq=False)
class _Setup:
    adapter: Adapter
    parallel: SequenceParallel
    names: tuple[str, ...]  # of the arguments of forward
    defaults: Inputs
    checked: Tensor
    inputs: str = "check"


def parallelize(
    model: Model, parallel: SequenceParallel | None = None, *, inputs: str = "check"
) -> Model:
    """Make a Wan, CogVideoX or Latte transformer sequence-parallel, in place.

    Every rank passes the whole input and gets the whole output, so pipelines run unchanged. If
    every rank computes the same loss, the mean over the ranks of a parameter's gradient is the
    single-device one.

    The class, the parameters and the state dict stay as they are. A model that cannot be
    parallelized raises `TypeError` and is not changed. Calling this again replaces its settings.

    Args:
        model: the transformer, or a peft, DDP or `torch.compile` wrapper around it. For a
            pipeline, each of its transformers.
        parallel: None is the world.
        inputs: `"check"` compares the ranks' inputs on every call, and raises `ValueError` on all
            ranks if they differ. `"broadcast"` uses the first rank's tensors on every rank, and
            leaves the caller's unchanged. `"trust"` does neither.
    """
    attention_checks.parallel_type(parallel)
    parallel = parallel or SequenceParallel()
    if parallel.dim != 1:
        raise ValueError(
            "parallelize knows the model's token axis: leave parallel.dim at its default of 1, "
            f"got {parallel.dim}"
        )
    if not isinstance(inputs, str) or inputs not in whole.MODES:
        raise ValueError(f"inputs must be one of {whole.MODES}, got {inputs!r}")
    accepted = [(inner, *_accepted(inner)) for inner in _transformers(model)]
    ulysses_degree(parallel.strategy, rank_and_size(existing_group(parallel.group))[1])

    for inner, adapter, replacements in accepted:
        stock = adapter.model.forward.__get__(inner)
        arguments = inspect.signature(stock).parameters
        defaults = {name: a.default for name, a in arguments.items() if a.default is not a.empty}
        names, checked = tuple(arguments), whole.unchecked()
        inner._seqfuse = _Setup(adapter, parallel, names, defaults, checked, inputs)
        hooks.allow_layer_skipping(adapter.processors)
        for layer, processor in replacements:
            layer.set_processor(processor)
        if not _is_parallel(inner):  # not a hook, since peft calls `forward` directly
            inner.forward = functools.update_wrapper(_BoundForward(_forward, inner), stock)
            inner.forward.seqfuse = True
    return model


def _forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    setup: _Setup = model._seqfuse
    adapter, group = setup.adapter, setup.parallel.group_name
    with raising_together(None if setup.inputs == "trust" else group):
        inputs = _by_name(setup, args, kwargs)
        # `fuse_qkv_projections` may put back diffusers' processors, which attend within a shard.
        replacements = _new_processors(model, adapter)
        if setup.inputs == "check":
            inputs = whole.compared(inputs, setup.checked, group, _settings(setup, inputs))
        elif setup.inputs == "broadcast":
            inputs = whole.broadcast(inputs, group, _settings(setup, inputs))
    for layer, processor in replacements:
        layer.set_processor(processor)
    hooks.calibrate_over_all_tokens(model, group)
    inputs = whole.with_whole_gradients(inputs, group)
    parts = adapter.shard(model, setup.parallel, inputs)
    return adapter.model.forward(_StandIn(model, parts), **inputs)


def _settings(setup: _Setup, inputs: Inputs) -> str:
    """The settings that the ranks must share, besides the inputs.

    The layers are told their sizes, so they compare nothing themselves.
    """
    kind, parallel = inputs[whole.first_tensor(inputs)].device.type, setup.parallel
    autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    return (
        f"(inputs={setup.inputs}, strategy={parallel.strategy}, chunks={parallel.chunks}, "
        f"autocast={autocast})"
    )


class _BoundForward(functools.partial[Any]):
    """`_forward` as a method of one model. Unlike a real bound method, it can be pickled.

    accelerate wraps a method's `__func__` and binds the wrapper, which then follows the model into
    a copy. Anything else it wraps whole, in a closure that would keep running the original.
    """

    @property
    def __func__(self) -> Callable[..., Any]:
        """The unbound function, as a real method has it.

        It is a property, or the hooks that wrap this would copy it, and accelerate would drop them.
        """
        return _unbound_forward(self.args[0]._seqfuse.adapter.model)

    def __eq__(self, other: object) -> bool:
        """Whether `other` is this forward.

        accelerate puts a forward back only if it finds an equal one among its wrappers.
        """
        return other is self or other is self.__func__

    __hash__ = object.__hash__


@functools.cache
def _unbound_forward(kind: type[nn.Module]) -> Callable[..., Any]:
    """`_forward` with the signature of the class's. With a `__wrapped__`, it would be unwrapped."""

    def forward(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return _forward(model, *args, **kwargs)

    vars(forward).update(__signature__=inspect.signature(kind.forward), seqfuse=True)
    return forward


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


def _transformers(model: Any) -> list[Any]:
    """The model itself or a pipeline's transformers, without their wrappers."""
    if isinstance(model, nn.Module):
        return [_unwrapped(model)]
    components = getattr(model, "components", None)
    found = [
        _unwrapped(part)
        for name, part in (components.items() if isinstance(components, dict) else ())
        if "transformer" in name and isinstance(part, nn.Module)
    ]
    if not found:
        raise TypeError(
            "model must be a pipeline with a transformer, or a torch.nn.Module such as a "
            f"pipeline's transformer, got {type(model).__name__}"
        )
    return found


def _accepted(model: nn.Module) -> tuple[Adapter, Replacements]:
    """The adapter and the new processors for `model`. Raises if it cannot run; changes nothing."""
    adapter = _adapter_for(model)
    replacements = _new_processors(model, adapter)
    if not _is_parallel(model) and model.forward != adapter.model.forward.__get__(model):
        cause = "offloading and some caches do: call parallelize before those"
        if "_original_forward" in vars(model):
            cause = "accelerate's mixed precision does: call parallelize before prepare"
        raise TypeError(f"this {type(model).__name__} has had its forward replaced, as {cause}")
    return adapter, replacements


def _unwrapped(model: Any) -> nn.Module:
    from torch._dynamo import OptimizedModule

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
    """Whether `_forward` is in place, perhaps within wrappers."""
    innermost = inspect.unwrap(model.forward, stop=lambda forward: hasattr(forward, "seqfuse"))
    return hasattr(innermost, "seqfuse")


def _new_processors(model: nn.Module, adapter: Adapter) -> Replacements:
    """Our processor for each layer that has one of diffusers'. Raises if the model cannot run."""
    replacements, ours = [], list(adapter.processors.values())
    for name, module in model.named_modules():
        if (feature := hooks.unsupported_feature(name, module)) is not None:
            raise TypeError(f"{type(model).__name__} cannot be parallelized and use {feature}")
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
