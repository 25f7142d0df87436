"""Tells whether a module's weights may be read in place of calling it.

Reading `.weight` through a LoRA wrapper, or past a hook, would silently drop what that does.
"""

from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from seqfuse.core.tensors import is_dtensor, is_ordinary, is_replica
from seqfuse.core.torch_internals import has_global_hooks, has_hooks

LINEARS = (nn.Linear, NonDynamicallyQuantizableLinear)


def reason_to_call(
    module: nn.Module, kinds: tuple[type, ...] = LINEARS, replicas: bool = False
) -> str | None:
    """Why `module` must be called, as the rest of a sentence that begins with its name.

    None if calling it does only what its class, one of `kinds`, says. With `replicas`, its weight
    may be a replicated DTensor.
    """
    kind = type(module)
    if kind not in kinds:
        return f"is a {kind.__module__}.{kind.__name__}, not a plain {kinds[0].__name__}"
    if "forward" in module.__dict__:
        return "has had its forward replaced"
    if has_hooks(module) or has_global_hooks():
        return "has a hook"
    weight = getattr(module, "weight", None)
    if weight is None or is_ordinary(weight) or (replicas and is_replica(weight)):
        return None
    return f"has a weight of type {type(weight).__name__}"


def takes_dtensors(module: nn.Module) -> bool:
    return any(is_dtensor(parameter) for parameter in module.parameters())


def refuse_dtensor_parameters(module: nn.Module) -> None:
    if takes_dtensors(module):
        raise TypeError(
            f"{type(module).__name__} needs plain parameters while it runs, as under DDP or "
            "fully_shard, got DTensors"
        )
