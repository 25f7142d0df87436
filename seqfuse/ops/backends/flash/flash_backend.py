"""The core of the `flash` backend: attention through flash-attn's variable-length API.

Written against the source of flash-attn 2.8.3. It does no norm and no RoPE.
"""

import importlib
from types import ModuleType

import torch
from torch import Tensor

from seqfuse.layout.spec import Spec, SpecGrads
from seqfuse.ops.backends.base import Attended, Cotangents
from seqfuse.ops.backends.flash.varlen import Batch, Packed, Plan, plan
from seqfuse.ops.projections import QKV

OLDEST_VERSION = (2, 8)
VECTOR = 8  # its kernels load 16 bytes at a time: it checks the head size, but no stride or address
MOST_SEQUENCES = 65535  # they lie along the second axis of the CUDA grid
INSTEAD = "use the 'torch' or 'auto' backend"


def unsupported_reason(dtype: torch.dtype) -> Exception | None:
    """Why flash-attn cannot run on `dtype` here, as the error to raise."""
    if dtype not in (torch.float16, torch.bfloat16):
        name = str(dtype).removeprefix("torch.")
        return TypeError(
            f"the 'flash' backend takes float16 or bfloat16, got dtype {name}: {INSTEAD}"
        )
    try:
        _interface()
    except ImportError as error:  # also raised by a build for another version of torch
        return RuntimeError(
            f"the 'flash' backend needs flash-attn ({error}): install seqfuse[flash], or {INSTEAD}"
        )
    return None


class FlashAttention:
    """The `Core` that attends with flash-attn."""

    features = frozenset(
        {"window", "causal", "key_lengths", "packed keys", "grouped heads", "return_lse", "cache"}
    )

    def forward(self, inputs: QKV, result: Attended, spec: Spec) -> None:
        batches = _plan(inputs, spec)
        if not batches.covers_queries:
            result.clear()
        for batch in batches.batches:
            out, lse, _ = _interface().flash_attn_varlen_func(
                *_operands(inputs, batch, spec), **_options(batch, spec), return_attn_probs=True
            )
            batch.queries.put(result.out, out[..., : result.out.shape[-1]])
            batch.queries.put(result.lse, lse.T)

    def backward(
        self,
        inputs: QKV,
        result: Attended,
        cotangents: Cotangents,
        grads: QKV,
        spec: Spec,
        sums: SpecGrads,
    ) -> None:
        if cotangents.lse is not None:
            raise ValueError(
                "the 'flash' backend has no gradient for the log-sum-exp (return_lse): "
                f"detach it, or {INSTEAD}"
            )
        batches = _plan(inputs, spec)
        if not batches.covers_queries:
            grads[0].zero_()
        if not batches.covers_keys:
            grads[1].zero_()
            grads[2].zero_()
        for batch in batches.batches:
            rows, keys = batch.queries, batch.keys
            found = _backward(
                _aligned(rows, cotangents.out),
                _operands(inputs, batch, spec),
                Attended(_aligned(rows, result.out), rows.take(result.lse).T.contiguous()),
                _options(batch, spec),
            )
            dq, dk, dv = (grad[..., : result.out.shape[-1]] for grad in found)
            rows.put(grads[0], _signed(dq, spec.scale))
            for total, grad in ((grads[1], dk), (grads[2], dv)):
                keys.put(total, keys.take(total) + grad if batch.shares_keys else grad)


def _interface() -> ModuleType:
    interface = importlib.import_module("flash_attn.flash_attn_interface")
    version = importlib.import_module("flash_attn").__version__
    if tuple(map(int, version.split(".")[:2])) < OLDEST_VERSION:
        raise ImportError(f"version {version} is older than {'.'.join(map(str, OLDEST_VERSION))}")
    return interface


def _backward(dout: Tensor, inputs: QKV, result: Attended, options: dict[str, object]) -> QKV:
    """dq, dk and dv, by the private function: the public one needs autograd, which is off."""
    dq, dk, dv = (tensor.new_empty(tensor.shape) for tensor in inputs)
    _interface()._flash_attn_varlen_backward(
        dout, *inputs, *result, dq, dk, dv, **options,
        window_size_left=-1, window_size_right=-1, softcap=0.0, alibi_slopes=None,
        deterministic=torch.are_deterministic_algorithms_enabled(),
    )  # fmt: skip
    return dq, dk, dv


def _plan(inputs: QKV, spec: Spec) -> Plan:
    return plan(spec, inputs[0], inputs[1], MOST_SEQUENCES)


def _options(batch: Batch, spec: Spec) -> dict[str, object]:
    return {
        "cu_seqlens_q": batch.queries.offsets,
        "cu_seqlens_k": batch.keys.offsets,
        # 1 would select a decoding path under GQA, whose log-sum-exp has another shape.
        "max_seqlen_q": max(2, batch.queries.longest),
        "max_seqlen_k": batch.keys.longest,
        "dropout_p": 0.0,
        "softmax_scale": abs(spec.scale) or 1.0,
        "causal": batch.causal,
    }


def _operands(inputs: QKV, batch: Batch, spec: Spec) -> QKV:
    q = _signed(_aligned(batch.queries, inputs[0]), spec.scale)
    return q, _aligned(batch.keys, inputs[1]), _aligned(batch.keys, inputs[2])


def _signed(x: Tensor, scale: float) -> Tensor:
    """`x` times the sign of `scale`. flash-attn scales after it masks, so needs a positive one."""
    return x if scale > 0 else x * (-1 if scale < 0 else 0)


def _aligned(rows: Packed, tensor: Tensor) -> Tensor:
    """`rows` of `tensor`, with every head in whole vectors. Zeros change no score."""
    x = rows.take(tensor)
    if missing := -x.shape[-1] % VECTOR:
        return torch.nn.functional.pad(x, (0, missing)).contiguous()
    misplaced = x.data_ptr() // x.itemsize % VECTOR or any(s % VECTOR for s in x.stride()[:2])
    return x.clone(memory_format=torch.contiguous_format) if misplaced or x.stride(2) != 1 else x
