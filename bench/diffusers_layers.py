"""Diffusers' own attention layers of Wan, Flux and HunyuanVideo, on a problem's weights."""

import importlib
from typing import Any

import torch
from torch import Tensor, nn

from bench.problem import Layer, Pieces, Problem

# Diffusers' children for each of ours. A packed projection is three of theirs.
CHILDREN = {
    "qkv": ("to_q", "to_k", "to_v"),
    "q_norm": ("norm_q",),
    "k_norm": ("norm_k",),
    "proj": ("to_out.0",),
    "context_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "context_q_norm": ("norm_added_q",),
    "context_k_norm": ("norm_added_k",),
    "context_proj": ("to_add_out",),
}
MODULES = {"wan": "wan", "flux": "flux", "hunyuan": "hunyuan_video"}


def layer_of(problem: Problem) -> tuple[Layer, Pieces]:
    """The layer, as its model calls it, and its parameters by the names of ours."""
    workload, rope = problem.workload, problem.rope
    assert workload.model is not None and rope is not None
    with torch.device("meta"):
        module = _attention(workload.model, workload.width, workload.heads)
    pieces = _share_parameters(problem.layer, module)
    cos, sin = (table.flatten(0, -2) for table in _whole_tables(problem))
    if workload.model == "wan":
        tables = cos[None, :, None], sin[None, :, None]
        return lambda x: module(x.flatten(1, -2), rotary_emb=tables).view(x.shape), pieces
    rows = slice(None) if workload.model == "flux" else slice(-workload.text)
    text, tables = problem.leaves["text"], (cos[rows], sin[rows])
    return lambda x: module(x, text, image_rotary_emb=tables), pieces


def _attention(model: str, width: int, heads: int) -> Any:
    source = importlib.import_module(f"diffusers.models.transformers.transformer_{MODULES[model]}")
    if model == "wan":
        processor = source.WanAttnProcessor()
        return source.WanAttention(width, heads, width // heads, eps=1e-6, processor=processor)
    if model == "flux":
        return source.FluxTransformerBlock(width, heads, width // heads).attn
    return source.HunyuanVideoTransformerBlock(heads, width // heads, mlp_ratio=4).attn


def _share_parameters(ours: nn.Module, theirs: nn.Module) -> Pieces:
    """Give `theirs` leaves of its own on the memory of `ours`, so its backward joins nothing."""
    pieces = {}
    for name, parameter in ours.named_parameters():
        child, _, kind = name.partition(".")
        if child in CHILDREN:
            pieces[name] = list(map(nn.Parameter, parameter.detach().chunk(len(CHILDREN[child]))))
            for target, piece in zip(CHILDREN[child], pieces[name], strict=True):
                setattr(theirs.get_submodule(target), kind, piece)
    return pieces


def _whole_tables(problem: Problem) -> list[Tensor]:
    """cos and sin with a row for every token."""
    assert problem.rope is not None
    tables = [problem.rope.cos, problem.rope.sin]
    if problem.workload.text:
        return tables
    return [table.expand(*problem.workload.grid, 1, -1) for table in tables]
