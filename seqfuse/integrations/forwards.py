"""Puts a route in place of a module's `forward`, beneath other libraries' hooks, and removes it.

The module's class, children and state stay as they are. A forward hook would not do: peft calls
`forward` directly, and a cache that answers for a layer must run before us.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any, Protocol

import torch
from torch import nn

from seqfuse.core.torch_internals import constant_when_compiled, remove_pre_hook

ROUTE = "_seqfuse"  # the attribute that holds a module's route
CLASS_FORWARD = "_seqfuse_class_forward"
Forward = Callable[..., Any]
Place = tuple[Any, str]  # an object, and its attribute that holds a forward


class Route(Protocol):
    def call(
        self, module: Any, replaced: Forward | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Run `module`. `replaced` is what was in place of its class's own forward, if anything."""


def routed(
    module: nn.Module, /, *args: Any, replaced_forward: Forward | None = None, **kwargs: Any
) -> Any:
    """The forward of a module that has a route, or had one when a wrapper took hold of this."""
    route: Route | None = getattr(module, ROUTE, None)
    if route is None:
        return without_route(module, replaced_forward, args, kwargs)
    return route.call(module, replaced_forward, args, kwargs)


def without_route(
    module: Any, replaced: Forward | None, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Any:
    """What calling `module.forward` did before it had a route."""
    if replaced is None:
        return class_forward(module)(module, *args, **kwargs)
    return replaced(*args, **kwargs)


def set_route(module: nn.Module, route: Route, is_model: bool = False) -> None:
    """Send the module's calls along `route`, in place of any that it had."""
    stock, kind = _own_forward(module), _ModelForward if is_model else functools.partial
    ours = functools.update_wrapper(kind(routed, module), stock)
    vars(ours)["seqfuse"] = True
    if vars(module).get("_original_forward") == stock:  # what accelerate unwraps a model to
        vars(module)["_original_forward"] = ours
    if not _is_routed(module):
        if (replaced := _wrapper(module)) is not None:
            around = functools.partial(routed, module, replaced_forward=replaced)
            ours = functools.update_wrapper(around, ours)
        setattr(*_innermost(module), ours)
        if isinstance(module, nn.MultiheadAttention):
            module.register_forward_pre_hook(_no_fast_path)
    vars(module).update({ROUTE: route, CLASS_FORWARD: type(module).forward})


def _no_fast_path(module: nn.Module, arguments: tuple[object, ...]) -> None:
    """A hook, since `nn.TransformerEncoderLayer` bypasses its attention unless a child has one.

    It is not `seqfuse.convert`'s hook, which must stay when a route is removed.
    """


def remove_route(module: nn.Module) -> None:
    """Undo `set_route`. Within a wrapper that cannot be opened, `routed` stays and does nothing."""
    for name in (ROUTE, CLASS_FORWARD):
        vars(module).pop(name, None)
    remove_pre_hook(module, _no_fast_path)
    for holder, name in [*_places(module), (module, "_original_forward")]:
        found = vars(holder).get(name)
        if isinstance(found, functools.partial) and found.func is routed:
            setattr(holder, name, found.keywords.get("replaced_forward", _own_forward(module)))
            if vars(module).get("forward") == _own_forward(module):
                del module.forward


def replaced_forward(module: nn.Module) -> Forward | None:
    """The wrapper, if any, that `set_route` would have to call since it cannot get beneath it."""
    return None if _is_routed(module) else _wrapper(module)


def unwrapped(model: Any) -> nn.Module:
    """The module within the wrappers of `torch.compile`, DDP and peft."""
    from torch._dynamo import OptimizedModule

    if isinstance(model, (OptimizedModule, nn.parallel.DistributedDataParallel)):
        return unwrapped(next(model.children()))
    peft_base = getattr(type(model), "get_base_model", None)
    return model if peft_base is None else unwrapped(peft_base(model))


def class_forward(module: Any) -> Forward:
    """The unbound forward of the module's class.

    Dynamo cannot look it up on a class that is marked `allow_in_graph`, as many of diffusers' are.
    """
    if torch.compiler.is_compiling() and CLASS_FORWARD in module.__dict__:
        return module.__dict__[CLASS_FORWARD]
    return type(module).forward


@constant_when_compiled
def argument_names(kind: Any) -> tuple[str, ...]:
    """The names of the positional arguments of a class's forward."""
    return _argument_names(kind)


@functools.cache
def _argument_names(kind: Any) -> tuple[str, ...]:
    """A subclass that passes `*args` on takes the names of its base class."""
    for base in kind.__mro__[: kind.__mro__.index(nn.Module)]:
        arguments = inspect.signature(vars(base).get("forward", lambda: None)).parameters.values()
        names = [
            a.name for a in arguments if a.kind in (a.POSITIONAL_ONLY, a.POSITIONAL_OR_KEYWORD)
        ]
        if len(names) > 1:
            return tuple(names[1:])
    return ()


class Arguments:
    """A call's arguments by name, which can be changed and then passed on as they came."""

    def __init__(self, module: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        names = argument_names(type(module))
        self.positional = [names[i] if i < len(names) else f"args.{i}" for i in range(len(args))]
        twice = [name for name in self.positional if name in kwargs]
        if twice:
            raise TypeError(f"{type(module).__name__}.forward got {twice[0]} twice")
        self.named = {**dict(zip(self.positional, args, strict=True)), **kwargs}

    @property
    def args(self) -> tuple[Any, ...]:
        return tuple(self.named[name] for name in self.positional)

    @property
    def kwargs(self) -> dict[str, Any]:
        return {name: value for name, value in self.named.items() if name not in self.positional}


def _own_forward(module: nn.Module) -> Forward:
    return MethodType(type(module).forward, module)


def _places(module: nn.Module) -> list[Place]:
    """Where diffusers' and accelerate's hooks keep the forward that they call; then the module."""
    first_hook = getattr(vars(module).get("_diffusers_hook"), "_fn_refs", [])[:1]
    places = [(hook, name) for hook in first_hook for name in ("original_forward", "forward")]
    return [*places, (module, "_old_forward"), (module, "forward")]


def _innermost(module: nn.Module) -> Place:
    """The place of a method of the module: its own forward, or accelerate's wrapper of that."""
    for place in _places(module):
        if getattr(getattr(*place, None), "__self__", None) is module:
            return place
    return module, "forward"


def _wrapper(module: nn.Module) -> Forward | None:
    """What is in the innermost place, unless that is the module's own forward."""
    found = getattr(*_innermost(module))
    return None if found == _own_forward(module) else found


def _is_routed(module: nn.Module) -> bool:
    """Whether `routed` is in place, perhaps within wrappers."""
    found = [getattr(*place, None) for place in _places(module)]
    if any(isinstance(each, functools.partial) and each.func is routed for each in found):
        return True
    innermost = getattr(*_innermost(module))
    return hasattr(inspect.unwrap(innermost, stop=lambda each: hasattr(each, "seqfuse")), "seqfuse")


class _ModelForward(functools.partial[Any]):
    """`routed` as a method of one model. Unlike a real bound method, it can be pickled.

    accelerate wraps a method's `__func__` and binds the wrapper, which then follows the model into
    a copy. Anything else it wraps whole, in a closure that would keep running the original.
    """

    @property
    def __func__(self) -> Forward:
        """The unbound function, as a real method has it.

        It is a property, or the hooks that wrap this would copy it, and accelerate would drop them.
        """
        return _unbound_forward(self.args[0].__class__)

    def __eq__(self, other: object) -> bool:
        """Whether `other` is this forward.

        accelerate puts a forward back only if it finds an equal one among its wrappers.
        """
        return other is self or other is self.__func__

    __hash__ = object.__hash__


@functools.cache
def _unbound_forward(kind: Any) -> Forward:
    """`routed` with the signature of the class's. With a `__wrapped__`, it would be unwrapped."""

    def forward(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return routed(model, *args, **kwargs)

    vars(forward).update(__signature__=inspect.signature(kind.forward), seqfuse=True)
    return forward
