"""Our calls of PyTorch's private attention operators. Without a GPU, their shapes only."""

import pytest
import torch

from seqfuse.ops.backends.pytorch import sdpa
from tests.support import DEVICE, ON_GPU, reference
from tests.support.cases import Case


@pytest.mark.parametrize("kernel", [sdpa.Cudnn, sdpa.Flash, sdpa.Efficient])
def test_cuda_operators_take_our_arguments(kernel):
    q, k = (torch.empty(2, 4, n, 72, dtype=torch.half, device="meta") for n in (50, 70))
    out, lse = kernel(False, 0.1).forward((q, k, k))
    assert (out.shape, lse.shape) == (q.shape, q.shape[:3])
    grads = kernel(False, 0.1).backward((q, k, k), out, lse, out)
    assert [grad.shape for grad in grads] == [q.shape, k.shape, k.shape]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "kernel", [sdpa.Cudnn, sdpa.Flash, sdpa.Efficient] if ON_GPU else [sdpa.CpuFlash]
)
def test_operators_give_the_log_sum_exp_and_gradients(kernel, causal):
    tensors = Case((70,), head_dim=72, dtype=torch.float16).qkv()
    leaves = [t.double().requires_grad_() for t in tensors.values()]
    out, lse = reference.attention(*leaves, causal=causal, return_lse=True)
    dout = torch.randn(out.shape, device=DEVICE).half()
    expected = out, lse, *torch.autograd.grad(out, leaves, dout.double())

    inputs, fused = tuple(t.transpose(1, 2) for t in tensors.values()), kernel(causal, 72**-0.5)
    result = fused.forward(inputs)
    got = *result, *fused.backward(inputs, *result, dout.transpose(1, 2))
    got = [t.transpose(1, 2).double() for t in got]
    torch.testing.assert_close(got, list(expected), rtol=0, atol=4 * torch.finfo(torch.half).eps)
