"""PyTorch's private names, each behind one function, so that a new release is checked here.

Code whose whole job is to extend one of PyTorch's mechanisms names that mechanism's internals
itself: `core/derivatives.py`, `comm/ordering.py`, `comm/ordered_ops.py`, `ops/seed.py`,
`ops/portable.py`, `ops/backends/pytorch/sdpa.py`, `lazy/context.py`, and in `integrations/`,
`forwards.py`, `redirect.py`, `diffusers/hooks.py` and `transformers/mask.py`.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.autograd.graph import Node
from torch.nn.modules import module as torch_module
from torch.utils._python_dispatch import _disable_current_modes

F = TypeVar("F", bound=Callable[..., Any])
_C: Any = torch._C


def version(tensor: Tensor) -> int:
    """A counter that grows whenever `tensor` is changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def storage_users(storage: torch.UntypedStorage) -> int:
    """How many tensors hold `storage`, plus one for the Python object itself."""
    return _C._storage_Use_Count(storage._cdata)


def _plain_dispatch_keys(kind: str) -> list[int]:
    """The keys of an ordinary tensor on this kind of device: in inference mode, and otherwise."""
    keys = _C.DispatchKey
    inference = _C.DispatchKeySet(getattr(keys, kind)).add(getattr(keys, f"Autocast{kind}"))
    usual = inference.add(keys.ADInplaceOrView).add(getattr(keys, f"Autograd{kind}"))
    return [inference.raw_repr(), usual.raw_repr()]


_PLAIN_KEYS = frozenset(_plain_dispatch_keys("CPU") + _plain_dispatch_keys("CUDA"))


def is_plain_tensor(tensor: Tensor) -> bool:
    """Whether `tensor` is dense memory on a CPU or a GPU, with no subclass or wrapper around it."""
    kind = type(tensor)
    return (kind is Tensor or kind is nn.Parameter) and (
        _C._dispatch_keys(tensor).raw_repr() in _PLAIN_KEYS
    )


def ops_are_intercepted() -> bool:
    """Whether a mode, a tracer, a transform or Dynamo would see an op that is called now."""
    return bool(
        _C._len_torch_dispatch_stack()
        or _C._is_torch_function_mode_enabled()
        or _C._are_functorch_transforms_active()
        or _C._is_tracing()
        or forward_ad._current_level >= 0
        or _C._dynamo.eval_frame.get_eval_frame_callback() is not None
    )


def is_tracing() -> bool:
    """Whether `torch.jit.trace` is recording. Dynamo cannot trace this function."""
    return _C._is_tracing()


def in_functorch_transform() -> bool:
    """Whether the caller is inside `torch.func.vmap`, `grad` or one of their relatives."""
    return torch._C._are_functorch_transforms_active()


def in_forward_mode() -> bool:
    """Whether forward-mode autograd is on, so that tensors may carry tangents."""
    return forward_ad._current_level >= 0


def any_autocast_enabled() -> bool:
    """Whether autocast is on for the CPU or for CUDA."""
    return _C._is_any_autocast_enabled()


def is_profiling() -> bool:
    """Whether `torch.profiler` is recording this thread."""
    return _C._autograd._profiler_enabled()


def below_autograd() -> contextlib.AbstractContextManager[object]:
    """Within the block ops record no gradients and no views, as inside an op's kernel."""
    return _C._AutoDispatchBelowADInplaceOrView()


def outside_modes() -> contextlib.AbstractContextManager[object]:
    """Within the block no dispatch mode, such as a tracer's or a checkpoint's, sees the ops."""
    return _disable_current_modes()


def will_run(node: Node) -> bool:
    """Whether the backward pass that is running needs the gradient that flows into `node`."""
    try:
        return bool(_C._will_engine_execute_node(node))
    except RuntimeError:  # it refuses to answer for a leaf that `autograd.grad` asks for
        return True


def graph_is_kept() -> bool:
    """Whether the backward pass that is running has `retain_graph` set."""
    return _C._autograd._get_current_graph_task_keep_graph()


def creation_number(node: Node) -> int:
    """Autograd's count of nodes at the time when `node` was made."""
    return node._sequence_nr()


def unknown_length(like: Tensor) -> int:
    """In a fake kernel: a length that is known only when the op runs.

    The public `new_dynamic_size` breaks the graph unless it is compiled with `fullgraph`, lest the
    program branch on the length. Nothing but our backward ops reads this one.
    """
    mode: Any = getattr(like, "fake_mode", None)
    if mode is None or mode.shape_env is None:  # a meta tensor, which nothing compiles
        return 0
    allocate: Any = torch._library.fake_impl.allocate_size
    return allocate(mode.shape_env)


@functools.cache
def allow_flop_estimates(op: Any) -> None:
    """Let the partitioner weigh an `op` whose result has an unknown length or value.

    Under a memory budget it runs the op in a flop counter, and drops the result. Inductor would
    then fail on a symbol that no node has returned.
    """
    from torch._guards import detect_fake_mode
    from torch.utils.flop_counter import _FlopCounterMode

    def run(mode: Any, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        lengths = getattr(detect_fake_mode(arguments), "shape_env", None)
        with lengths.ignore_fresh_unbacked_symbols() if lengths else contextlib.nullcontext():
            return function(*arguments, **keywords)

    torch.library.register_torch_dispatch(op, _FlopCounterMode, run)


def constant_when_compiled(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without importing Dynamo and with it Triton."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_compiled(function: F) -> F:
    """`torch.compiler.disable`, which imports Dynamo only when the function is first called."""
    disabled: F = torch._disable_dynamo(function)  # type: ignore[attr-defined, assignment]
    return disabled


@constant_when_compiled
def is_exporting() -> bool:
    """Whether `torch.export` is tracing.

    Dynamo runs this function without tracing it, which matters in torch 2.11: traced,
    `torch.compiler.is_exporting` says yes under every `torch.compile`.
    """
    return torch.compiler.is_exporting()


def registered_group(name: str) -> dist.ProcessGroup:
    """The process group whose `group_name` is `name`."""
    c10d: Any = dist.distributed_c10d
    return c10d._resolve_process_group(name)


def has_hooks(module: nn.Module) -> bool:
    """Whether the module has forward or backward hooks of its own."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def remove_pre_hook(module: nn.Module, hook: Callable[..., Any]) -> None:
    """Remove a forward pre-hook without its handle, which a copy of the module would not have."""
    for key in [key for key, found in module._forward_pre_hooks.items() if found is hook]:
        del module._forward_pre_hooks[key]


def has_global_hooks() -> bool:
    """Whether a hook is registered for all modules."""
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )
