"""A score that is NaN or +inf makes its query's results NaN, on every backend, and never zero."""

import pytest
import torch

import seqfuse
from tests.support import BACKENDS
from tests.support.cases import Case


def assert_only_the_first_query_is_nan(tensors, **options):
    q = tensors["q"].requires_grad_()
    out, lse = seqfuse.attention(**tensors, return_lse=True, **options)
    (dq,) = torch.autograd.grad(out, q, torch.ones_like(out))
    for result in (out, dq):
        assert result[:, 0].isnan().all()
        assert result[:, 1:].isfinite().all()
    assert not lse[:, 0].isfinite().any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("keys", [1, 2, 7, 15, 16, 33])
def test_pytorchs_kernels(keys, value, dtype):
    tensors = Case((3,), dtype=dtype, key_grid=(keys,)).qkv()
    tensors["q"][:, 0, :, 0], tensors["k"][:, 0, :, 0] = value, 1
    with seqfuse.use_backend("torch"):
        for causal in (False, True):
            assert_only_the_first_query_is_nan(tensors, causal=causal)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"key_lengths": [2]}])
@pytest.mark.parametrize("keys", [5, 130])
def test_every_backend(keys, options, backend):
    tensors = Case((5,), samples=1, heads=1, key_grid=(keys,)).qkv()
    tensors["q"][:, 0, :, 0] = torch.nan
    with seqfuse.use_backend(backend):
        assert_only_the_first_query_is_nan(tensors, **options)


def test_a_log_sum_exp_that_really_is_zero():
    q, k, v = Case((4,)).qkv().values()
    with seqfuse.use_backend("torch"):
        out = seqfuse.attention(0 * q, k, v, causal=True)
    counts = torch.arange(1, 5, device=v.device)[:, None, None]
    torch.testing.assert_close(out, v.cumsum(1) / counts)
