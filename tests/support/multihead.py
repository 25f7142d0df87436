"""Seeded calls of `MultiheadAttention`, and their comparison with torch's module."""

import random
import warnings
from dataclasses import dataclass

import torch
from torch.func import functional_call

import seqfuse
from tests.support import DEVICE
from tests.support.cases import DTYPES
from tests.support.compare import assert_accurate
from tests.support.sharded import _Replicated


@dataclass(frozen=True)
class Call:
    samples: int | None = 2  # None is unbatched
    queries: int = 5
    keys: int = 7
    heads: int = 2
    head_dim: int = 8
    dtype: torch.dtype = torch.float32
    sharing: str = "qkv"  # the inputs that are one tensor
    bias: bool = True
    add_bias_kv: bool = False
    add_zero_attn: bool = False
    kdim: int | None = None
    vdim: int | None = None
    batch_first: bool = True
    attn_mask: str | None = None  # "bool" or "float"
    per_head: bool = False
    key_padding_mask: str | None = None
    causal: str | None = None  # "hint" with a mask, or "alone"
    need_weights: bool = False
    average: bool = True

    @property
    def axis(self):
        return int(self.samples is not None and self.batch_first)

    @property
    def source(self):
        return self.queries if self.sharing == "qkv" else self.keys

    def layer(self, kind=seqfuse.nn.MultiheadAttention, **more):
        """In `eval()`, so its dropout must have no effect."""
        options = self.bias, self.add_bias_kv, self.add_zero_attn, self.kdim, self.vdim
        sizes = self.heads * self.head_dim, self.heads
        return kind(*sizes, 0.5, *options, self.batch_first, DEVICE, self.dtype, **more).eval()

    def tokens(self, length, width):
        shape = [length] if self.samples is None else [length, self.samples]
        shape = shape[::-1] if self.batch_first else shape
        return torch.randn(*shape, width or self.heads * self.head_dim).to(DEVICE, self.dtype)

    def mask(self, kind, *shape):
        """The first key stays visible, since torch gives NaN for a query with none."""
        blocked = torch.rand(*shape, self.source) < 0.3
        blocked[..., :1] = False
        if kind == "bool":
            return blocked.to(DEVICE)
        return torch.randn(blocked.shape).masked_fill(blocked, -torch.inf).to(DEVICE, self.dtype)

    def inputs(self):
        tensors = {"query": self.tokens(self.queries, None)}
        if self.sharing != "qkv":
            tensors["key"] = self.tokens(self.keys, self.kdim)
        if not self.sharing:
            tensors["value"] = self.tokens(self.keys, self.vdim)
        batch = () if self.samples is None else (self.samples,)
        if self.key_padding_mask:
            tensors["key_padding_mask"] = self.mask(self.key_padding_mask, *batch)
        if self.attn_mask and not self.causal:
            each = (self.heads * (batch or (1,))[0],) if self.per_head else ()
            tensors["attn_mask"] = self.mask(self.attn_mask, *each, self.queries)
        return tensors

    def run(self, layer, query, key=None, value=None, **tensors):
        """The results that are not None. `tensors` are masks, and stand-ins for parameters."""
        key = query if key is None else key
        options = {n: tensors.pop(n) for n in ("attn_mask", "key_padding_mask") if n in tensors}
        stock = type(layer) is torch.nn.MultiheadAttention
        if self.causal == "hint" or (self.causal and stock):
            everything = torch.ones(self.queries, self.source, dtype=torch.bool, device=DEVICE)
            options["attn_mask"] = everything.triu(1)
        options |= {"need_weights": self.need_weights, "average_attn_weights": self.average}
        options["is_causal"] = self.causal is not None
        arguments = query, key, key if value is None else value
        out, weights = functional_call(layer, tensors, arguments, options)
        assert (weights is not None) == self.need_weights
        assert stock or out.is_contiguous()
        return (out, weights) if self.need_weights else (out,)


def draw(seed):
    rng = random.Random(seed)
    sharing = rng.choice(["qkv", "qkv", "kv", ""])
    kdim = None if sharing == "qkv" else rng.choice([None, 6])
    return Call(
        samples=rng.choice([None, 1, 2, 3]),
        queries=rng.randint(1, 12),
        keys=rng.randint(1, 12),
        heads=rng.randint(1, 3),
        head_dim=rng.choice([3, 8, 16, 24]),
        dtype=DTYPES[seed % 3],
        sharing=sharing,
        bias=rng.random() < 0.7,
        add_bias_kv=rng.random() < 0.25,
        add_zero_attn=rng.random() < 0.25,
        kdim=kdim,
        vdim=kdim if sharing else rng.choice([None, 10]),
        batch_first=rng.random() < 0.5,
        attn_mask=rng.choice([None, "bool", "float"]),
        per_head=rng.random() < 0.5,
        key_padding_mask=rng.choice([None, None, "bool", "float"]),
        causal=rng.choice([None, None, None, "hint", "alone"]),
        need_weights=rng.random() < 0.35,
        average=rng.random() < 0.5,
    )


def on_shards(call, layer, cut=None):
    """`call.run` between `split` and `gather`. `cut` gives the shard sizes for a length."""

    def run(**tensors):
        for name, t in tensors.items():
            if name in ("query", "key", "value"):
                tensors[name] = seqfuse.split(t, call.axis, sizes=cut and cut(t.shape[call.axis]))
            elif t.requires_grad:
                tensors[name] = _Replicated.apply(t, None)
        out, *weights = call.run(layer, **tensors)
        return seqfuse.gather(out, call.axis), *(seqfuse.gather(w, -2) for w in weights)

    return run


def check(call, parallel=None, cut=None):
    """Outputs, weights and all gradients, against torch's module in float64."""
    layer, stock = call.layer(parallel=parallel), call.layer(torch.nn.MultiheadAttention)
    tensors = call.inputs()
    tensors |= {name: 0.3 * torch.randn_like(p) for name, p in stock.named_parameters()}

    def theirs(**tensors):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Support for mismatched")
            return call.run(stock, **tensors)

    ours = on_shards(call, layer, cut) if parallel else lambda **t: call.run(layer, **t)
    try:
        assert_accurate(ours, theirs, tensors)
    except Exception as error:
        error.add_note(repr(call))
        raise
