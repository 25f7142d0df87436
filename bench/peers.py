"""The layer without seqfuse, as video transformers write it.

It pads the grid, copies it into windows, and runs projection, norm, RoPE and attention as separate
passes. Masks and rotary tables are made once, and nothing is padded or copied without need.
"""

import importlib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import seqfuse
from bench.workloads import AttentionLayer, WithText, Workload
from seqfuse.nn.norm import NormChildren

Core = Callable[[Tensor, Tensor, Tensor], Tensor]  # all [windows, L, heads, D]


class Windows:
    """Between `[B, *grid, C]` and `[windows, L, C]`."""

    def __init__(self, workload: Workload, device: torch.device) -> None:
        if workload.text:  # one window of both streams
            workload = replace(workload, grid=(math.prod(workload.grid) + workload.text,))
        self.grid, self.extent = workload.grid, workload.extent
        pairs = list(zip(self.grid, self.extent, strict=True))
        self.counts = tuple(math.ceil(length / size) for length, size in pairs)
        self.count, self.length = workload.batch * math.prod(self.counts), math.prod(self.extent)
        self.padding = (0, 0, *(n for length, size in pairs[::-1] for n in (0, -length % size)))
        self.real: Tensor | None = None  # bool [windows, L], where there is padding
        if any(self.padding):
            self.real = self.cut(torch.ones(*workload.shape[:-1], 1, device=device))[..., 0] > 0

    def cut(self, x: Tensor) -> Tensor:
        if any(self.padding):
            x = functional.pad(x, self.padding)
        axes = len(self.grid)
        split = [n for pair in zip(self.counts, self.extent, strict=True) for n in pair]
        order = (0, *range(1, 2 * axes, 2), *range(2, 2 * axes + 1, 2), 2 * axes + 1)
        x = x.reshape(x.shape[0], *split, -1).permute(order)
        return x.reshape(self.count, self.length, -1).contiguous()

    def join(self, x: Tensor) -> Tensor:
        axes, width = len(self.grid), x.shape[-1]
        order = (0, *[n for i in range(1, axes + 1) for n in (i, axes + i)], 2 * axes + 1)
        padded = [count * size for count, size in zip(self.counts, self.extent, strict=True)]
        x = x.reshape(-1, *self.counts, *self.extent, width).permute(order)
        x = x.reshape(-1, *padded, width)
        if any(self.padding):
            for axis, length in enumerate(self.grid):
                x = x.narrow(axis + 1, 0, length)
        return x.contiguous()


class PlainLayer(nn.Module):
    """Computes what `layer` does, with its parameters, around `core`."""

    def __init__(
        self, workload: Workload, layer: seqfuse.nn.SelfAttention, windows: Windows, core: Core
    ) -> None:
        super().__init__()
        self.layer, self.windows, self.core, self.heads = layer, windows, core, workload.heads
        self.tables = None
        if workload.rope is not None:  # scores depend on distances, so windows share their tables
            rope = seqfuse.Rope.axial(
                workload.extent, workload.rope, device=layer.qkv.weight.device
            )
            shape = (*workload.extent, 1, workload.head_dim)
            self.tables = [t.expand(shape).flatten(0, -3) for t in (rope.cos, rope.sin)]

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.layer.qkv(self.windows.cut(x))
        q, k, v = qkv.unflatten(-1, (3, self.heads, -1)).unbind(2)
        q, k = NormChildren(self.layer.q_norm, self.layer.k_norm).called(q, k)
        q, k = _rotate(q, self.tables), _rotate(k, self.tables)
        y: Tensor = self.layer.proj(self.windows.join(self.core(q, k, v).flatten(2)))
        return y


class PlainJointLayer(nn.Module):
    """`PlainLayer` for two streams, which are concatenated for attention."""

    def __init__(self, layer: WithText, rope: seqfuse.Rope | None, core: Core) -> None:
        super().__init__()
        self.layer, self.core = layer, core
        self.tables = None if rope is None else [rope.cos, rope.sin]

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        layer, order = self.layer, -1 if self.layer.context_first else 1
        text = layer.text, layer.context_qkv, layer.context_q_norm, layer.context_k_norm
        streams = []
        for tokens, qkv, q_norm, k_norm in [(x, layer.qkv, layer.q_norm, layer.k_norm), text][
            ::order
        ]:
            q, k, v = qkv(tokens).unflatten(-1, (3, layer.num_heads, -1)).unbind(2)
            streams.append((*NormChildren(q_norm, k_norm).called(q, k), v))
        q, k, v = (torch.cat(pair, 1) for pair in zip(*streams, strict=True))
        out = self.core(_rotate(q, self.tables), _rotate(k, self.tables), v).flatten(2)
        of_x, of_text = out.split([own[0].shape[1] for own in streams], 1)[::order]
        return layer.proj(of_x), layer.context_proj(of_text)


def _rotate(x: Tensor, tables: Sequence[Tensor] | None) -> Tensor:
    if tables is None:
        return x
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    return (x * tables[0] + torch.stack([-b, a], -1).flatten(-2) * tables[1]).to(x.dtype)


def sdpa_core(windows: Windows) -> Core:
    mask = None if windows.real is None else windows.real[:, None, None, :]

    def core(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        return functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2)

    return core


def flex_core(windows: Windows) -> Core:
    """Fast only under `torch.compile`."""
    mask = None
    if (real := windows.real) is not None:
        length = windows.length
        # The kernel may ask about keys up to the end of a block.
        keys = functional.pad(real, (0, -length % 128))
        mask = create_block_mask(
            lambda b, h, i, j: keys[b, j], windows.count, None, length, length, real.device
        )

    def core(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if v.device.type == "cpu":  # Inductor's CPU kernel gives wrong numbers on this view of qkv
            v = v.contiguous()
        out = flex_attention(
            q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), block_mask=mask
        )
        assert isinstance(out, Tensor)
        return out.transpose(1, 2)

    return core


def flash_core(windows: Windows, device: torch.device) -> Core:
    """flash-attn takes no mask, so padding is dropped before it and put back after."""
    varlen = importlib.import_module("flash_attn").flash_attn_varlen_func
    sizes, rows = torch.full((windows.count,), windows.length, device=device), None
    if windows.real is not None:
        sizes, rows = windows.real.sum(1), windows.real.flatten().nonzero()[:, 0]
    offsets = functional.pad(sizes.cumsum(0), (1, 0)).int()

    def core(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        flat = [t.flatten(0, 1) for t in (q, k, v)]
        packed = flat if rows is None else [t.index_select(0, rows) for t in flat]
        out: Tensor = varlen(*packed, offsets, offsets, windows.length, windows.length)
        if rows is not None:
            out = out.new_zeros(flat[0].shape).index_copy_(0, rows, out)
        return out.view(q.shape)

    return core


def multihead(
    kind: Callable[..., nn.Module], layer: seqfuse.nn.SelfAttention, windows: Windows
) -> Callable[[Tensor], Tensor]:
    """A module with the interface of `nn.MultiheadAttention`, on the projections of `layer`."""
    weight = layer.qkv.weight
    module = kind(
        layer.dim, layer.num_heads, batch_first=True, device=weight.device, dtype=weight.dtype
    )
    module.in_proj_weight, module.in_proj_bias = weight, layer.qkv.bias
    out = module.get_submodule("out_proj")
    out.weight, out.bias = layer.proj.weight, layer.proj.bias
    module.eval()  # allows its fast path without gradients; there is no dropout to turn off
    padding = None if windows.real is None else ~windows.real

    def run(x: Tensor) -> Tensor:
        x = windows.cut(x)
        return windows.join(module(x, x, x, key_padding_mask=padding, need_weights=False)[0])

    return run


class _FirstThird(torch.autograd.Function):
    """Joins the two projections. A plain slice would zero-fill and then copy in backward."""

    @staticmethod
    def forward(ctx: object, qkv: Tensor) -> Tensor:
        return qkv[:, : qkv.shape[1] // 3]

    @staticmethod
    def backward(ctx: object, grad: Tensor) -> Tensor:
        return grad.repeat(1, 3)  # any attention must write this much


def floor(layer: AttentionLayer) -> Callable[[Tensor], Any]:
    """The two projections alone."""
    join: Callable[[Tensor], Tensor] = _FirstThird.apply

    def both(qkv: nn.Module, proj: nn.Module, x: Tensor) -> Any:
        return proj(join(qkv(x.flatten(0, -2)))).view(x.shape)

    if isinstance(layer, WithText):
        text = layer.context_qkv, layer.context_proj, layer.text
        return lambda x: (both(layer.qkv, layer.proj, x), both(*text))
    return lambda x: both(layer.qkv, layer.proj, x)
