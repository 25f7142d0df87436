"""PyTorch's fused attention kernels, with their log-sum-exp and their backward.

`scaled_dot_product_attention` exposes neither, so this is the one place that calls the private
operators behind it. Tensors are `[N, heads, L, D]`, and causal masks are top-left aligned.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.backends import cuda

from seqfuse.ops.backends.base import QKV

aten = torch.ops.aten
CUDA_GRID_LIMIT = 65535  # the CUDA kernels put the batch and the heads on axes that end here


class Kernel(ABC):
    def __init__(self, causal: bool, scale: float) -> None:
        self.causal, self.scale = causal, scale

    @abstractmethod
    def forward(self, inputs: QKV) -> tuple[Tensor, Tensor]:
        """The output, and the log-sum-exp `[N, heads, L]`."""

    @abstractmethod
    def backward(self, inputs: QKV, out: Tensor, lse: Tensor, dout: Tensor) -> QKV: ...


class CpuFlash(Kernel):
    def forward(self, inputs: QKV) -> tuple[Tensor, Tensor]:
        op = aten._scaled_dot_product_flash_attention_for_cpu
        out, lse = op(*inputs, 0.0, self.causal, scale=self.scale)
        return out, lse

    def backward(self, inputs: QKV, out: Tensor, lse: Tensor, dout: Tensor) -> QKV:
        op = aten._scaled_dot_product_flash_attention_for_cpu_backward
        # In half precision it rounds the scores' gradient, and a norm weight's sum shows that.
        tensors = (tensor.to(lse.dtype) for tensor in (dout, *inputs, out))
        dq, dk, dv = op(*tensors, lse, 0.0, self.causal, scale=self.scale)
        return dq, dk, dv


class Cudnn(Kernel):
    def forward(self, inputs: QKV) -> tuple[Tensor, Tensor]:
        op = aten._scaled_dot_product_cudnn_attention
        out, lse, *_ = op(*map(_packed, inputs), None, True, 0.0, self.causal, scale=self.scale)
        return out, lse.view(out.shape[:3])

    def backward(self, inputs: QKV, out: Tensor, lse: Tensor, dout: Tensor) -> QKV:
        tensors = *map(_packed, (dout, *inputs, out)), lse.contiguous()[..., None]
        seed, lengths = _no_seed(out), (inputs[0].shape[2], inputs[1].shape[2])
        dq, dk, dv = aten._scaled_dot_product_cudnn_attention_backward(
            *tensors, seed, seed, None, None, None, *lengths, 0.0, self.causal, scale=self.scale
        )
        return dq, dk, dv


class Flash(Kernel):
    def forward(self, inputs: QKV) -> tuple[Tensor, Tensor]:
        op = aten._scaled_dot_product_flash_attention
        out, lse, *_ = op(*map(_packed, inputs), 0.0, self.causal, scale=self.scale)
        return out, lse

    def backward(self, inputs: QKV, out: Tensor, lse: Tensor, dout: Tensor) -> QKV:
        tensors = *map(_packed, (dout, *inputs, out)), lse.contiguous()
        lengths = inputs[0].shape[2], inputs[1].shape[2]
        state = out.new_empty(2, dtype=torch.uint64)  # of the generator: unread without dropout
        dq, dk, dv = aten._scaled_dot_product_flash_attention_backward(
            *tensors, None, None, *lengths, 0.0, self.causal, state, state[0], scale=self.scale
        )
        return dq, dk, dv


class Efficient(Kernel):
    def forward(self, inputs: QKV) -> tuple[Tensor, Tensor]:
        op = aten._scaled_dot_product_efficient_attention
        out, lse, *_ = op(*map(_packed, inputs), None, True, 0.0, self.causal, scale=self.scale)
        return out, lse[..., : out.shape[2]]

    def backward(self, inputs: QKV, out: Tensor, lse: Tensor, dout: Tensor) -> QKV:
        # It keeps the log-sum-exp in rows of a multiple of 32, padded with +inf.
        lse = torch.nn.functional.pad(lse, (0, -lse.shape[2] % 32), value=torch.inf).contiguous()
        tensors = *map(_packed, (dout, *inputs)), None, _packed(out), lse
        seed, wanted = _no_seed(out), [True, True, True, False]
        dq, dk, dv, _ = aten._scaled_dot_product_efficient_attention_backward(
            *tensors, seed, seed, 0.0, wanted, self.causal, scale=self.scale
        )
        return dq, dk, dv


def kernel_for(inputs: QKV, causal: bool, scale: float, backward: bool) -> Kernel | None:
    """The fastest of PyTorch's kernels that takes these tensors, if any does."""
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
        params = cuda.SDPAParams(q, k, v, None, 0.0, causal, q.shape[1] != k.shape[1])
        if torch.cuda.get_device_capability(q.device)[0] >= 9 and cuda.can_use_cudnn_attention(
            params
        ):
            return Cudnn(causal, scale)
        if cuda.can_use_flash_attention(params):
            return Flash(causal, scale)
        if q.shape[1] == k.shape[1] and cuda.can_use_efficient_attention(params):
            return Efficient(causal, scale)
    return None


def _packed(tensor: Tensor) -> Tensor:
    """Laid out as `[N, L, heads, D]` from an aligned address, which every CUDA kernel takes."""
    by_token = tensor.transpose(1, 2)
    if not by_token.is_contiguous() or tensor.storage_offset() % 8:
        by_token = by_token.clone(memory_format=torch.contiguous_format)
    return by_token.transpose(1, 2)


def _no_seed(like: Tensor) -> Tensor:
    return like.new_empty((), dtype=torch.int64)
