"""The layers of a random network. Each draws its own options, and is written twice.

`formula` is plain PyTorch on the whole sequence. `forward` is seqfuse on this rank's shard, once
`shard` has been called. Both take `[B, *grid, WIDTH]`, and return that shape.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

import seqfuse
from seqfuse.nn import ColumnParallelLinear, RowParallelLinear
from tests.support import reference

WIDTH, SAMPLES, TEXT = 24, 2, 5


class Layout(NamedTuple):
    """The tokens of one call."""

    grid: tuple  # of the whole sequence
    sizes: tuple | None  # of its shards; None on one device
    told: tuple | None  # the same, or None if the layers are to exchange them


class Layer(nn.Module):
    parallel = None

    def shard(self, parallel):
        self.parallel = parallel


def draw_pattern(rng, axes):
    pattern = {"window": None, "shift": None, "causal": rng.random() < 0.3}
    if rng.random() < 0.5:
        pattern["window"] = tuple(rng.choice([-1, 1, 2, 3, 5]) for _ in range(axes))
        if rng.random() < 0.5:
            pattern["shift"] = tuple(rng.randint(0, 2) for _ in range(axes))
    return pattern


class SelfAttention(Layer):
    def __init__(self, rng, axes, dropout=0.0):
        super().__init__()
        self.pattern, self.rotary = draw_pattern(rng, axes), rng.random() < 0.5
        self.padded = self.pattern["window"] is None and rng.random() < 0.4
        options = {"qk_norm": rng.random() < 0.5, "qkv_bias": rng.random() < 0.7}
        self.layer = seqfuse.nn.SelfAttention(
            WIDTH, rng.choice([1, 2, 3, 4]), dropout=dropout, **self.pattern, **options
        )
        if rng.random() < 0.3:  # a hooked projection is called, and not fused
            self.layer.qkv.register_forward_hook(lambda module, args, out: out)

    def shard(self, parallel):
        self.layer.parallel = parallel

    def options(self, x, grid):
        dims = (2,) * len(grid)
        return {
            "rope": seqfuse.Rope.axial(grid, dims, device=x.device) if self.rotary else None,
            "key_lengths": torch.tensor([1, 3], device=x.device) if self.padded else None,
        }

    def forward(self, x, text, layout):
        return self.layer(x, shard_sizes=layout.told, **self.options(x, layout.grid))

    def formula(self, x, text, layout):
        layer, options = self.layer, self.pattern | self.options(x, layout.grid)
        options |= {
            f"{name}_weight": getattr(getattr(layer, name), "weight", None)
            for name in ("q_norm", "k_norm")
        }
        if layer.dropout:
            options["dropped"] = self.next_dropout_factors(x, layout.grid)
        weights = layer.qkv.weight, layer.qkv.bias, layer.proj.weight, layer.proj.bias
        return reference.attention_block(x, *weights, layer.num_heads, **options)

    def next_dropout_factors(self, x, grid):
        """`[B, heads, Lq, Lk]`, as an eager call on one device draws them: v is the identity."""
        tokens, p = math.prod(grid), self.layer.dropout
        v = torch.eye(tokens, device=x.device).view(*grid, 1, tokens)
        v = v.expand(SAMPLES, *grid, self.layer.num_heads, tokens)
        kept = seqfuse.attention(0 * v, v, v, dropout_p=p, **self.pattern) > 0
        return kept.flatten(1, -3).transpose(1, 2).to(x.dtype) / (1 - p)


class GroupedAttention(Layer):
    """The function, with fewer key heads than heads, its log-sum-exp and a learned bias."""

    def __init__(self, rng, axes):
        super().__init__()
        self.pattern, self.key_heads = draw_pattern(rng, axes), rng.choice([1, 2])
        self.qkv = nn.Linear(WIDTH, WIDTH + 2 * self.key_heads * WIDTH // 4)
        biased = self.pattern["window"] is None and rng.random() < 0.6
        self.slopes = nn.Parameter(torch.randn(4, 1, 1)) if biased else None

    def attend(self, attention, x, grid, **options):
        heads = self.qkv(x).unflatten(-1, (4 + 2 * self.key_heads, WIDTH // 4))
        if self.slopes is not None:
            options["bias"] = self.slopes * (torch.arange(math.prod(grid), device=x.device) % 3)
        qkv = heads.split([4, self.key_heads, self.key_heads], -2)
        out, lse = attention(*qkv, return_lse=True, **self.pattern, **options)
        return (out * lse[..., None].sigmoid()).flatten(-2)

    def forward(self, x, text, layout):
        options = {"parallel": self.parallel, "shard_sizes": layout.told}
        return self.attend(seqfuse.attention, x, layout.grid, **options)

    def formula(self, x, text, layout):
        return self.attend(reference.attention, x, layout.grid)


class Multihead(Layer):
    """torch's module over the flattened grid, which is in shards only if its first axis is."""

    def __init__(self, rng, axes):
        super().__init__()
        self.need_weights = rng.random() < 0.4
        self.layer = nn.MultiheadAttention(
            WIDTH, rng.choice([2, 3]), add_bias_kv=rng.random() < 0.3, batch_first=True
        )

    def shard(self, parallel):
        seqfuse.convert(self.layer, parallel)

    def forward(self, x, text, layout):
        tokens = x.flatten(1, -2)
        return self.layer(tokens, tokens, tokens, need_weights=self.need_weights)[0].view(x.shape)

    formula = forward


class TextAttention(Layer):
    """To text that every rank holds, by the module or by `scaled_dot_product_attention`."""

    def __init__(self, rng, axes):
        super().__init__()
        self.layer, self.by_module = seqfuse.nn.CrossAttention(WIDTH, 2), rng.random() < 0.5

    def attend(self, attention, x, text):
        q = self.layer.q_linear(x.flatten(1, -2)).unflatten(-1, (2, WIDTH // 2))
        k, v = self.layer.kv_linear(text).unflatten(-1, (2, 2, WIDTH // 2)).unbind(2)
        keep = torch.arange(TEXT, device=x.device) < torch.tensor([[2], [TEXT]], device=x.device)
        out = attention(*(t.transpose(1, 2) for t in (q, k, v)), keep[:, None, None])
        return self.layer.proj(out.transpose(1, 2).flatten(2)).view(x.shape)

    def forward(self, x, text, layout):
        if self.by_module:
            return self.layer(x, text, [2, TEXT])
        return self.attend(seqfuse.scaled_dot_product_attention, x, text)

    def formula(self, x, text, layout):
        def attention(q, k, v, keep):
            qkv = (t.transpose(1, 2) for t in (q, k, v))
            return reference.attention(*qkv, bias=keep).transpose(1, 2)

        return self.attend(attention, x, text)


class FeedForward(Layer):
    """Its weights are sharded too."""

    def __init__(self, rng, axes):
        super().__init__()
        self.column, self.row = nn.Linear(WIDTH, 12), nn.Linear(12, WIDTH)

    def shard(self, parallel):
        self.parallel = parallel
        if parallel is not None:
            options = {"sequence_dim": parallel.dim, "chunks": parallel.chunks}
            self.column = ColumnParallelLinear.from_linear(self.column, **options)
            self.row = RowParallelLinear.from_linear(self.row, **options)

    def forward(self, x, text, layout):
        if self.parallel is None:
            return self.formula(x, text, layout)
        hidden = F.gelu(self.column(x, shard_sizes=layout.sizes))
        return self.row(hidden, shard_sizes=layout.sizes)

    def formula(self, x, text, layout):
        return self.row(F.gelu(self.column(x)))


class Flip(Layer):
    """Reverses the grid, between a `gather` and a `split`."""

    def __init__(self, rng, axes):
        super().__init__()

    def forward(self, x, text, layout):
        if self.parallel is None:
            return self.formula(x, text, layout)
        dim = self.parallel.dim
        whole = self.formula(seqfuse.gather(x, dim, sizes=layout.sizes), text, layout)
        return seqfuse.split(whole, dim, sizes=layout.sizes)

    def formula(self, x, text, layout):
        return x.flip(tuple(range(1, x.dim() - 1)))
