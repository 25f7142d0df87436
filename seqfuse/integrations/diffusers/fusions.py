"""The families whose attention layer is one of ours, with their rotary tables and masks."""

from typing import Any

import torch
from torch import Tensor

from seqfuse.integrations.diffusers.plan import Fusion
from seqfuse.layout.rope import Rope


def _as_given(tables: Any, head_dim: int) -> Rope:
    """From cosines and sines `[1, L, 1, D]`."""
    return Rope(*tables)


def _by_token(tables: Any, head_dim: int) -> Rope:
    """From cosines and sines `[L, D]`."""
    return Rope(tables[0][:, None], tables[1][:, None])


def _by_head(tables: Any, head_dim: int) -> Rope:
    """From cosines and sines `[B, L, heads·D]`, or `[B, heads, L, D/2]` that pair the halves."""
    if tables[0].dim() == 3:
        cos, sin = (table.unflatten(-1, (-1, head_dim)) for table in tables)
        return Rope(cos, sin)
    cos, sin = (table.transpose(1, 2).repeat(1, 1, 1, 2) for table in tables)
    return Rope(cos, sin, "halves")


def _from_complex(tables: Any, head_dim: int) -> Rope:
    """From the image's and the text's complex numbers `[L, D/2]`."""
    pairs = torch.cat([torch.view_as_real(table) for table in tables[::-1]])
    return _by_token(pairs.repeat_interleave(2, 1).unbind(-1), head_dim)


def _broadcast(mask: Tensor, x: Tensor, tokens: int) -> dict[str, Tensor]:
    """From a mask for `scaled_dot_product_attention`, or one of `[B, keys]`."""
    is_by_sample = mask.dim() == 2 and mask.shape[0] == x.shape[0]
    return {"bias": mask[:, None, None] if is_by_sample else mask}


def _heads_in_batch(mask: Tensor, x: Tensor, tokens: int) -> dict[str, Tensor]:
    """From `[B or B·heads, queries or 1, keys]`, or `[B, keys]`."""
    queries = 1 if mask.dim() == 2 else mask.shape[-2]
    return {"bias": mask.reshape(x.shape[0], -1, queries, mask.shape[-1])}


def _padding_last(mask: Tensor, x: Tensor, tokens: int) -> dict[str, Tensor]:
    """From a mask over all keys, in which the model has put all padding last."""
    return {"key_lengths": mask.flatten(1).sum(1)}


def _text_padding_last(mask: Tensor, x: Tensor, tokens: int) -> dict[str, Tensor]:
    """The same from a mask over the text."""
    return {"key_lengths": mask.sum(1) + tokens}


def _text_first(mask: Tensor, x: Tensor, tokens: int) -> dict[str, Tensor]:
    """From a mask over the text, which comes first."""
    return {"bias": torch.cat([mask, mask.new_ones((mask.shape[0], tokens))], 1)[:, None, None]}


def _unread(mask: Tensor, x: Tensor, tokens: int) -> dict[str, Tensor]:
    """For a processor that takes a mask and never reads it."""
    return {}


WAN = Fusion(
    ("WanAttnProcessor", "SkyReelsV2AttnProcessor"),
    _broadcast,
    _as_given,
    packs=True,
    across_heads=True,
)
LTX = Fusion(
    ("LTXVideoAttnProcessor", "LTX2AudioVideoAttnProcessor"),
    _heads_in_batch,
    _by_head,
    across_heads=True,
)
FLUX = Fusion(
    (
        "FluxAttnProcessor",
        "Flux2AttnProcessor",
        "Flux2ParallelSelfAttnProcessor",
        "BriaAttnProcessor",
        "LongCatImageAttnProcessor",
        "OvisImageAttnProcessor",
        "PAN2AttnProcessor",
    ),
    _broadcast,
    _by_token,
    packs=True,
)
HUNYUAN_VIDEO = Fusion(("HunyuanVideoAttnProcessor2_0",), _padding_last, _by_token)
HUNYUAN_VIDEO_15 = Fusion(("HunyuanVideo15AttnProcessor2_0",), _text_padding_last, _by_token)
HUNYUAN_IMAGE = Fusion(("HunyuanImageAttnProcessor",), _broadcast, _by_token)
QWEN_IMAGE = Fusion(
    ("QwenDoubleStreamAttnProcessor2_0",), _text_first, _from_complex, "encoder_hidden_states_mask"
)
COGVIDEOX = Fusion(
    ("CogVideoXAttnProcessor2_0", "FusedCogVideoXAttnProcessor2_0"), _heads_in_batch, _by_token
)
SD3 = Fusion(("JointAttnProcessor2_0",), _unread)
PLAIN = Fusion(("AttnProcessor2_0",), _heads_in_batch)
