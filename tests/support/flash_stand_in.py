"""Stands in for flash-attn 2.8.3: its signatures, its conventions and its limits, in plain torch.

Where the real kernels would misbehave without a message, this raises.
"""

import contextlib
import sys
import types
from itertools import pairwise

import torch

GRID_LIMIT = 65535
calls = []


@contextlib.contextmanager
def installed(version="2.8.3.post2"):
    """Yields the list of the calls made, as (direction, number of sequences)."""
    package = types.ModuleType("flash_attn")
    package.__version__, package.flash_attn_varlen_func = version, flash_attn_varlen_func
    calls.clear()
    with replaced_by(package, sys.modules[__name__]):
        yield calls


@contextlib.contextmanager
def replaced_by(package, interface):
    """None makes the import fail. Other modules that are imported meanwhile stay."""
    modules = {"flash_attn": package, "flash_attn.flash_attn_interface": interface}
    before = {name: sys.modules.pop(name) for name in modules if name in sys.modules}
    sys.modules.update(modules)
    try:
        yield
    finally:
        for name in modules:
            del sys.modules[name]
        sys.modules.update(before)


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0,
    softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None,
    deterministic=False, return_attn_probs=False, block_table=None,
):  # fmt: skip
    assert (dropout_p, window_size, softcap) == (0, (-1, -1), 0), "not modelled"
    assert alibi_slopes is None and block_table is None, "not modelled"
    assert max_seqlen_q > 1 or q.shape[1] == k.shape[1], "decoding reshapes the log-sum-exp"
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    pairs = _sequences(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, scale)
    calls.append(("forward", len(pairs)))
    outs, sums = [], []
    for rows, keys in pairs:
        scores = _scores(q[rows], k[keys], scale, causal)
        lse = scores.logsumexp(-1)
        lse = lse.masked_fill(lse == -torch.inf, torch.inf)  # its mark for a row with no key
        outs.append(((scores - lse[..., None]).exp() @ _heads(v[keys], q)).transpose(0, 1))
        sums.append(lse)
    out = torch.cat(outs).to(q.dtype)
    return (out, torch.cat(sums, 1), q.new_empty(0)) if return_attn_probs else out


def _flash_attn_varlen_backward(
    dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, max_seqlen_q,
    max_seqlen_k, dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap,
    alibi_slopes, deterministic, rng_state=None, zero_tensors=False,
):  # fmt: skip
    assert (dropout_p, window_size_left, window_size_right, softcap) == (0, -1, -1, 0)
    assert alibi_slopes is None and isinstance(deterministic, bool)
    scale = softmax_scale
    pairs = _sequences(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, scale)
    calls.append(("backward", len(pairs)))
    for tensor, like in ((dout, q), (out, q), (dq, q), (dk, k), (dv, v)):
        _check(tensor, q)
        assert tensor.shape == like.shape
    assert softmax_lse.shape == (q.shape[1], len(q)) and softmax_lse.is_contiguous()
    assert softmax_lse.dtype == torch.float32
    delta = (dout.float() * out.float()).sum(-1).T
    for rows, keys in pairs:
        p = (_scores(q[rows], k[keys], scale, causal) - softmax_lse[:, rows, None]).exp()
        g = _heads(dout[rows], q)
        ds = scale * p * (g @ _heads(v[keys], q).mT - delta[:, rows, None])
        dq[rows] = (ds @ _heads(k[keys], q)).transpose(0, 1)
        for total, grad in ((dk, ds.mT @ _heads(q[rows], q)), (dv, p.mT @ g)):
            total[keys] = grad.unflatten(0, (k.shape[1], -1)).sum(1).transpose(0, 1)
    return delta


def _check(tensor, q):
    assert tensor.dim() == 3 and (tensor.dtype, tensor.device) == (q.dtype, q.device)
    assert tensor.dtype in (torch.float16, torch.bfloat16)
    assert tensor.shape[2] == q.shape[2] <= 256 and tensor.shape[2] % 8 == 0
    steps = [step for step, n in zip(tensor.stride()[:2], tensor.shape, strict=False) if n > 1]
    assert tensor.stride(2) == 1
    assert tensor.data_ptr() % 16 == 0 and not any(step % 8 for step in steps), "misaligned"


def _sequences(q, k, v, q_offsets, k_offsets, longest_q, longest_k, scale):
    for tensor in (q, k, v):
        _check(tensor, q)
    assert k.shape == v.shape and q.shape[1] % k.shape[1] == 0
    assert scale > 0, "masked scores are scaled too"
    sides = []
    for offsets, tensor, longest in ((q_offsets, q, longest_q), (k_offsets, k, longest_k)):
        assert (offsets.dtype, offsets.device) == (torch.int32, q.device)
        assert offsets.is_contiguous() and 0 < len(offsets) - 1 <= GRID_LIMIT
        assert offsets[0] == 0 and offsets[-1] == len(tensor)
        assert type(longest) is int and 0 <= offsets.diff().min() <= offsets.diff().max() <= longest
        sides.append([slice(*ends) for ends in pairwise(offsets.tolist())])
    return list(zip(*sides, strict=True))


def _heads(x, q):
    return x.float().repeat_interleave(q.shape[1] // x.shape[1], 1).transpose(0, 1)


def _scores(q, k, scale, causal):
    scores = scale * _heads(q, q) @ _heads(k, q).mT
    hidden = torch.ones_like(scores, dtype=torch.bool).triu(len(k) - len(q) + 1)  # bottom right
    return scores.masked_fill(hidden, -torch.inf) if causal else scores
