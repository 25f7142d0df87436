"""`parallelize`, `convert`, `set_pattern` and `restore`: what they check, and what they change."""

import ctypes
import dataclasses
import importlib.util
import inspect
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from types import MethodType
from typing import Any, TypeVar

from torch import Tensor, nn

from seqfuse.comm.agreement import raising_together
from seqfuse.comm.group import SequenceParallel
from seqfuse.core.checks import is_int
from seqfuse.core.torch_internals import constant_when_compiled
from seqfuse.integrations import forwards
from seqfuse.integrations import inputs as whole
from seqfuse.integrations.diffusers import adapter as adapters
from seqfuse.integrations.diffusers import hooks, pickled
from seqfuse.integrations.diffusers.adapter import Adapter
from seqfuse.integrations.diffusers.layer import LayerRoute
from seqfuse.integrations.diffusers.models import PLANS
from seqfuse.integrations.diffusers.run import ModelStandIn, Run
from seqfuse.integrations.forwards import Forward
from seqfuse.integrations.inputs import Inputs
from seqfuse.layout.sparse import rules
from seqfuse.layout.sparse.rules import UserPattern
from seqfuse.ops import pattern_checks

Model = TypeVar("Model")  # or a pipeline

OTHERS = "seqfuse.parallelize_attention takes any model that calls scaled_dot_product_attention"


def parallelize(
    model: Model, parallel: SequenceParallel | None = None, *, inputs: str = "check"
) -> Model:
    """Make one of diffusers' transformers sequence-parallel, in place.

    Every rank passes the whole input and gets the whole output, so pipelines run unchanged. If
    every rank computes the same loss, the mean over the ranks of a parameter's gradient is the
    single-device one.

    The class, the processors, the parameters and the state dict stay as they are. A model that
    cannot be parallelized raises `TypeError` and is not changed. Calling this again replaces its
    settings, and keeps the pattern.

    Args:
        model: the transformer, or a peft, DDP or `torch.compile` wrapper around it. For a
            pipeline, each of its transformers.
        parallel: None is the world.
        inputs: `"check"` compares the ranks' inputs on every call, and raises `ValueError` on all
            ranks if they differ. `"broadcast"` uses the first rank's tensors on every rank, and
            leaves the caller's unchanged. `"trust"` does neither.
    """
    accepted = [(inner, _accepted(inner, True)) for inner in _transformers(model)]
    parallel = whole.checked_settings(parallel, inputs)
    for inner, setup in accepted:
        _install(inner, dataclasses.replace(setup, parallel=parallel, inputs=inputs))
    return model


def convert(model: Model) -> Model:
    """Give a transformer or a pipeline the layers of `parallelize` on one device, in place.

    It needs no process group. Self-attention then runs on seqfuse's kernels, fused with its
    projections where the family allows, and `set_pattern` can make it sparse.
    """
    for inner, setup in [(inner, _accepted(inner, False)) for inner in _transformers(model)]:
        _install(inner, setup)
    return model


def set_pattern(
    model: Model, pattern: UserPattern | None, layers: Iterable[int] | None = None
) -> Model:
    """Make self-attention over the video or image sparse, after `convert` or `parallelize`.

    Each call replaces the last, and may come between two denoising steps. Joint text stays global:
    it sees and is seen by every token.

    Args:
        pattern: over the grid of patches, which is (T, H, W) for a video and (H, W) for an image.
            None is dense again.
        layers: the blocks that get it, counted from 0 in the order in which they run. By default
            all do.
    """
    pattern_checks.pattern_type(pattern)
    if layers is not None and not isinstance(layers, Iterable):
        raise TypeError(f"layers must be None or a list of ints, got {layers!r}")
    numbers = None if layers is None else tuple(layers)
    transformers = _transformers(model)
    for inner in transformers:
        _check_pattern(inner, pattern, numbers)
    for inner in transformers:
        setup = dataclasses.replace(inner._seqfuse, pattern=pattern, layers=numbers)
        vars(inner)[forwards.ROUTE] = setup
    return model


def restore(model: Model) -> Model:
    """Undo `parallelize`, `convert`, `set_pattern` or `parallelize_attention`, in place."""
    for inner in _transformers(model):
        for module in inner.modules():
            setup = vars(module).get(forwards.ROUTE)
            if isinstance(setup, _Setup) and setup.adapter is not None:
                adapters.put_back_processors(module, setup.adapter)
            forwards.remove_route(module)
            hooks.decide_alone(module)
    return model


@dataclass(frozen=True, eq=False)
class _Setup:
    """A model's route. It has either an adapter, or the name of its plan."""

    adapter: Adapter | None
    parallel: SequenceParallel | None
    names: tuple[str, ...]  # of the arguments of forward
    defaults: Inputs
    checked: Tensor
    inputs: str = "check"
    plan: str = ""
    pattern: UserPattern | None = None
    layers: tuple[int, ...] | None = None
    key: str = ""  # tells the models apart

    def call(
        self, module: Any, replaced: Forward | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        parallel = self.parallel
        peers = None if parallel is None or self.inputs == "trust" else parallel.group_name
        with raising_together(peers):
            inputs = self._by_name(module, args, kwargs)
            hooks.refuse_unsupported(module, parallel is not None)
            self.update_layers(module)
            if parallel is not None:
                inputs = whole.agreed(inputs, self.inputs, self.checked, parallel, self._sparsity())
        if self.adapter is None:
            plan = PLANS[self.plan]
            run = Run(module, plan, inputs, parallel, self.pattern, self.layers, self.key)
            stand_in = run.stand_in()
        else:
            assert parallel is not None
            parts = adapters.stand_ins(module, self.adapter, parallel, inputs)
            stand_in = ModelStandIn(module, parts)
        if isinstance(replaced, MethodType):  # accelerate's autocast
            return replaced.__func__(stand_in, **inputs)
        return forwards.class_forward(module)(stand_in, **inputs)

    def update_layers(self, model: nn.Module) -> None:
        """Reach the layers, also those that have been added or given another processor since."""
        if self.adapter is not None:
            for layer, processor in adapters.new_processors(model, self.adapter):
                layer.set_processor(processor)
            return
        for name, layer in _layers(model, self.plan):
            if forwards.ROUTE not in layer.__dict__:
                forwards.set_route(layer, LayerRoute(name, self.parallel is not None))

    def _sparsity(self) -> str:
        if self.pattern is None:
            return ""
        return f", set_pattern({rules.text_of(self.pattern)}, layers={self.layers})"

    def _by_name(self, model: nn.Module, args: tuple[Any, ...], kwargs: Inputs) -> Inputs:
        """What `inspect.Signature.bind` does, in a form that Dynamo can trace."""
        given = {**self.defaults, **dict(zip(self.names, args, strict=False)), **kwargs}
        unexpected = [name for name in kwargs if name not in self.names[len(args) :]]
        if unexpected or len(args) > len(self.names) or len(given) < len(self.names):
            raise TypeError(
                f"{type(model).__name__}.forward takes {self.names}, got {len(args)} "
                f"positional arguments and {tuple(kwargs)}"
            )
        return {name: given[name] for name in self.names}


def _transformers(model: Any) -> list[Any]:
    """The model itself or a pipeline's transformers, without their wrappers."""
    if isinstance(model, nn.Module):
        return [forwards.unwrapped(model)]
    components = getattr(model, "components", None)
    found = [
        forwards.unwrapped(part)
        for name, part in (components.items() if isinstance(components, dict) else ())
        if "transformer" in name and isinstance(part, nn.Module)
    ]
    if not found:
        raise TypeError(
            "model must be a pipeline with a transformer, or a torch.nn.Module such as a "
            f"pipeline's transformer, got {type(model).__name__}. For a UNet, see "
            "seqfuse.parallelize_attention"
        )
    return found


def _accepted(model: nn.Module, is_parallel: bool) -> _Setup:
    """The setup of `model` on one device. Raises if it cannot run; changes nothing."""
    kind, adapter = _known_class(model, is_parallel)
    name = type(model).__name__
    if type(model).forward is not kind.forward:
        raise TypeError(f"seqfuse cannot run a {name}, which has its own forward: {OTHERS}")
    wrapper = forwards.replaced_forward(model)
    is_accelerates = isinstance(wrapper, MethodType) and "_original_forward" in vars(model)
    if wrapper is not None and not is_accelerates:
        raise TypeError(f"this {name} has had its forward replaced: call parallelize before that")
    hooks.refuse_unsupported(model, is_parallel)
    if adapter is not None:
        adapters.new_processors(model, adapter)
    for path, layer in _layers(model, kind.__name__) if adapter is None else ():
        if not callable(layer.processor) and type(layer.processor).__module__ != pickled.__name__:
            raise TypeError(
                f"{path} has the attention processor {type(layer.processor).__name__}, which "
                "cannot be called"
            )
    arguments = inspect.signature(MethodType(kind.forward, model)).parameters
    defaults = {name: a.default for name, a in arguments.items() if a.default is not a.empty}
    before = vars(model).get(forwards.ROUTE)
    pattern, layers = (getattr(before, name, None) for name in ("pattern", "layers"))
    if adapter is not None or not isinstance(before, _Setup):
        pattern = layers = None
    return _Setup(
        adapter, None, tuple(arguments), defaults, whole.unchecked(), "trust",
        kind.__name__, pattern, layers, uuid.uuid4().hex,
    )  # fmt: skip


def _known_class(model: nn.Module, is_parallel: bool) -> tuple[type[nn.Module], Adapter | None]:
    """The class, among the model's own and its bases, that has an adapter or a plan."""
    if importlib.util.find_spec("diffusers") is None:
        raise ImportError("this needs diffusers: install seqfuse with the diffusers extra")
    for kind in type(model).__mro__:
        if is_parallel and kind in adapters.ADAPTERS:
            return kind, adapters.ADAPTERS[kind]
        if kind.__module__.startswith("diffusers.") and kind.__name__ in PLANS:
            return kind, None
    raise TypeError(
        f"seqfuse has no plan for a {type(model).__name__}; {OTHERS}. The supported models are "
        f"{', '.join(PLANS)}"
    )


def _layers(model: nn.Module, plan: str) -> list[tuple[str, Any]]:
    """The attention layers that the plan declares, by name and without their wrappers."""
    found = []
    for blocks in PLANS[plan].blocks:
        for index, block in enumerate(blocks.of(model)):
            for name in (*blocks.attention, *blocks.readers):
                if (layer := getattr(blocks.inner(block), name, None)) is not None:
                    path = f"{blocks.name}.{index}.{name}"
                    found.append((path, _with_processor(path, layer)))
    return found


def _with_processor(path: str, layer: nn.Module) -> nn.Module:
    for module in layer.modules():
        if "processor" in module.__dict__ or "processor" in dict(module.named_children()):
            return module
    raise TypeError(f"{path} is a {type(layer).__name__}, which has no attention processor")


def _install(model: nn.Module, setup: _Setup) -> None:
    restore(model)
    forwards.set_route(model, setup, is_model=True)
    setup.update_layers(model)
    if setup.adapter is not None:
        hooks.allow_layer_skipping(setup.adapter.processors)


def _forward(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """The forward of the models that `pickled.py` describes, under the name that they store."""
    _migrate(id(model))  # before Dynamo reads anything that this changes
    return forwards.routed(model, *args, **kwargs)


@constant_when_compiled
def _migrate(address: int) -> bool:
    """Give a pickled model its plan in place of its adapter, if it still has that.

    It takes the model's `id`, since torch 2.11 cannot hand a module to an untraced function.
    """
    model = ctypes.cast(address, ctypes.py_object).value
    before: Any = vars(model).get(forwards.ROUTE)
    if isinstance(before, _Setup) and before.adapter and before.adapter.shard is pickled.shard:
        setup = _accepted(model, False)
        _install(model, dataclasses.replace(setup, parallel=before.parallel, inputs=before.inputs))
    return True


def _check_pattern(model: Any, pattern: UserPattern | None, layers: tuple[int, ...] | None) -> None:
    _migrate(id(model))
    setup, name = vars(model).get(forwards.ROUTE), type(model).__name__
    if not isinstance(setup, _Setup):
        raise TypeError(f"set_pattern needs a model after convert or parallelize, got a {name}")
    if setup.adapter is not None:
        raise TypeError(f"set_pattern does not know the grid of a {name} with an Adapter")
    plan = PLANS[setup.plan]
    if pattern is not None and plan.grid is None:
        raise TypeError(f"set_pattern cannot be used on a {name}, whose tokens are not one grid")
    count = sum(len(blocks.of(model)) for blocks in plan.blocks if not blocks.whole)
    for number in layers or ():
        if not is_int(number):
            raise TypeError(f"layers must be None or a list of ints, got {number!r} in it")
        if not 0 <= number < count:
            raise ValueError(f"layers must be from 0 to {count - 1}, got {number}")
