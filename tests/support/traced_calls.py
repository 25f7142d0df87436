"""Calls of `MultiheadAttention` as models, for tracing and exporting."""

import torch

import seqfuse
from tests.support import DEVICE


class Calling(torch.nn.Module):
    def __init__(self, function, layer=None):
        super().__init__()
        self.function, self.layer = function, layer

    def forward(self, *inputs):
        return self.function(self.layer, *inputs)


def padded(layer, x, padding, **options):
    return layer(x, x, x, key_padding_mask=padding, need_weights=False, **options)[0]


def shared_keys(layer, x, padding):
    q = x.unflatten(-1, (4, 2)).transpose(1, 2)
    bias = torch.where(padding, -1e300, x.double().sum(-1))[:, None, None]
    return seqfuse.scaled_dot_product_attention(
        q, q[:, :2], q[:, 2:], bias, is_causal=True, scale=0.3, enable_gqa=True
    )


CALLS = {
    "self": lambda layer, x, padding: layer(x, x, x, need_weights=False)[0],
    "weights": lambda layer, x, padding: layer(x, x, x, key_padding_mask=padding)[1],
    "cross": lambda layer, x, padding: layer(x[:, 1:], x, x, need_weights=False)[0],
    "padded": padded,
    "causal": lambda layer, x, padding: padded(layer, x, padding, is_causal=True),
    "function": shared_keys,
}


def converted(call):
    stock = torch.nn.MultiheadAttention(8, 2, batch_first=True, device=DEVICE)
    return seqfuse.convert(Calling(call, stock)).eval()


def inputs(samples, length):
    padding = torch.arange(length, device=DEVICE).expand(samples, -1) > 2
    return torch.randn(samples, length, 8, device=DEVICE), padding
