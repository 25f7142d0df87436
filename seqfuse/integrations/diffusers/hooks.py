"""diffusers' hooks on a model whose ranks each hold a shard of the tokens.

Most hooks treat each token alone, and need nothing. The others are refused or put right here.
They are known by the names of their classes, since guiders register them under names of their own.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from seqfuse.comm.agreement import exchange_sizes
from seqfuse.comm.collectives import all_reduce
from seqfuse.core.torch_internals import never_compiled

Mean = Callable[[Tensor], Tensor]  # over the samples and all ranks' tokens of `[B, tokens, ...]`

CONTEXT_PARALLEL = "diffusers' enable_parallelism, which shares the model out too"
MIXING = "which subtracts a spatial block's tokens from a temporal one's"
REFUSED_ON_SHARDS = {
    "ContextParallelSplitHook": CONTEXT_PARALLEL,
    "SmoothedEnergyGuidanceHook": "SmoothedEnergyGuidanceHook, which blurs queries across tokens",
}
REFUSED_ON_TEMPORAL_BLOCKS = {
    "MagCacheBlockHook": f"MagCache, {MIXING}",
    "FBCBlockHook": f"FirstBlockCache, {MIXING}",
    "SeaCacheBlockHook": f"SeaCache, {MIXING}",
}
TEMPORAL_BLOCKS = "temporal_transformer_blocks."  # their sequences are whole on every rank
FIRST_BLOCK, CALIBRATION, GATE = DECISIONS = (
    "_should_compute_remaining_blocks",
    "_perform_calibration_step",
    "resolve_gate",
)


def refuse_unsupported(model: nn.Module, is_parallel: bool) -> None:
    """Raise if a feature of diffusers is enabled that would be wrong on a shard."""
    for name, module in model.named_modules():
        reason = None if module.__dict__.get("_parallel_config") is None else CONTEXT_PARALLEL
        here = REFUSED_ON_TEMPORAL_BLOCKS if name.startswith(TEMPORAL_BLOCKS) else REFUSED_ON_SHARDS
        for hook in _hooks(module) if is_parallel else ():
            for kind in type(hook).__mro__:
                reason = reason or here.get(kind.__name__)
        if reason is not None:
            raise TypeError(f"seqfuse cannot run a {type(model).__name__} that uses {reason}")


def decide_together(block: nn.Module, mean: Mean, group: str) -> None:
    """Make the caches that look at the tokens see all ranks', and so skip the same steps."""
    for hook in _hooks(block):
        if hasattr(hook, FIRST_BLOCK):
            setattr(hook, FIRST_BLOCK, functools.partial(_has_changed, hook, mean))
        elif hasattr(hook, CALIBRATION) and hook.config.calibrate:
            setattr(hook, CALIBRATION, functools.partial(_calibration_step, mean))
        elif hasattr(state := getattr(hook, "shared_state", None), GATE):
            setattr(state, GATE, functools.partial(_first_ranks_gate, state, group))


def decide_alone(module: nn.Module) -> None:
    """Undo `decide_together`."""
    for hook in _hooks(module):
        for holder in (hook, getattr(hook, "shared_state", hook)):
            for name in DECISIONS:
                vars(holder).pop(name, None)


def mean_over_ranks(group: str, own: Tensor) -> Tensor:
    """A `Mean` for shards of any size."""
    count = own.new_full((1,), own.shape[0] * own.shape[1], dtype=torch.float64)
    sums = all_reduce(torch.cat([own.double().sum((0, 1)).flatten(), count]), group)
    return (sums[:-1] / sums[-1]).view(own.shape[2:]).to(own.dtype)


@never_compiled
def _has_changed(hook: Any, mean: Mean, residual: Tensor) -> bool:
    """Whether the first block's residual is further from the last one than the cache allows."""
    last = hook.state_manager.get_state().head_block_residual
    if last is None:
        return True
    by_token = [each.detach().abs().float().mean(-1) for each in (residual - last, last)]
    change, size = mean(torch.stack(by_token, -1)).to(residual.dtype)
    return (change / size).item() > hook.threshold


def _calibration_step(mean: Mean, state: Any, residual: Tensor) -> None:
    """Note for MagCache how much longer a token's residual is than in the last step."""
    ratio = 1.0
    if state.previous_residual is not None:
        now, last = (each.float().norm(dim=-1) for each in (residual, state.previous_residual))
        ratio = mean(now / (last + 1e-8)).item()
    state.calibration_ratios.append(ratio)


def _first_ranks_gate(state: Any, group: str, *arguments: Any) -> bool:
    """SeaCache decides from the whole latents, but the ranks' may differ."""
    own = type(state).resolve_gate(state, *arguments)
    return bool(exchange_sizes(group, (int(own),), {})[0][0])


def allow_layer_skipping(processors: Mapping[type, type]) -> None:
    """Register an adapter's processors with `apply_layer_skip`, as the ones that they replace.

    It looks processors up by class.
    """
    from diffusers.hooks._helpers import AttentionProcessorRegistry

    for theirs, ours in processors.items():
        try:
            metadata = AttentionProcessorRegistry.get(theirs)
        except ValueError:  # diffusers cannot skip this one on one device either
            continue
        AttentionProcessorRegistry.register(ours, metadata)


def skipping_scores() -> bool:
    """Whether a hook wants self-attention to return v, as for perturbed-attention guidance.

    The hook intercepts torch's `scaled_dot_product_attention`, which our layers never call.
    """
    modes = torch.overrides._get_current_function_mode_stack()
    return any(type(mode).__name__ == "AttentionScoreSkipFunctionMode" for mode in modes)


def _hooks(module: nn.Module) -> list[Any]:
    registry = module.__dict__.get("_diffusers_hook")
    return [] if registry is None else list(registry.hooks.values())
