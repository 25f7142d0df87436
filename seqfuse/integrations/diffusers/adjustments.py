"""What some models need before each forward, besides what their plans can say."""

import functools
import math
from typing import Any

from torch import Tensor, nn

from seqfuse.integrations.diffusers import grids
from seqfuse.integrations.diffusers.plan import Parts
from seqfuse.integrations.diffusers.run import Run, StandIn
from seqfuse.integrations.diffusers.split import Split
from seqfuse.integrations.inputs import Inputs
from seqfuse.layout.sparse.boxes import ChunkCausal


def wan_animate(run: Run, inputs: Inputs) -> Parts:
    """The face adapters attend frame by frame, so a shard is padded to whole frames for them."""
    adapters: Any = run.model.face_adapter
    return {"face_adapter": [functools.partial(_on_whole_frames, run, each) for each in adapters]}


def _on_whole_frames(run: Run, adapter: nn.Module, x: Tensor, faces: Tensor) -> Tensor:
    split = run.split
    assert split is not None
    if split.tokens % faces.shape[1]:
        raise ValueError(f"{faces.shape[1]} frames of faces do not divide {split.tokens} tokens")
    frame, end = split.tokens // faces.shape[1], split.start + split.held
    before, after = split.start % frame, -end % frame
    own_faces = faces[:, split.start // frame : (end + after) // frame]
    y = adapter(nn.functional.pad(x, (0, 0, before, after)), own_faces)
    return y[:, before : before + split.held]


def skyreels(run: Run, inputs: Inputs) -> Parts:
    """Diffusion forcing modulates all tokens after the blocks, and may be causal over frames."""
    if inputs["enable_diffusion_forcing"]:
        run.gather = ()
    config: Any = run.model.config
    strategy = "auto" if run.parallel is None else run.parallel.strategy
    if config.num_frame_per_block <= 1 or run.pattern is not None or "ring" in strategy:
        return {}
    # A pattern takes the place of the model's mask, which has an entry for each pair of tokens.
    run.pattern, run.layers = ChunkCausal(config.num_frame_per_block), None
    return {"config": StandIn(config, {"num_frame_per_block": 1})}


def ltx2(run: Run, inputs: Inputs) -> Parts:
    """The audio's timesteps are by default the video's, which are about to be cut."""
    if inputs["audio_timestep"] is None:
        inputs["audio_timestep"] = inputs["timestep"]
    return {}


def allegro(run: Run, inputs: Inputs) -> Parts:
    """Its blocks squeeze the token axis away where that has one entry."""
    sizes = Split(math.prod(grids.patches(run.model, inputs)), run.parallel, True).sizes
    if min(sizes) < 2:
        raise ValueError(f"Allegro needs two tokens on each rank, but the shards are {sizes}")
    return {}
