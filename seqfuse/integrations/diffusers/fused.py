"""A whole diffusers attention layer as one of ours: projections, norm, RoPE and attention."""

from typing import Any

import torch
from torch import Tensor, nn

from seqfuse.comm.group import SequenceParallel
from seqfuse.core.records import replaced
from seqfuse.core.torch_internals import constant_when_compiled
from seqfuse.integrations import nested
from seqfuse.integrations.diffusers import attention_backend, hooks
from seqfuse.integrations.diffusers.carrier import Carrier
from seqfuse.integrations.diffusers.fusions import PLAIN
from seqfuse.integrations.diffusers.plan import Blocks, Fusion
from seqfuse.integrations.diffusers.split import Split
from seqfuse.integrations.inputs import Inputs
from seqfuse.layout.heads import HeadLayout
from seqfuse.layout.rope import Rope
from seqfuse.nn.children import Children
from seqfuse.nn.joint_attention import joint_attention
from seqfuse.nn.norm import NormChildren
from seqfuse.nn.self_attention import self_attention
from seqfuse.ops.request import Request

X, CONTEXT = "hidden_states", "encoder_hidden_states"
# What a layer may have, that some processors use and ours does not.
EXTRAS = "spatial_norm", "group_norm", "residual_connection", "to_gate_logits"
# For each stream: its three projections, their packed form, its norms, and its output projection.
OWN = ("to_q", "to_k", "to_v"), "to_qkv", ("norm_q", "norm_k"), "to_out"
ADDED = (
    ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_qkv",
    ("norm_added_q", "norm_added_k"),
    "to_add_out",
)
IDENTITY = nn.Identity()


def rope_of(blocks: Blocks, layer: Any, named: Inputs, tables: Any, split: Split) -> Rope | None:
    """The `tables` that a block gets among its arguments, over all tokens and the text."""
    if blocks.fusion is None or blocks.fusion.tables is None or tables is None:
        return None
    if any(table.requires_grad for table in nested.leaves(tables).values()):
        return None
    rope = blocks.fusion.tables(tables, _layout(layer).head_dim).to(named[blocks.stream].device)
    if named.get(CONTEXT) is None or rope.cos.dim() != 3 or len(rope.cos) != split.tokens:
        return rope
    around = (0, 0, 0, 0, *split.ends(named[CONTEXT].shape[1]))  # text turns by an angle of 0
    return Rope(nn.functional.pad(rope.cos, around, value=1.0), nn.functional.pad(rope.sin, around))


def reason_to_call_processor(layer: Any, carrier: Carrier, named: Inputs, name: str) -> str | None:
    """Why the layer's own processor must run, or None. `name` is the carrier's argument."""
    fusion, kind = carrier.blocks.fusion, type(layer.processor)
    if fusion is None or carrier.reads or _diffusers_name(kind) not in fusion.processors:
        return f"the processor {kind.__name__} calls the projections itself"
    if fusion.tables is not None and carrier.value is not None and carrier.rope is None:
        return "the rotary tables need a gradient"
    for argument, value in named.items():
        if value is not None and argument not in (X, CONTEXT, fusion.mask, name):
            return f"the layer is given {argument}"
    for extra in EXTRAS:
        if getattr(layer, extra, None) not in (None, False):
            return f"the layer has {extra}"
    if getattr(layer, "rescale_output_factor", 1) != 1:
        return "the layer has a rescale_output_factor"
    return "a hook skips the attention scores" if hooks.skipping_scores() else None


def attend(layer: Any, carrier: Carrier, named: Inputs) -> Tensor | tuple[Tensor, Tensor]:
    """What the layer's processor returns: the tokens' result, and the text's if it has text."""
    fusion, split = carrier.blocks.fusion, carrier.split
    assert fusion is not None
    x, context, mask = split.without_filler(named[X]), named.get(CONTEXT), named.get(fusion.mask)
    masks: Inputs = {} if mask is None else fusion.masks(mask, x, split.tokens)
    text = x.shape[1] - split.size if context is None else context.shape[1]
    request = carrier.sharded(Request(rope=carrier.rope, **masks), text)
    request = attention_backend.on_kernel(
        request, attention_backend.chosen(layer.processor), carrier
    )
    if getattr(layer, "to_qkv_mlp_proj", None) is not None:
        return split.with_filler(_beside_mlp(layer, x, request))

    if carrier.blocks.frames and mask is None and carrier.pattern is None:
        return split.with_filler(within_rows(layer, x, request))
    own, layout = _children(layer, fusion, OWN), _layout(layer)
    if context is None:
        y = self_attention(own, x, x.shape[-1], layout, request)
        return split.with_filler(_dropped_out(layer, y))
    if getattr(layer, "add_q_proj", None) is not None:
        both = own, _children(layer, fusion, ADDED)
        y, of_text = joint_attention(both, (x, context), layout, split.text_first, request)
        return split.with_filler(_dropped_out(layer, y)), of_text
    streams = [context, x] if split.text_first else [x, context]
    y = _dropped_out(
        layer, self_attention(own, torch.cat(streams, 1), x.shape[-1], layout, request)
    )
    first, second = y.split([stream.shape[1] for stream in streams], 1)
    y, of_text = (second, first) if split.text_first else (first, second)
    return split.with_filler(y), of_text


def within_rows(layer: Any, x: Tensor, request: Request) -> Tensor:
    """A plain layer's self-attention, in which a strategy may give whole rows of x to one rank.

    For that, each row becomes a window of one sample.
    """
    if (given := request.parallel) is not None:
        parallel = SequenceParallel(given.group, 2, given.strategy, given.chunks)
        request = replaced(request, parallel=parallel)
    children, request = _children(layer, PLAIN, OWN), replaced(request, window=(1, -1))
    y = self_attention(children, x[None], x.shape[-1], _layout(layer), request)
    return _dropped_out(layer, y.squeeze(0))


def _beside_mlp(layer: Any, x: Tensor, request: Request) -> Tensor:
    """Flux 2's single-stream layer, whose two projections are also those of the MLP."""
    projected, width = layer.to_qkv_mlp_proj(x), 3 * layer.inner_dim
    qkv, hidden = projected.split([width, projected.shape[-1] - width], -1)
    children = Children(IDENTITY, _norms(layer, OWN[2]), None, ("to_qkv_mlp_proj", "to_out"))
    attended = self_attention(children, qkv, width, _layout(layer), request)
    return layer.to_out(torch.cat([attended, layer.mlp_act_fn(hidden)], -1))


def _children(layer: Any, fusion: Fusion, names: tuple[Any, ...]) -> Children:
    separate, together, norm_names, last = names
    norms, out = _norms(layer, norm_names, fusion.across_heads), getattr(layer, last, None)
    if isinstance(out, nn.ModuleList):
        out, last = out[0], f"{last}.0"
    always_packs = _diffusers_name(type(layer.processor)).startswith("Fused")
    if always_packs or (fusion.packs and layer.fused_projections):
        return Children(getattr(layer, together), norms, out, (together, last))
    return Children(tuple(getattr(layer, name) for name in separate), norms, out, (*separate, last))


def _norms(layer: Any, names: tuple[str, str], across_heads: bool = False) -> NormChildren:
    q_norm, k_norm = (getattr(layer, name, None) for name in names)
    q_norm, k_norm = (IDENTITY if norm is None else norm for norm in (q_norm, k_norm))
    return NormChildren(q_norm, k_norm, across_heads, names)


def _dropped_out(layer: Any, y: Tensor) -> Tensor:
    for module in list(getattr(layer, "to_out", None) or ())[1:]:
        y = module(y)
    return y


def _layout(layer: Any) -> HeadLayout:
    return HeadLayout(layer.heads, layer.heads, layer.inner_dim // layer.heads)


@constant_when_compiled
def _diffusers_name(kind: type) -> str:
    """The class of diffusers whose `__call__` a processor runs; empty if it has its own."""
    call = kind.__call__
    is_theirs = getattr(call, "__module__", "").startswith("diffusers.models.")
    if not is_theirs or hasattr(call, "__wrapped__"):
        return ""
    return call.__qualname__.removesuffix(".__call__")
