"""Build a model without allocating it, then make it real one layer at a time."""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from seqfuse.core.tensors import Device
from seqfuse.layout.rope import Rope
from seqfuse.lazy.record import Op, Value, compute, draw_seed, found, replaced

Model = TypeVar("Model", bound=nn.Module)
aten = torch.ops.aten
_set_data = vars(torch._C.TensorBase)["data"].__set__


class LazyInitContext:
    """Inside it, new tensors and all ops on them are recorded, and nothing is allocated.

    Random values differ from those of eager construction, but not between equally seeded ranks.

    Args:
        default_device: of tensors that are created without one.

    Example:
        >>> with LazyInitContext():
        ...     model = nn.Sequential(nn.Linear(2**20, 2**20), nn.LayerNorm(3)).half()
        >>> LazyInitContext.materialize(model[1]).weight.tolist()
        [1.0, 1.0, 1.0]
    """

    _open: ClassVar[bool] = False

    def __init__(self, default_device: Device = None) -> None:
        self.default_device = None if default_device is None else torch.device(default_device)

    def __enter__(self) -> Self:
        if LazyInitContext._open:
            raise RuntimeError("a LazyInitContext is already open, and they do not nest")
        self._modes = contextlib.ExitStack()
        if self.default_device is not None:
            self._modes.enter_context(self.default_device)
        self._modes.enter_context(_Recording())  # type: ignore[no-untyped-call]
        self._modes.enter_context(_RealStaysReal())
        self._modes.enter_context(_recording_trunc_normal())
        LazyInitContext._open = True
        return self

    def __exit__(self, *error: object) -> None:
        LazyInitContext._open = False
        self._modes.close()

    @staticmethod
    def materialize(module: Model) -> Model:
        """Give the lazy tensors of `module` their data, in place: each stays the same object."""
        if not isinstance(module, nn.Module):
            raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
        held = [vars(child) for child in module.modules()]
        materialize_tensors(found(LazyTensor, [held, *map(vars, found(Rope, held))]))
        return module


def materialize_tensors(tensors: Sequence[Tensor | None]) -> None:
    """Give lazy tensors their data, in place.

    Those that share memory go on sharing it. Only one memory's temporaries exist at a time.
    """
    by_memory: defaultdict[int, list[LazyTensor]] = defaultdict(list)
    for tensor in dict.fromkeys(found(LazyTensor, tensors)):
        by_memory[id(tensor.value.writes)].append(tensor)
    for aliases in by_memory.values():
        with really():
            for lazy, real in zip(aliases, compute([t.value for t in aliases]), strict=True):
                _become(lazy, real)


@contextlib.contextmanager
def really() -> Iterator[None]:
    """New tensors are real within this block, even inside a `LazyInitContext`."""
    before, _Recording.paused = _Recording.paused, True
    try:
        yield
    finally:
        _Recording.paused = before


class LazyTensor(Tensor):
    """A tensor with a shape, a dtype and a device, but no data.

    Reading its values computes them on the side.
    """

    value: Value

    @staticmethod
    def __new__(cls: type["LazyTensor"], value: Value, device: torch.device) -> "LazyTensor":
        meta = value.meta
        lazy: LazyTensor = Tensor._make_wrapper_subclass(
            cls, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=device
        )
        lazy.value = value
        return lazy

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        with really():
            return _record(function, args, kwargs or {})

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        """Make this tensor stand for the values of `other`.

        `Module.to` assigns here, and torch would copy only the shape, dtype and device.
        """
        with really():
            lazy = other if isinstance(other, LazyTensor) else _record(_ALIAS, [other], {})
        _set_data(self, lazy)
        self.value = lazy.value

    def computed(self) -> Tensor:
        with really():
            return compute([self.value])[0]

    def tolist(self) -> Any:
        return self.computed().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.computed().numpy(force=force)
        array.flags.writeable = False  # a write would be lost
        return array

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        attributes = {name: value for name, value in vars(self).items() if name != "value"}
        vars(twin).update(copy.deepcopy(attributes, memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError("a lazy tensor cannot be saved: call LazyInitContext.materialize first")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyTensor(size={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"


_ALIAS = aten.alias.default


class _Recording(TorchDispatchMode):
    """Makes new tensors lazy. Ops on tensors that are real already run as usual."""

    paused: ClassVar[bool] = False

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not self.paused:
            if function is aten.lift_fresh.default and not args[0].is_meta:  # torch.tensor(...)
                return _record(aten.clone.default, args, {})
            creates = "device" in kwargs and not found(Tensor, (args, kwargs))
            if creates and kwargs["device"] != torch.device("meta"):
                return _record(function, args, kwargs)
        return function(*args, **kwargs)


class _RealStaysReal(TorchFunctionMode):
    """Keeps real tensors real when a lazy one is assigned to them.

    `real.data = lazy` would leave a tensor without storage, so that value is computed.
    """

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function == _set_data and not isinstance(args[0], LazyTensor):
            return _run_now(function, args, {})
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def _recording_trunc_normal() -> Iterator[None]:
    """Record `nn.init.trunc_normal_` as one op. It draws until its values fit, so it reads them."""
    init: Any = nn.init
    original = init._no_grad_trunc_normal_

    def record(tensor: Tensor, *args: Any, generator: torch.Generator | None = None) -> Tensor:
        if not isinstance(tensor, LazyTensor):
            return original(tensor, *args, generator=generator)
        with really():
            op = Op(original, [tensor.value, *args], {}, tensor.device, draw_seed(generator))
        op.outputs.append(tensor.value)
        tensor.value.writes.append(op)
        return tensor

    init._no_grad_trunc_normal_ = record
    try:
        yield
    finally:
        init._no_grad_trunc_normal_ = original


def _record(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if function.namespace not in ("aten", "prims"):
        raise RuntimeError(f"{function} got a lazy tensor: call LazyInitContext.materialize first")
    tensors, written = found(Tensor, (args, kwargs)), _written(function, args, kwargs)
    to_meta = kwargs.get("device") == torch.device("meta")
    lazy = all(isinstance(tensor, LazyTensor) for tensor in written)
    if not lazy or torch.Tag.data_dependent_output in function.tags:
        return _run_now(function, args, kwargs)

    seed = None
    if torch.Tag.nondeterministic_seeded in function.tags:
        seed = draw_seed(next(iter(found(torch.Generator, (args, kwargs))), None))
        args, kwargs = replaced(torch.Generator, lambda _: None, (args, kwargs))
    meta_args, meta_kwargs = replaced(Tensor, _meta, (args, kwargs))
    if "device" in kwargs:
        meta_kwargs |= {"device": torch.device("meta")}
        meta_kwargs.pop("pin_memory", None)
    try:
        result = function(*meta_args, **meta_kwargs)
    except RuntimeError:  # the shape depends on the values; or the real op raises the error again
        if written:
            raise
        return _run_now(function, args, kwargs)
    if to_meta:
        return result

    device = _device(kwargs.get("device"), tensors)
    args, kwargs = replaced(LazyTensor, lambda tensor: tensor.value, (args, kwargs))
    op = Op(function, args, kwargs, device, seed)
    for tensor in written:
        tensor.value.writes.append(op)

    def wrap(meta: Tensor) -> Tensor:
        shared = (v.writes for v in op.inputs if v.meta.untyped_storage() is meta.untyped_storage())
        op.outputs.append(Value(meta, op, next(shared, [])))
        for tensor in written:
            if tensor.value.meta is meta:
                if (tensor.shape, tensor.stride()) != (meta.shape, meta.stride()):  # as by `t_`
                    _set_data(tensor, LazyTensor(tensor.value, tensor.device))
                return tensor
        return LazyTensor(op.outputs[-1], device)

    return replaced(Tensor, wrap, result)


def _run_now(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    args, kwargs = replaced(LazyTensor, LazyTensor.computed, (args, kwargs))
    return function(*args, **kwargs)


def _meta(tensor: Tensor) -> Tensor:
    if isinstance(tensor, LazyTensor):
        return tensor.value.meta
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _device(given: torch.device | None, tensors: list[Tensor]) -> torch.device:
    if given is None:  # a scalar on the CPU may meet a tensor anywhere
        return max((t.device for t in tensors), key=lambda device: device.type != "cpu")
    if given.type == "cuda" and given.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return given


def _written(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    schema = function._schema.arguments
    given = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
    return found(
        Tensor, [given.get(a.name) for a in schema if a.alias_info and a.alias_info.is_write]
    )


def _become(lazy: Any, real: Tensor) -> None:
    """Turn a lazy tensor into a real one, keeping the Python object.

    `torch.utils.swap_tensors` would do that, but refuses a tensor that has views or weak
    references.
    """
    parameter = isinstance(lazy, nn.Parameter)
    husk: Any = real.detach().requires_grad_(lazy.requires_grad and lazy.is_leaf)
    husk.__class__, husk.value = LazyTensor, vars(lazy).pop("value")  # its views' new base
    vars(lazy).pop("_is_param", None)
    lazy.__class__ = nn.Parameter if parameter else Tensor
    torch._C._swap_tensor_impl(lazy, husk)
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if hooks := getattr(lazy, name):
            setattr(lazy, name, hooks)  # registers them with the new tensor
