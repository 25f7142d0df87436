"""Faults at the seams with autograd, the compiler and `torch.nn`, on one device and on shards."""

import copy
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import seqfuse
from seqfuse.layout import cache
from tests.faults.reach import everywhere, run
from tests.support import DEVICE, reference
from tests.support.cases import Case
from tests.support.compare import assert_accurate, evaluate
from tests.support.sharded import average_gradients

CASE = Case((4, 5), heads=3, head_dim=8, window=(3, 2), norm=True, rope="adjacent")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_encoder_fast_path(mode, launches):
    stock = torch.nn.TransformerEncoderLayer(16, 2, 16, batch_first=True, device=DEVICE).eval()
    layer, x = seqfuse.convert(copy.deepcopy(stock)), CASE.random(2, 7, 16)
    with mode(), seqfuse.use_backend("fused"):
        torch.testing.assert_close(layer(x), stock(x))
    assert launches == ["block_forward"]


def fake_strides(setting):
    """On the meta device the ops run their fakes."""

    def strides(op, tensors, **options):
        leaves = [t.requires_grad_() for t in tensors.values()]
        sizes = (4,) * setting.ranks if setting.strategy else None
        outputs = op(**tensors, **options, parallel=setting.parallel(), shard_sizes=sizes)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        grads = torch.autograd.grad(outputs, leaves, [t.new_ones(t.shape) for t in outputs])
        return [(t.shape, t.stride(), t.dtype) for t in (*outputs, *grads)]

    for layout in ("transposed", "stepped"):
        case = setting.case(Case((4, 2), heads=2, head_dim=8, norm=True, layout=layout))
        attention = partial(seqfuse.attention, return_lse=setting.backend != "flash")
        block = partial(seqfuse.attention_block, num_heads=2)
        for op, real in ((attention, case.qkv()), (block, case.block())):
            fake = {
                name: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta")
                for name, t in real.items()
            }
            assert strides(op, real, window=(3, 2)) == strides(op, fake, window=(3, 2))


@everywhere(2, serial=True, quick=False)
def test_fake_strides(setting):
    run(setting, fake_strides)


def checkpointing(setting, reentrant):
    """Backward runs outside `use_backend`, so another backend may do the recomputing."""
    tensors, options = CASE.block(), CASE.options() | {"num_heads": 3, "dropout_p": 0.3}

    def plain(*values):
        return setting.block(**dict(zip(tensors, values, strict=True)), **options)

    def gradients(function):
        def on_backend(**given):
            torch.manual_seed(5)
            with seqfuse.use_backend(setting.backend):
                return function(*given.values())

        with seqfuse.use_backend("torch"):
            return evaluate(on_backend, tensors)

    saving = gradients(lambda *values: checkpoint(plain, *values, use_reentrant=reentrant))
    torch.testing.assert_close(saving, gradients(plain), rtol=1e-5, atol=1e-5)


@pytest.mark.more(except_for=3)
@everywhere(2, serial=True, flash=False)
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(setting, reentrant):
    run(setting, checkpointing, reentrant)


class Adapted(torch.nn.Module):
    """As LoRA wraps a layer: `weight` is still that of the base."""

    def __init__(self, base):
        super().__init__()
        self.base, self.weight, self.bias = base, base.weight, base.bias
        self.adapter = torch.nn.Linear(base.in_features, base.out_features, False).to(base.weight)

    def forward(self, x):
        return self.base(x) + self.adapter(x)


def wrapped_projection(setting, name):
    merged = seqfuse.nn.SelfAttention(24, 3, window=(3, 2), qk_norm=True, device=DEVICE)
    layer, x, calls = copy.deepcopy(merged), CASE.block()["x"], []
    setattr(layer, name, wrapper := Adapted(getattr(layer, name)))
    getattr(merged, name).weight.data += wrapper.adapter.weight
    other = layer.proj if name == "qkv" else layer.qkv
    other.register_forward_hook(lambda *_: calls.append(name))
    layer.parallel = setting.parallel()
    y, expected = seqfuse.gather(layer(seqfuse.split(x, 1)), 1), merged(x)
    (y.square().sum() + expected.square().sum()).backward()
    average_gradients(layer)
    assert calls == [name]
    torch.testing.assert_close(y, expected)
    grads = wrapper.adapter.weight.grad, getattr(merged, name).weight.grad
    torch.testing.assert_close(*grads, rtol=1e-5, atol=1e-4)


@everywhere(2, flash=False)
@pytest.mark.parametrize("name", ["qkv", "proj"])
def test_wrapped_projection(setting, name):
    run(setting, wrapped_projection, name)


def frozen_parts(setting):
    case = setting.case(replace(CASE, samples=1, heads=1))
    options = case.options() | {"num_heads": 1}
    block = partial(setting.block, **options)
    tensors = case.block()
    everything = evaluate(lambda **t: block(**t).square().sum(), tensors)
    assert not block(**tensors).requires_grad
    for name, tensor in tensors.items():
        alone = evaluate(lambda **t: block(**tensors | t).square().sum(), {name: tensor})
        torch.testing.assert_close(alone[f"gradient of {name}"], everything[f"gradient of {name}"])


@everywhere(2, serial=True, quick=False)
def test_frozen_parts(setting):
    run(setting, frozen_parts)


def frozen_inputs(setting):
    case = setting.case(Case((7,), heads=3, head_dim=8, causal=True))
    tensors = case.qkv()
    for name in tensors:
        ours, theirs = (
            lambda op=op, **t: op(
                **{n: v.to(*t.values()) for n, v in tensors.items()} | t, causal=True
            )
            for op in (setting.attention, reference.attention)
        )
        assert_accurate(ours, theirs, {name: tensors[name]})


@everywhere(2, serial=True)
def test_frozen_parts_of_q_k_and_v(setting):
    run(setting, frozen_inputs)


def inference_then_training_twice(setting, grid):
    """Tables that the first call caches must be fit to save, and backward must change nothing."""
    shape = {"window": (-1, 46), "rope": "halves", "rope_shape": (grid[1], 1, 8)}
    case = setting.case(Case(grid, samples=1, norm=True, causal=True, **shape))
    options, tensors = case.options() | {"num_heads": 2}, case.block()
    with mock.patch.object(cache, "TABLES", cache.Cache(cache.TABLES.limit)):
        with torch.inference_mode():
            served = setting.block(**tensors, **options)
        leaves = [t.requires_grad_() for t in tensors.values()]
        y = setting.block(**tensors, **options)
    assert torch.equal(served, y)
    once, twice = (
        torch.autograd.grad(y.square().sum(), leaves, retain_graph=True) for _ in range(2)
    )
    torch.testing.assert_close(once, twice)


@pytest.mark.more(except_for=3)
@everywhere(2, serial=True)
@pytest.mark.parametrize("grid", [(7, 3), (3, 47)])
def test_second_backward_after_inference(setting, grid):
    run(setting, inference_then_training_twice, grid)
