"""The attention modules by the formula, from nothing but their state."""

import torch
from torch.nn.functional import linear

import seqfuse
from tests.support import patterns, reference


def randomised(module):
    """`module`, with norms that are not 1 and biases that are not 0."""
    for name, parameter in module.named_parameters():
        noise = torch.randn_like(parameter)
        if parameter.dim() == 2:
            parameter.detach().copy_(noise * parameter.shape[1] ** -0.5)
        else:
            parameter.detach().copy_(0.2 * noise + name.endswith("weight"))
    return module


def normalised(state, prefix, q, k, eps):
    """q and k after the norms whose parameters are in `state`. One with a bias is a layer norm."""
    for side, x in zip("qk", (q, k), strict=True):
        weight, bias = (state.get(f"{prefix}{side}_norm.{name}") for name in ("weight", "bias"))
        norm = seqfuse.QKNorm(None, None, kind="rms" if bias is None else "layer", eps=eps)
        yield reference.normalised(x, weight, bias, norm)


def apply(state, name, x):
    return linear(x, state[f"{name}.weight"], state.get(f"{name}.bias"))


def projected(layer, state, prefix, x, eps=1e-6):
    heads = [layer.num_heads, *[layer.num_kv_heads] * 2]
    q, k, v = apply(state, f"{prefix}qkv", x).unflatten(-1, (sum(heads), -1)).split(heads, -2)
    return *normalised(state, prefix, q, k, eps), v


def joint_attention(layer, state, x, context, **options):
    """What the `JointAttention` `layer` gives with the parameters `state`."""
    streams = [("context_", context), ("", x)][:: 1 if layer.context_first else -1]
    qkv = zip(*(projected(layer, state, *stream) for stream in streams), strict=True)
    options |= {name: getattr(layer, name) for name in ("causal", "scale", "softcap")}
    ends = (context.shape[1], 0)[:: 1 if layer.context_first else -1]
    joined = (torch.cat(pair, 1) for pair in qkv)
    out = patterns.attention(*joined, replicated=ends, **options).flatten(2)
    pieces = out.split([tokens.shape[1] for _, tokens in streams], 1)
    ys = [apply(state, f"{p}proj", own) for (p, _), own in zip(streams, pieces, strict=True)]
    return tuple(ys[:: -1 if layer.context_first else 1])
