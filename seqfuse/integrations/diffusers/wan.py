"""Wan 2.1 and 2.2: full attention over the video, then cross attention to text and an image."""

from typing import Any

from diffusers.models.transformers.transformer_wan import WanAttnProcessor, WanTransformer3DModel
from torch import Tensor

from seqfuse.comm.group import SequenceParallel
from seqfuse.integrations.diffusers.adapter import Adapter, Inputs, Parts
from seqfuse.integrations.diffusers.processor import attend, by_head, project, project_out
from seqfuse.integrations.diffusers.shards import Shards
from seqfuse.layout.rope import Rope

TEXT_TOKENS = 512  # image-to-video models take what comes before these for the image


class WanProcessor:
    """The attention processor that runs Wan's self- and cross attention on a shard.

    Wan normalises q and k across all heads, so that happens before the heads are shared out.
    """

    def __call__(
        self,
        attn: Any,
        x: Tensor,
        context: Tensor | None,
        mask: Tensor | None,
        shards: Shards | None,
    ) -> Tensor:
        image = None
        if context is not None and attn.add_k_proj is not None:
            boundary = context.shape[1] - TEXT_TOKENS
            image, context = context[:, :boundary], context[:, boundary:]
        q, k, v = project(attn, x, context, attn.fused_projections)
        q, k, v = by_head(attn, attn.norm_q(q), attn.norm_k(k), v)
        attended = attend(q, k, v, mask) if shards is None else shards.attend(q, k, v, mask)
        if image is not None:
            if attn.fused_projections:
                k, v = attn.to_added_kv(image).chunk(2, -1)
            else:
                k, v = attn.add_k_proj(image), attn.add_v_proj(image)
            attended = attended + attend(*by_head(attn, q.flatten(2), attn.norm_added_k(k), v))
        return project_out(attn, attended)


def shard(model: Any, parallel: SequenceParallel, inputs: Inputs) -> Parts:
    rope = Rope(*model.rope(inputs["hidden_states"]))
    shards = Shards(rope.cos.shape[1], parallel, rope)
    parts: Parts = {
        "rope": lambda _: shards,  # the blocks hand this to their self-attention
        "patch_embedding": lambda video: shards.own(model.patch_embedding(video).flatten(2), 2),
        "proj_out": lambda x: shards.gather(model.proj_out(x)),
    }
    timestep = inputs["timestep"]
    if timestep.dim() == 2 and timestep.shape[1] != 1:
        if timestep.shape[1] != shards.tokens:
            raise ValueError(
                f"timestep must be [B] or [B, {shards.tokens}], one for each token, "
                f"got shape {tuple(timestep.shape)}"
            )
        own = inputs["timestep"] = shards.own(timestep)

        def embed(flat: Tensor, *context: Tensor | None, timestep_seq_len: int) -> tuple[Any, ...]:
            """Embed the timesteps and the context for this rank's tokens.

            The embedder could not tell the number of samples from an empty shard.
            """
            time, modulation, *rest = model.condition_embedder(flat, *context)
            return time.unflatten(0, own.shape), modulation.unflatten(0, own.shape), *rest

        parts["condition_embedder"] = embed
    return parts


ADAPTER = Adapter(WanTransformer3DModel, {WanAttnProcessor: WanProcessor}, shard)
