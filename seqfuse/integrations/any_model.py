"""`parallelize_attention`: all ranks run the whole model, and share out only its attention."""

import functools
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor, nn

from seqfuse.comm.agreement import raising_together
from seqfuse.comm.group import SequenceParallel
from seqfuse.core.torch_internals import constant_when_compiled
from seqfuse.integrations import forwards
from seqfuse.integrations import inputs as whole
from seqfuse.integrations.diffusers.parallelization import restore
from seqfuse.integrations.forwards import Arguments, Forward
from seqfuse.integrations.redirect import Redirect, SdpaCall
from seqfuse.ops import shared_work

Model = TypeVar("Model", bound=nn.Module)

LEAST_PAIRS = 2**20  # of queries and keys; below that, the exchange costs more than it saves

# The keys of the models that have met attention. A checkpoint that is being compiled may change
# nothing outside itself, so this is not kept on the model.
_met: set[str] = set()


def parallelize_attention(
    model: Model,
    parallel: SequenceParallel | None = None,
    *,
    inputs: str = "check",
    modules: Iterable[nn.Module] | None = None,
) -> Model:
    """Share out the attention of any model that calls `F.scaled_dot_product_attention`, in place.

    Every rank runs the whole model, but only its share of each attention with at least 2²⁰ pairs of
    queries and keys. That saves time, not memory. The ranks must compute the same activations, so
    dropout needs equal seeds. If every rank computes the same loss, the mean over the ranks of a
    parameter's gradient is the single-device one, and an input's gradient is complete on each.

    `seqfuse.integrations.diffusers.restore` undoes it, for a model of any library.

    Args:
        parallel: None is the world. The strategy `"heads"` shares out heads; `"auto"` shares out
            queries if the heads are too few or do not divide.
        inputs: `"check"`, `"broadcast"` or `"trust"`, as for `diffusers.parallelize`.
        modules: the modules within which attention is called. By default they are those whose
            class name contains `Attention`.

    Raises:
        TypeError: from a first call of the model that meets no attention.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    parallel = whole.checked_settings(parallel, inputs)
    if parallel.strategy_name not in shared_work.STRATEGIES:
        raise ValueError(
            f"parallelize_attention takes the strategies {shared_work.STRATEGIES}, since every "
            f"rank holds all tokens, got {parallel.strategy!r}"
        )
    inner = forwards.unwrapped(model)
    layers = _attention_modules(inner, modules)
    if not hasattr(inner, forwards.ROUTE):
        for name, module in inner.named_modules():
            if forwards.ROUTE in vars(module):
                raise TypeError(f"{name} is parallel or converted already: restore it first")

    restore(inner)
    route = _AttentionRoute(parallel, uuid.uuid4().hex)
    for layer in layers:
        forwards.set_route(layer, route)
    model_route = _ModelRoute(route, inner in layers, inputs, whole.unchecked())
    forwards.set_route(inner, model_route, is_model=True)
    return model


def _attention_modules(model: nn.Module, modules: Iterable[nn.Module] | None) -> list[nn.Module]:
    if modules is None:
        return [module for module in model.modules() if "Attention" in type(module).__name__]
    if not isinstance(modules, Iterable) or isinstance(modules, str):
        raise TypeError(f"modules must be a list of modules, got {type(modules).__name__}")
    layers, own = list(modules), set(model.modules())
    for layer in layers:
        if not isinstance(layer, nn.Module):
            raise TypeError(f"modules must hold the modules themselves, got {layer!r}")
        if layer not in own:
            raise ValueError(f"modules holds a {type(layer).__name__} that is not in the model")
    return layers


@dataclass(frozen=True, eq=False)
class _AttentionRoute:
    parallel: SequenceParallel
    key: str

    def call(
        self, module: Any, replaced: Forward | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        with _SharingOut(self):
            return forwards.without_route(module, replaced, args, kwargs)


class _SharingOut(Redirect):
    def __init__(self, route: _AttentionRoute) -> None:
        super().__init__()
        self.route = route

    def attention(self, call: SdpaCall) -> Tensor:
        _note_attention(self.route.key)
        if call.query.shape[-2] * call.key.shape[-2] < LEAST_PAIRS:
            return call.in_torch()
        return call.through(functools.partial(shared_work.attend_in_shares, self.route.parallel))


@dataclass(frozen=True, eq=False)
class _ModelRoute:
    layers: _AttentionRoute
    attends: bool  # whether the model is itself one of the attention modules
    inputs: str
    checked: Tensor

    def call(
        self, module: Any, replaced: Forward | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        parallel = self.layers.parallel
        with raising_together(None if self.inputs == "trust" else parallel.group_name):
            given = Arguments(module, args, kwargs)
            given.named = whole.agreed(given.named, self.inputs, self.checked, parallel)
        run = self.layers.call if self.attends else forwards.without_route
        output = run(module, replaced, given.args, given.kwargs)
        if not _has_met_attention(self.layers.key):
            raise TypeError(
                f"{type(module).__name__} met no attention: none of its attention modules called "
                "torch.nn.functional.scaled_dot_product_attention. Switch the model to PyTorch's "
                "attention, or give parallelize_attention the modules that call it"
            )
        return output


@constant_when_compiled
def _note_attention(key: str) -> bool:
    _met.add(key)
    return True


@constant_when_compiled
def _has_met_attention(key: str) -> bool:
    return key in _met
