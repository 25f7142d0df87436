"""diffusers' hooks on a model whose ranks each hold a shard of the tokens.

Most hooks treat each token alone, and need nothing. The others are refused or put right here.
They are known by the names of their classes, since guiders register them under names of their own.
"""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from seqfuse.comm.collectives import all_reduce

SKIPPING = "which skips blocks by what it sees in the tokens, so ranks would skip different ones"
REFUSED = {
    "FBCHeadBlockHook": f"FirstBlockCache, {SKIPPING}",
    "SeaCacheLeaderBlockHook": f"SeaCache, {SKIPPING}",
    "ContextParallelSplitHook": "diffusers' enable_parallelism, which splits the tokens too",
}
REFUSED_ON_SHARDS = {
    "SmoothedEnergyGuidanceHook": "SmoothedEnergyGuidanceHook, which blurs queries across tokens",
}
REFUSED_ON_TEMPORAL_BLOCKS = {
    "MagCacheBlockHook": "MagCache, which subtracts a spatial block's tokens from a temporal one's",
}
TEMPORAL_BLOCKS = "temporal_transformer_blocks."  # their sequences are whole on every rank


def unsupported_feature(name: str, module: nn.Module) -> str | None:
    """The feature of diffusers, if any, that is enabled on `module` and is wrong on a shard."""
    if getattr(module, "_parallel_config", None) is not None:
        return REFUSED["ContextParallelSplitHook"]
    here = REFUSED_ON_TEMPORAL_BLOCKS if name.startswith(TEMPORAL_BLOCKS) else REFUSED_ON_SHARDS
    for hook in _hooks(module):
        for kind in type(hook).__mro__:
            if reason := REFUSED.get(kind.__name__, here.get(kind.__name__)):
                return reason
    return None


def calibrate_over_all_tokens(model: nn.Module, group: str) -> None:
    """Make MagCache's calibration, if the model has it, average over the tokens of all ranks."""
    for module in model.modules():
        for hook in _hooks(module):
            if hasattr(hook, "_perform_calibration_step") and hook.config.calibrate:
                hook._perform_calibration_step = functools.partial(_calibration_step, hook, group)


def _calibration_step(hook: Any, group: str, state: Any, residual: Tensor) -> None:
    """Run one step of MagCache's calibration, and average its result over all ranks' tokens.

    diffusers' step notes the mean of a ratio over this rank's tokens, or NaN without any.
    """
    type(hook)._perform_calibration_step(hook, state, residual)
    tokens = residual.shape[:-1].numel()
    own = [state.calibration_ratios[-1] * tokens if tokens else 0.0, tokens]
    sums = all_reduce(torch.tensor(own, dtype=torch.float64, device=residual.device), group)
    state.calibration_ratios[-1] = (sums[0] / sums[1]).item()


def allow_layer_skipping(processors: Mapping[type, type]) -> None:
    """Register our processors with `apply_layer_skip`, as the ones that they replace.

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

    The hook intercepts torch's `scaled_dot_product_attention`, which our processors never call.
    """
    modes = torch.overrides._get_current_function_mode_stack()
    return any(type(mode).__name__ == "AttentionScoreSkipFunctionMode" for mode in modes)


def _hooks(module: nn.Module) -> list[Any]:
    registry = getattr(module, "_diffusers_hook", None)
    return [] if registry is None else list(registry.hooks.values())
