"""PyTorch's fused attention kernels, with their log-sum-exp and their backward.

`scaled_dot_product_attention` exposes neither, so this is the one place that calls the private
operators behind it. Tensors are `[N, heads, L, D]`, and causal masks are top-left aligned.
"""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend

from seqfuse.ops.projections import QKV

aten = torch.ops.aten
# Not a bias: the kernels are wrong for a row that one masks with a large finite number.
FEATURES = frozenset({"causal", "grouped heads"})
CUDA_GRID_LIMIT = 65535  # the CUDA kernels put the batch and the heads on axes that end here
VECTOR_BYTES = 16  # they load this many at a time, and not all of them check the address


class Kernel(ABC):
    def __init__(self, causal: bool, scale: float) -> None:
        self.causal, self.scale = causal, scale

    @abstractmethod
    def forward(self, inputs: QKV) -> tuple[Tensor, Tensor] | None:
        """The output and the log-sum-exp `[N, heads, L]`, or None if they cannot be trusted."""

    @abstractmethod
    def backward(self, inputs: QKV, out: Tensor, lse: Tensor, dout: Tensor) -> QKV: ...


class CpuFlash(Kernel):
    def forward(self, inputs: QKV) -> tuple[Tensor, Tensor] | None:
        op = torch._scaled_dot_product_flash_attention_for_cpu
        out, lse = op(*inputs, 0.0, self.causal, scale=self.scale)
        # It can turn a row whose scores are NaN or infinite into zeros, and then gives a
        # log-sum-exp of exactly 0 or of infinity. Either one, divided by itself, is NaN.
        return None if math.isnan((lse / lse).sum().item()) else (out, lse)

    def backward(self, inputs: QKV, out: Tensor, lse: Tensor, dout: Tensor) -> QKV:
        op = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
        # In half precision it rounds the scores' gradient, and a norm weight's sum shows that.
        tensors = [dout, *inputs, out]
        tensors = tensors if out.dtype == lse.dtype else [t.to(lse.dtype) for t in tensors]
        dq, dk, dv = op(*tensors, lse, 0.0, self.causal, scale=self.scale)
        return dq, dk, dv


class Cudnn(Kernel):
    def forward(self, inputs: QKV) -> tuple[Tensor, Tensor]:
        op = aten._scaled_dot_product_cudnn_attention
        out, lse, *_ = op(*map(_aligned, inputs), None, True, 0.0, self.causal, scale=self.scale)
        return out, lse.view(out.shape[:3])

    def backward(self, inputs: QKV, out: Tensor, lse: Tensor, dout: Tensor) -> QKV:
        q, k, v = map(_aligned, inputs)
        tensors = _as_output(dout, q), q, k, v, _as_output(out, q), _dense(lse)[..., None]
        seed, lengths = _no_seed(out), (inputs[0].shape[2], inputs[1].shape[2])
        dq, dk, dv = aten._scaled_dot_product_cudnn_attention_backward(
            *tensors, seed, seed, None, None, None, *lengths, 0.0, self.causal, scale=self.scale
        )
        return dq, dk, dv


class Flash(Kernel):
    def forward(self, inputs: QKV) -> tuple[Tensor, Tensor]:
        op = aten._scaled_dot_product_flash_attention
        out, lse, *_ = op(*map(_aligned, inputs), 0.0, self.causal, scale=self.scale)
        return out, lse

    def backward(self, inputs: QKV, out: Tensor, lse: Tensor, dout: Tensor) -> QKV:
        tensors = _by_token(dout), *map(_aligned, inputs), _by_token(out), _dense(lse)
        lengths = inputs[0].shape[2], inputs[1].shape[2]
        state = out.new_empty(2, dtype=torch.uint64)  # of the generator: unread without dropout
        dq, dk, dv = aten._scaled_dot_product_flash_attention_backward(
            *tensors, None, None, *lengths, 0.0, self.causal, state, state[0], scale=self.scale
        )
        return dq, dk, dv


class Efficient(Kernel):
    def forward(self, inputs: QKV) -> tuple[Tensor, Tensor]:
        op = aten._scaled_dot_product_efficient_attention
        out, lse, *_ = op(*map(_aligned, inputs), None, True, 0.0, self.causal, scale=self.scale)
        return out, lse[..., : out.shape[2]]

    def backward(self, inputs: QKV, out: Tensor, lse: Tensor, dout: Tensor) -> QKV:
        # It keeps the log-sum-exp in rows of a multiple of 32, padded with +inf.
        lse = _dense(torch.nn.functional.pad(lse, (0, -lse.shape[2] % 32), value=torch.inf))
        tensors = _by_token(dout), *map(_aligned, inputs), None, _by_token(out), lse
        seed, wanted = _no_seed(out), [True, True, True, False]
        dq, dk, dv, _ = aten._scaled_dot_product_efficient_attention_backward(
            *tensors, seed, seed, 0.0, wanted, self.causal, scale=self.scale
        )
        return dq, dk, dv


KERNELS: dict[int, type[Kernel]] = {
    SDPBackend.CUDNN_ATTENTION.value: Cudnn,
    SDPBackend.FLASH_ATTENTION.value: Flash,  # also FA3 or FA4, once the user has activated it
    SDPBackend.EFFICIENT_ATTENTION.value: Efficient,
}


def kernel_for(inputs: QKV, causal: bool, scale: float, backward: bool) -> Kernel | None:
    """The fused kernel that `scaled_dot_product_attention` would take, if it would take one.

    PyTorch knows the user's priority order, and which versions of cuDNN it trusts.
    """
    q, k, v = inputs
    if scale <= 0:  # some mask with -inf before they scale
        return None
    if q.device.type == "cpu":
        return CpuFlash(causal, scale)
    if not q.is_cuda or torch.version.hip or q.shape[3] % 8 or max(q.shape[:2]) > CUDA_GRID_LIMIT:
        return None
    # The checks look at the current GPU, and learn from `requires_grad` that backward must work.
    with torch.cuda.device(q.device), torch.enable_grad():
        q, k, v = (t.detach().requires_grad_(backward) for t in inputs)
        shared_keys = q.shape[1] != k.shape[1]
        if not cuda.math_sdp_enabled():  # the choice then raises if no fused kernel fits
            params = cuda.SDPAParams(q, k, v, None, 0.0, causal, shared_keys)
            fused = cuda.can_use_cudnn_attention(params) or cuda.can_use_flash_attention(params)
            if not fused and not cuda.can_use_efficient_attention(params):
                return None
        choice = torch._fused_sdp_choice(q, k, v, is_causal=causal, enable_gqa=shared_keys)
    return KERNELS[choice](causal, scale) if choice in KERNELS else None


def _aligned(tensor: Tensor) -> Tensor:
    """`tensor`, copied only if a head is not whole vectors, or if an axis is broadcast."""
    *strides, last = tensor.stride()
    whole = all(stride and stride * tensor.itemsize % VECTOR_BYTES == 0 for stride in strides)
    if whole and last == 1 and _starts_aligned(tensor):
        return tensor
    return tensor.transpose(1, 2).clone(memory_format=torch.contiguous_format).transpose(1, 2)


def _dense(tensor: Tensor) -> Tensor:
    """`tensor`, contiguous and aligned. `contiguous` alone would keep the offset of a slice."""
    if tensor.is_contiguous() and _starts_aligned(tensor):
        return tensor.view(-1).view(tensor.shape)  # an axis of size 1 may have had any stride
    return tensor.clone(memory_format=torch.contiguous_format)


def _by_token(tensor: Tensor) -> Tensor:
    """`tensor`, laid out densely as `[N, L, heads, D]`."""
    return _dense(tensor.transpose(1, 2)).transpose(1, 2)


def _as_output(tensor: Tensor, q: Tensor) -> Tensor:
    """`tensor`, laid out as cuDNN's forward lays out its output for `q`.

    PyTorch caches the plan of cuDNN's backward by the strides of q, k and v alone, so the output
    and its gradient must have the same strides in every call, PyTorch's own included.
    """
    strides = torch.empty_like(q, device="meta").stride()
    pairs = zip(tensor.shape, tensor.stride(), strides, strict=True)
    if all(size == 1 or own == wanted for size, own, wanted in pairs) and _starts_aligned(tensor):
        return tensor.as_strided(tensor.shape, strides)
    return torch.empty_like(q).copy_(tensor)


def _starts_aligned(tensor: Tensor) -> bool:
    return tensor.data_ptr() % VECTOR_BYTES == 0


def _no_seed(like: Tensor) -> Tensor:
    return like.new_empty((), dtype=torch.int64)
