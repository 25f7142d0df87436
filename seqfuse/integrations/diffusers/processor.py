"""The processor that an `Adapter` puts in place of diffusers' plain one."""

from typing import Any

import torch
from torch import Tensor, nn

from seqfuse.integrations.diffusers import fused
from seqfuse.integrations.diffusers.hooks import skipping_scores
from seqfuse.integrations.diffusers.shards import UNFUSED, Shards
from seqfuse.ops import api


class Processor:
    """Takes the place of `AttnProcessor2_0` on `[B, tokens, C]`.

    With `shards`, the tokens are this rank's. Text is whole on every rank, so attending to it
    sends nothing. Tokens beyond `shards.size` are filler, which nothing attends to.
    """

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        shards: Shards | None = None,
    ) -> Tensor:
        _refuse_extras(attn)
        x = hidden_states if shards is None else hidden_states[:, : shards.size]
        if encoder_hidden_states is not None:
            y = _to_text(attn, x, encoder_hidden_states, attention_mask, shards)
        elif skipping_scores():
            y = project_out(attn, attn.to_v(x))
        elif attention_mask is not None:
            y = _masked(attn, x, attention_mask, shards)
        else:
            y = _within_rows(attn, x, shards)
        filler = hidden_states.shape[1] - x.shape[1]
        return nn.functional.pad(y, (0, 0, 0, filler)) if filler else y


def _to_text(
    attn: Any, x: Tensor, text: Tensor, mask: Tensor | None, shards: Shards | None
) -> Tensor:
    bias = as_bias(attn, mask, x, text.shape[1])
    if bias is not None and shards is not None and bias.shape[2] > 1:
        bias = shards.own(bias, 2)
    return project_out(attn, attend(*project(attn, x, text), bias))


def _masked(attn: Any, x: Tensor, mask: Tensor, shards: Shards | None) -> Tensor:
    q, k, v = project(attn, x)
    if shards is None:
        return project_out(attn, attend(q, k, v, as_bias(attn, mask, x, x.shape[1])))
    return project_out(attn, shards.attend(q, k, v, as_bias(attn, mask, x, shards.tokens)))


def _within_rows(attn: Any, x: Tensor, shards: Shards | None) -> Tensor:
    request = api.Request()
    if shards is not None:
        request = api.Request(rope=shards.rope, parallel=shards.parallel, shard_sizes=shards.sizes)
    return fused.within_rows(attn, x, request)


def project(attn: Any, x: Tensor, text: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v as `[B, tokens, heads, D]`, after the layer's norms and all in v's dtype."""
    source = x if text is None else text
    flat = attn.to_q(x), attn.to_k(source), attn.to_v(source)
    q, k, v = (torch.unflatten(each, -1, (attn.heads, -1)) for each in flat)
    q = q if attn.norm_q is None else attn.norm_q(q)
    k = k if attn.norm_k is None else attn.norm_k(k)
    return q.to(v.dtype), k.to(v.dtype), v


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
    """Attention to keys that this rank holds."""
    return api.attend(q, k, v, api.Request(bias=bias, unfused=UNFUSED))[0]


def project_out(attn: Any, attended: Tensor) -> Tensor:
    linear, dropout = attn.to_out
    return dropout(linear(attended.flatten(2)))


def as_bias(attn: Any, mask: Tensor | None, x: Tensor, keys: int) -> Tensor | None:
    """A mask in any form that the layer takes, as `[B, heads, queries or 1, keys]`."""
    if mask is None:
        return None
    mask = attn.prepare_attention_mask(mask, keys, x.shape[0])
    return mask.view(x.shape[0], attn.heads, -1, mask.shape[-1])


def _refuse_extras(attn: Any) -> None:
    for name in (*fused.EXTRAS, "norm_cross"):
        if getattr(attn, name, None):
            raise TypeError(f"seqfuse's Processor does not support an attention layer with {name}")
    if attn.rescale_output_factor != 1:
        raise TypeError("seqfuse's Processor does not support a rescale_output_factor")
