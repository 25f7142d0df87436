"""Self-attention over a module's children: fused where that is safe, else by calling them.

Reading `.weight` through a LoRA wrapper, or past a hook, would silently drop what it does.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from seqfuse.comm.agreement import raising_together
from seqfuse.comm.spread import is_dtensor, is_replica
from seqfuse.nn.norm import RMSNorm
from seqfuse.ops import api, checks
from seqfuse.ops.records import replaced

LINEARS = (nn.Linear, NonDynamicallyQuantizableLinear)


class Children(NamedTuple):
    qkv: nn.Module
    q_norm: nn.Module
    k_norm: nn.Module
    proj: nn.Module


def is_plain(module: nn.Module, kinds: tuple[type, ...] = LINEARS, replicas: bool = False) -> bool:
    """Whether calling `module` does only what its class, one of `kinds`, says.

    With `replicas`, its weight may be a replicated DTensor.
    """
    if type(module) not in kinds or "forward" in module.__dict__ or _hooked(module):
        return False
    weight = getattr(module, "weight", None)
    return weight is None or is_ordinary(weight) or (replicas and is_replica(weight))


def has_hooks(module: nn.Module) -> bool:
    """Of its own."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def _hooked(module: nn.Module) -> bool:
    return bool(
        has_hooks(module)
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def is_ordinary(weight: Tensor) -> bool:
    """Not quantised, sharded or otherwise wrapped. Tracing swaps in subclasses of its own."""
    tracing = ("FakeTensor", "FunctionalTensor")
    return type(weight) in (nn.Parameter, Tensor) or type(weight).__name__ in tracing


def takes_dtensors(module: nn.Module) -> bool:
    return any(is_dtensor(parameter) for parameter in module.parameters())


def refuse_dtensor_parameters(module: nn.Module) -> None:
    if takes_dtensors(module):
        raise TypeError(
            f"{type(module).__name__} needs plain parameters while it runs, as under DDP or "
            "fully_shard, got DTensors"
        )


def self_attention(
    children: Children,
    x: Tensor,
    width: int,
    heads: int,
    request: api.Request,
    rotate: Callable[[Tensor], Tensor] | None = None,
    rotate_first: bool = False,
) -> Tensor:
    """The layer on `x[B, *grid, width]`.

    Args:
        rotate: turns this rank's q or k `[B, *grid, heads, D]`, where tables in `request` cannot.
        rotate_first: do so before the norm.
    """
    qkv, q_norm, k_norm, proj = children
    if is_dtensor(x) and not takes_dtensors(qkv):
        spread, request = api.unwrap("x", x, x.dim() - 1, request)
        local = spread.local("x", x)
        return spread.wrap(
            self_attention(children, local, width, heads, request, rotate, rotate_first)
        )
    with raising_together(request.peers):
        if not is_dtensor(x):  # otherwise the op or the children check it
            checks.tokens("x", x, width)
        if rotate is None and fusable(children, replicas=is_dtensor(x)):
            fused = True
        else:
            fused, (q, k, v) = False, _project(children, x, heads, rotate, rotate_first)
    if not fused:
        y: Tensor = proj(api.attend(q, k, v, request)[0].flatten(-2))
        return y
    assert isinstance(qkv, nn.Linear) and isinstance(proj, nn.Linear)
    if isinstance(q_norm, RMSNorm) and isinstance(k_norm, RMSNorm):
        request = replaced(
            request, q_norm_weight=q_norm.weight, k_norm_weight=k_norm.weight, norm_eps=q_norm.eps
        )
    return api.attend_block(x, (qkv.weight, qkv.bias), (proj.weight, proj.bias), heads, request)


def fusable(children: Children, replicas: bool = False) -> bool:
    qkv, q_norm, k_norm, proj = children
    if not (is_plain(qkv, LINEARS, replicas) and is_plain(proj, LINEARS, replicas)):
        return False
    if is_plain(q_norm, (RMSNorm,), replicas) and is_plain(k_norm, (RMSNorm,), replicas):
        return bool(q_norm.eps == k_norm.eps)
    return is_plain(q_norm, (nn.Identity,)) and is_plain(k_norm, (nn.Identity,))


def _project(
    children: Children,
    x: Tensor,
    heads: int,
    rotate: Callable[[Tensor], Tensor] | None,
    rotate_first: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    packed = children.qkv(x)
    q, k, v = torch.unflatten(packed, -1, (3, heads, packed.shape[-1] // (3 * heads))).unbind(-3)
    if rotate is not None and rotate_first:
        q, k = rotate(q), rotate(k)
    q, k = children.q_norm(q), children.k_norm(k)
    if rotate is not None and not rotate_first:
        q, k = rotate(q), rotate(k)
    return q.to(v.dtype), k.to(v.dtype), v
