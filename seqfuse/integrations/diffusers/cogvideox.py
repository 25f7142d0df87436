"""CogVideoX 1.0 and 1.5: joint attention over text, which every rank holds, and video."""

from typing import Any

import torch
from diffusers.models.attention_processor import (
    CogVideoXAttnProcessor2_0,
    FusedCogVideoXAttnProcessor2_0,
)
from diffusers.models.transformers.cogvideox_transformer_3d import CogVideoXTransformer3DModel
from torch import Tensor, nn

from seqfuse.comm.group import SequenceParallel
from seqfuse.integrations.diffusers.adapter import Adapter, Inputs, Parts
from seqfuse.integrations.diffusers.processor import as_bias, normalized, project, project_out
from seqfuse.integrations.diffusers.shards import Shards
from seqfuse.layout.rope import Rope


class CogVideoXProcessor:
    """The attention processor that runs CogVideoX's joint attention on a shard.

    The layer passes on only the arguments that are named here, so `Shards` borrows a name.
    """

    packed = False

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        attention_mask: Tensor | None,
        image_rotary_emb: Shards,
    ) -> tuple[Tensor, Tensor]:
        shards, text = image_rotary_emb, encoder_hidden_states.shape[1]
        x = torch.cat([encoder_hidden_states, hidden_states], 1)
        q, k, v = normalized(attn, *project(attn, x, None, self.packed))
        bias = as_bias(attn, attention_mask, x, text + shards.tokens)
        y = project_out(attn, shards.attend(q, k, v, bias, front=text))
        return y[:, text:], y[:, :text]


class FusedCogVideoXProcessor(CogVideoXProcessor):
    packed = True


def shard(model: Any, parallel: SequenceParallel, inputs: Inputs) -> Parts:
    video, text = inputs["hidden_states"], inputs["encoder_hidden_states"].shape[1]
    _, frames, _, height, width = video.shape
    patch, depth = model.config.patch_size, model.config.patch_size_t or 1
    rope = None
    if inputs["image_rotary_emb"] is not None:
        cos, sin = (table.to(video.device)[:, None] for table in inputs["image_rotary_emb"])
        before = (0, 0, 0, 0, text, 0)  # text turns by an angle of 0
        rope = Rope(nn.functional.pad(cos, before, value=1.0), nn.functional.pad(sin, before))
    shards = Shards((frames // depth) * (height // patch) * (width // patch), parallel, rope)
    inputs["image_rotary_emb"] = shards

    def embed(*text_and_video: Tensor) -> Tensor:
        tokens = model.patch_embed(*text_and_video)
        return torch.cat([tokens[:, :text], shards.own(tokens[:, text:])], 1)

    return {"patch_embed": embed, "proj_out": lambda x: shards.gather(model.proj_out(x))}


ADAPTER = Adapter(
    CogVideoXTransformer3DModel,
    {
        CogVideoXAttnProcessor2_0: CogVideoXProcessor,
        FusedCogVideoXAttnProcessor2_0: FusedCogVideoXProcessor,
    },
    shard,
)
