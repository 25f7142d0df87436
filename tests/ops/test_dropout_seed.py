"""A compiled backward drops the weights that its forward dropped, whatever it computes again."""

import pytest
import torch
from torch._functorch import config
from torch.utils.checkpoint import checkpoint

import seqfuse
from tests.support import DEVICE

slow = pytest.mark.slow


def dropped_weights(q, k, v):
    return seqfuse.scaled_dot_product_attention(q, k, v, dropout_p=0.5)


def checkpointed(q, k, v):
    return checkpoint(dropped_weights, q, k, v, use_reentrant=False)


def assert_one_mask_per_call(function, compiler):
    """With v the identity, the output is the weights, and so gives v's gradient."""
    torch.compiler.reset()
    q, k, *cotangents = torch.randn(4, 1, 2, 8, 8, device=DEVICE)
    v = torch.eye(8, device=DEVICE).repeat(1, 2, 1, 1).requires_grad_()
    twice = torch.compile(
        lambda *qkv: (function(*qkv), function(*qkv)), fullgraph=True, backend=compiler
    )
    outs, later = twice(q, k, v), twice(q, k, v)
    assert not torch.equal(*outs)
    assert not torch.equal(outs[0], later[0])
    expected = sum(out.mT @ cotangent for out, cotangent in zip(outs, cotangents, strict=True))
    torch.testing.assert_close(torch.autograd.grad(outs, v, cotangents)[0], expected)


@pytest.mark.parametrize(
    ("function", "budget", "compiler"),
    [
        (dropped_weights, 0.5, "aot_eager"),
        (dropped_weights, 0.0, "aot_eager"),
        (checkpointed, 0.01, "aot_eager"),
        (dropped_weights, 0.5, "inductor"),
        pytest.param(dropped_weights, 0.01, "inductor", marks=slow),
        pytest.param(dropped_weights, 0.0, "inductor", marks=slow),
        pytest.param(checkpointed, 1.0, "inductor", marks=slow),
        pytest.param(checkpointed, 0.5, "inductor", marks=slow),
        pytest.param(checkpointed, 0.0, "inductor", marks=slow),
    ],
)
def test_a_memory_budget(function, budget, compiler):
    with config.patch(activation_memory_budget=budget):
        assert_one_mask_per_call(function, compiler)


def test_an_exported_program_under_a_memory_budget():
    class Attention(torch.nn.Module):
        def forward(self, q, k, v):
            return dropped_weights(q, k, v)

    example = tuple(torch.randn(1, 2, 8, 8, device=DEVICE) for _ in range(3))
    program = torch.export.export(Attention(), example).module()
    with config.patch(activation_memory_budget=0.5):
        assert_one_mask_per_call(program, "aot_eager")
