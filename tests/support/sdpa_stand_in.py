"""PyTorch's six CUDA attention operators and its choice among them, on CPU tensors.

Each asserts what the real one needs, whether or not the real one checks it. Tensors are
`[N, heads, L, D]`.
"""

import torch
from torch.backends import cuda
from torch.nn.attention import SDPBackend

aten = torch.ops.aten
CUDNN, FLASH, EFFICIENT, MATH = (
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
)
HALVES = (torch.float16, torch.bfloat16)
_UNTOUCHED_ORDER = torch._C._get_sdp_priority_order()


def can_use_cudnn_attention(params):
    fits = params.query.shape[3] <= 256 and params.key.shape[2] > 1
    return cuda.cudnn_sdp_enabled() and params.query.dtype in HALVES and fits


def can_use_flash_attention(params):
    q, k = params.query, params.key
    fits = q.shape[3] <= 256 and (not params.is_causal or q.shape[2] == k.shape[2])
    return cuda.flash_sdp_enabled() and q.dtype in HALVES and fits


def can_use_efficient_attention(params):
    q, k = params.query, params.key
    fits = q.dtype != torch.float64 and q.shape[1] == k.shape[1]
    return cuda.mem_efficient_sdp_enabled() and fits


CAN_USE = {
    CUDNN: can_use_cudnn_attention,
    FLASH: can_use_flash_attention,
    EFFICIENT: can_use_efficient_attention,
}


def choose(cudnn_version, q, k, v, mask=None, p=0.0, causal=False, *, scale=None, enable_gqa=False):
    """`torch._fused_sdp_choice` on an H100."""
    assert enable_gqa or q.shape[1] == k.shape[1]
    order = torch._C._get_sdp_priority_order()
    if order == _UNTOUCHED_ORDER and cudnn_version > 91500:
        order = [int(CUDNN), *order]
    params = cuda.SDPAParams(q, k, v, mask, p, causal, enable_gqa)
    for backend in map(SDPBackend, order):
        if cuda.math_sdp_enabled() if backend == MATH else _takes(backend, params):
            return int(backend)
    raise RuntimeError("No available kernel. Aborting execution.")


def _takes(backend, params):
    return backend in CAN_USE and CAN_USE[backend](params)


def cudnn(q, k, v, bias, with_lse, p=0.0, causal=False, debug=False, *, scale):
    assert bias is None and with_lse
    out, lse = _forward(CUDNN, q, k, v, p, causal, scale)
    seed = q.new_empty((), dtype=torch.int64)
    return out, lse[..., None], None, None, q.shape[2], k.shape[2], seed, seed.clone(), None


def cudnn_backward(dout, q, k, v, out, lse, seed, offset, bias, *rest, scale):
    *cumulative, longest_q, longest_k, p, causal = rest
    assert [bias, *cumulative] == [None] * 3 and (longest_q, longest_k) == (q.shape[2], k.shape[2])
    assert lse.shape == (*q.shape[:3], 1) and seed.dtype == offset.dtype == torch.int64
    # Its plans are cached by the strides of q, k and v alone, and shared with PyTorch's own calls.
    for tensor in (out, dout):
        assert _steps(tensor) == _steps(torch.empty_like(q)), "not laid out as forward's output"
    return _backward(CUDNN, dout, q, k, v, out, lse[..., 0], p, causal, scale)


def flash(q, k, v, p=0.0, causal=False, debug=False, *, scale):
    out, lse = _forward(FLASH, q, k, v, p, causal, scale)
    state, unused = (q.new_empty(shape, dtype=torch.uint64) for shape in (2, ()))
    return out, lse, None, None, q.shape[2], k.shape[2], state, unused, q.new_empty(0)


def flash_backward(dout, q, k, v, out, lse, *rest, scale):
    *cumulative, longest_q, longest_k, p, causal, state, _ = rest
    assert cumulative == [None] * 2 and (longest_q, longest_k) == (q.shape[2], k.shape[2])
    assert (state.shape, state.dtype) == ((2,), torch.uint64)
    return _backward(FLASH, dout, q, k, v, out, lse, p, causal, scale)


def efficient(q, k, v, bias, with_lse, p=0.0, causal=False, *, scale):
    assert bias is None and with_lse
    out, lse = _forward(EFFICIENT, q, k, v, p, causal, scale)
    padded = torch.nn.functional.pad(lse, (0, -q.shape[2] % 32), value=torch.inf)
    seed = q.new_empty((), dtype=torch.int64)
    return out.transpose(1, 2).contiguous().transpose(1, 2), padded, seed, seed.clone()


def efficient_backward(dout, q, k, v, bias, out, lse, *rest, scale):
    _, _, p, wanted, *causal = rest
    length = q.shape[2]
    assert bias is None and list(wanted) == [True, True, True, False]
    assert out.transpose(1, 2).is_contiguous(), "it computes the output's strides from its shape"
    _aligned(lse)
    assert lse.is_contiguous() and lse.shape[2] == length + -length % 32, "rows of 32"
    assert (lse[..., length:] == torch.inf).all(), "padding must give a weight of zero"
    lse = lse[..., :length].contiguous()
    return *_backward(EFFICIENT, dout, q, k, v, out, lse, p, any(causal), scale), None


OPERATORS = {
    aten._scaled_dot_product_cudnn_attention.default: cudnn,
    aten._scaled_dot_product_cudnn_attention_backward.default: cudnn_backward,
    aten._scaled_dot_product_flash_attention.default: flash,
    aten._scaled_dot_product_flash_attention_backward.default: flash_backward,
    aten._scaled_dot_product_efficient_attention.default: efficient,
    aten._scaled_dot_product_efficient_attention_backward.default: efficient_backward,
}


def _forward(backend, q, k, v, p, causal, scale):
    _check(backend, q, k, v, p, causal)
    scores = _scores(q, k, causal, scale)
    out = scores.softmax(-1) @ _repeated(v, q)
    return torch.empty_like(q).copy_(out), scores.logsumexp(-1).float().contiguous()


def _backward(backend, dout, q, k, v, out, lse, p, causal, scale):
    """As the kernels do, it trusts the output and the log-sum-exp that it is given."""
    _check(backend, q, k, v, p, causal, dout, out)
    _aligned(lse)
    assert (lse.shape, lse.dtype) == (q.shape[:3], torch.float32) and lse.is_contiguous()
    assert dout.shape == out.shape == q.shape
    weights, dout = (_scores(q, k, causal, scale) - lse[..., None]).exp(), dout.double()
    dscores = weights * (dout @ _repeated(v, q).mT - (dout * out).sum(-1, keepdim=True)) * scale
    dk, dv = (
        grad.unflatten(1, (k.shape[1], -1)).sum(2)
        for grad in (dscores.mT @ q.double(), weights.mT @ dout)
    )
    grads = dscores @ _repeated(k, q), dk, dv
    return tuple(torch.empty_like(t).copy_(g) for t, g in zip((q, k, v), grads, strict=True))


def _check(backend, q, k, v, p, causal, *others):
    assert p == 0 and k.shape == v.shape and q.numel() and k.numel()
    assert _takes(backend, cuda.SDPAParams(q, k, v, None, p, causal, True))
    assert q.shape[3] % 8 == 0 and max(q.shape[:2]) <= 65535
    for tensor in (q, k, v, *others):
        _aligned(tensor)
        assert tensor.dtype == q.dtype and tensor.stride(3) == 1
        assert all(s and s * tensor.itemsize % 16 == 0 for s in _steps(tensor)[:-1]), "strides"


def _aligned(tensor):
    assert tensor.data_ptr() % 16 == 0, f"misaligned address: {tensor.data_ptr() % 16} mod 16"


def _steps(tensor):
    return [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def _scores(q, k, causal, scale):
    scores = q.double() @ _repeated(k, q).mT * scale
    seen = torch.ones(scores.shape[2:], dtype=torch.bool)
    return scores.masked_fill(~seen.tril(), -torch.inf) if causal else scores


def _repeated(x, q):
    return x.double().repeat_interleave(q.shape[1] // x.shape[1], 1)
