"""B and W on the device. On a GPU, autograd runs backward on a thread of its own."""

import pytest
import torch
from torch import nn

import seqfuse
from seqfuse.compat.colossalai import backward_b, backward_w
from seqfuse.kernels.runtime.launch import recording
from tests.support import DEVICE
from tests.support.linears import Pair, mlp
from tests.support.ranks import on_ranks


def assert_microbatches_split(model, shape):
    """B, B, W and W give the gradients of one backward. Returns the kernels of the Bs."""
    dtype = next(model.to(DEVICE).parameters()).dtype
    inputs = [torch.randn(shape).to(DEVICE, dtype).requires_grad_() for _ in range(2)]
    leaves = [*inputs, *model.parameters()]
    expected = torch.autograd.grad(sum(model(x).square().sum() for x in inputs), leaves)

    losses = [model(x).square().sum() for x in inputs]
    with recording() as in_b:
        for loss, x in zip(losses, inputs, strict=True):
            backward_b(loss, x, model)
    assert all(parameter.grad is None for parameter in model.parameters())
    with recording() as in_w:
        for loss in losses:
            backward_w(loss, model)
    assert not in_w
    torch.testing.assert_close([leaf.grad for leaf in leaves], list(expected))
    return in_b


def stage(parallel=None):
    attention = seqfuse.nn.SelfAttention(16, 2, window=(4,), qk_norm=True, parallel=parallel)
    return nn.Sequential(nn.Linear(16, 16), attention, nn.Linear(16, 16))


@pytest.mark.parametrize("backend", ["torch", "fused"])
def test_attention_on_one_device(backend):
    with seqfuse.use_backend(backend):
        kernels = assert_microbatches_split(stage(), (1, 6, 16))
    assert ("short_backward" in kernels) == (backend == "fused")


def sharded_attention(strategy):
    parallel = seqfuse.SequenceParallel(strategy=strategy, chunks=2)
    assert_microbatches_split(stage(parallel), (2, 3, 16))


@pytest.mark.parametrize("strategy", ["heads", "windows", "ring"])
def test_sharded_attention(strategy):
    on_ranks(2, sharded_attention, strategy)


def sharded_linears():
    assert_microbatches_split(Pair(mlp().to(DEVICE), sequence_dim=1, chunks=2), (2, 3, 5))


def test_sharded_linears():
    on_ranks(2, sharded_linears)
