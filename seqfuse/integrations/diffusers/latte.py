"""Latte: spatial and temporal blocks in turn.

The ranks share out the patches of a frame, of which there are far more than frames. So temporal
and cross attention send nothing.
"""

from typing import Any

from diffusers.models.attention_processor import AttnProcessor2_0
from diffusers.models.transformers.latte_transformer_3d import LatteTransformer3DModel
from torch import Tensor, nn

from seqfuse.comm.group import SequenceParallel
from seqfuse.integrations.diffusers.adapter import Adapter, Inputs, Parts
from seqfuse.integrations.diffusers.processor import Processor
from seqfuse.integrations.diffusers.shards import Shards


class _Spatial:
    """Calls a block on `[B·frames, patches, C]`, and tells its attention about the shards."""

    def __init__(self, block: nn.Module, shards: Shards) -> None:
        self.block, self.shards = block, shards

    def __call__(self, *arguments: Any) -> Tensor:
        *before, _, labels = arguments
        return self.block(*before, {"shards": self.shards}, labels)


class _Temporal:
    """Calls a block on `[B·patches, frames, C]`, with the timesteps of this rank's patches."""

    def __init__(self, block: nn.Module, samples: int) -> None:
        self.block, self.samples = block, samples

    def __call__(self, x: Tensor, *arguments: Any) -> Tensor:
        *before, timestep, options, labels = arguments
        by_sample = timestep.unflatten(0, (self.samples, -1))  # a sample's rows are all equal
        timestep = by_sample[:, : x.shape[0] // self.samples].flatten(0, 1)
        return self.block(x, *before, timestep, options, labels)


def shard(model: Any, parallel: SequenceParallel, inputs: Inputs) -> Parts:
    samples, _, _, height, width = inputs["hidden_states"].shape
    patch = model.config.patch_size
    shards = Shards((height // patch) * (width // patch), parallel)

    def embed(frames: Tensor) -> Tensor:
        """Embed this rank's patches.

        Latte cannot reshape an empty shard, so that gets one patch of filler.
        """
        own = shards.own(model.pos_embed(frames))
        return own if shards.size else nn.functional.pad(own, (0, 0, 0, 1))

    return {
        "pos_embed": embed,
        "transformer_blocks": [_Spatial(block, shards) for block in model.transformer_blocks],
        "temporal_transformer_blocks": [
            _Temporal(block, samples) for block in model.temporal_transformer_blocks
        ],
        "proj_out": lambda x: shards.gather(model.proj_out(x)[:, : shards.size]),
    }


ADAPTER = Adapter(LatteTransformer3DModel, {AttnProcessor2_0: Processor}, shard)
