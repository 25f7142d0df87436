"""What `TensorParallelAttention` takes. Anything that it would compute differently is refused."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from seqfuse.core import checks
from seqfuse.core.torch_internals import has_hooks
from seqfuse.ops import attention_checks
from seqfuse.tensor_parallel.sharded_parameters import check_linear


class Classes(NamedTuple):
    attention: type[nn.Module]
    processor: type
    legacy_processor: type


def diffusers_classes() -> Classes:
    try:
        from diffusers.models import attention_processor as stock
    except ImportError as error:
        raise ImportError("this needs diffusers: pip install 'seqfuse[diffusers]'") from error
    return Classes(stock.Attention, stock.AttnProcessor2_0, stock.AttnProcessor)


def supported(module: Any, kinds: Classes) -> Any:
    """Raise unless the module is one that `TensorParallelAttention` computes exactly.

    It is checked on each call too, since adapters and processors can be set at any time.
    """
    if getattr(type(module), "forward", None) is not kinds.attention.forward:
        raise TypeError(
            "module must be a diffusers.models.attention_processor.Attention with that class's "
            f"forward, got {type(module).__name__}"
        )
    if (hook := _dropped_hook(module)) is not None:
        raise TypeError(
            f"module has {hook}, which would be lost, since its forward is not called: "
            "hook the wrapper in its place"
        )
    for name in ("only_cross_attention", "pre_only", "is_causal"):
        if getattr(module, name):
            raise ValueError(f"an Attention with {name}=True is not supported")
    for name in ("added_kv_proj_dim", "context_pre_only"):
        if getattr(module, name) is not None:
            raise ValueError(f"an Attention with {name}={getattr(module, name)} is not supported")
    if module.fused_projections:
        raise ValueError(
            "fused projections are not supported: call the model's unfuse_qkv_projections(), and "
            "set the module's fused_projections to False"
        )
    if type(module.processor) not in (kinds.processor, kinds.legacy_processor):
        raise ValueError(
            f"the processor {type(module.processor).__name__} is not supported: only "
            "AttnProcessor2_0 and AttnProcessor are"
        )
    for name in ("to_q", "to_k", "to_v"):
        check_linear(name, getattr(module, name), called=True)
    check_linear("to_out.0", module.to_out[0])
    return module


def _dropped_hook(module: Any) -> str | None:
    registry = getattr(module, "_diffusers_hook", None)
    if registry is not None and registry.hooks:
        return f"diffusers' {', '.join(type(hook).__name__ for hook in registry.hooks.values())}"
    # Removing a hook leaves the class's forward on the instance.
    if "forward" in vars(module) and module.forward != type(module).forward.__get__(module):
        return "a replaced forward"
    return "a hook" if has_hooks(module) else None


def head_size(module: Any) -> int:
    """The head size of a module that is about to be sharded. Raises unless it can be."""
    if getattr(module, "seqfuse_sharded", False):
        raise ValueError("module is already sharded: wrap it only once")
    size = checks.head_size("the width of to_q", module.to_q.out_features, module.heads)
    if module.to_k.out_features != module.to_q.out_features:
        raise ValueError(
            f"kv_heads must equal heads = {module.heads}, got {module.to_k.out_features // size}"
        )
    for name in ("norm_q", "norm_k"):
        norm = getattr(module, name)
        if norm is not None and any(p.shape != (size,) for p in norm.parameters()):
            raise ValueError(
                f"{name} normalises across heads (a qk_norm of *_across_heads), which is not "
                f"supported: it must act on the {size} channels of one head"
            )
    return size


def inputs(module: Any, x: Tensor, context: Tensor | None, keywords: Mapping[str, object]) -> None:
    for name, value in keywords.items():
        if name != "temb" and value is not None:
            raise ValueError(f"the keyword {name} is not supported: only temb is read")
    checks.tensor("hidden_states", x)
    width, context_width = module.to_q.in_features, module.to_k.in_features
    if x.dim() not in (3, 4) or x.shape[2 if x.dim() == 3 else 1] != width:
        raise ValueError(
            f"hidden_states must be [B, N, {width}] or [B, {width}, H, W], got {tuple(x.shape)}"
        )
    if module.spatial_norm is not None and (x.dim() != 4 or keywords.get("temb") is None):
        raise ValueError("a spatial_norm needs temb, and hidden_states as [B, C, H, W]")
    if context is None:
        if context_width != width:
            raise ValueError(f"encoder_hidden_states [B, L, {context_width}] must be given")
        return
    checks.tensor("encoder_hidden_states", context, x, same_dtype=False)
    if context.dim() != 3 or context.shape[0] != x.shape[0] or context.shape[2] != context_width:
        raise ValueError(
            f"encoder_hidden_states must be [{x.shape[0]}, L, {context_width}], got "
            f"{tuple(context.shape)}"
        )


def mask(given: Tensor | None, scores: tuple[int, int, int, int], like: Tensor) -> Tensor | None:
    """`given` with four axes, which broadcast to `scores`: `[B, heads, N, L]`."""
    if given is None:
        return None
    samples, heads, queries, keys = scores
    try:
        attention_checks.bias(given, like)
    except (TypeError, ValueError) as error:
        raise type(error)(f"attention_mask: {error}") from None
    value = given[(None,) * (4 - given.dim())]
    if given.dim() in (2, 3):
        value = given if given.dim() == 3 else given[:, None]
        per_head = value.shape[0] == samples * heads
        value = value.unflatten(0, (samples, heads)) if per_head else value[:, None]
    if value.shape[3] != keys or any(value.shape[i] not in (1, scores[i]) for i in range(3)):
        raise ValueError(
            f"attention_mask must be [{samples} or {samples * heads}, 1 or {queries}, {keys}], got "
            f"{tuple(given.shape)}"
        )
    return value
