"""`torch.func`, forward mode, double backward and traces give the right derivative, or refuse."""

import io
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import seqfuse
from tests.support import DEVICE
from tests.support.ranks import on_ranks


def layer_and_input(frozen=True, **options):
    layer = seqfuse.nn.SelfAttention(8, 2, qk_norm=True, device=DEVICE, **options)
    return layer.requires_grad_(not frozen), torch.randn(2, 6, 8, device=DEVICE)


def column(frozen=True):
    layer = seqfuse.nn.ColumnParallelLinear(8, 8, sequence_dim=1, device=DEVICE)
    return partial(layer.requires_grad_(not frozen), shard_sizes=(6, 6))


def tangent(function, x):
    return torch.func.jvp(lambda x: x + function(x), (x,), (x.cos(),))[1]


def dual(function, x):
    with forward_ad.dual_level():
        return function(forward_ad.make_dual(x, x.cos()))


def gradient(function, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(function(x).square().sum(), x)[0]


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("way", ["eager", "compiled", "exported"])
@pytest.mark.parametrize("derivative", [tangent, dual])
def test_forward_mode_is_refused(derivative, way, frozen):
    torch.compiler.reset()
    layer, x = layer_and_input(frozen)
    if way == "exported":
        layer = torch.export.export(layer, (x,)).module()
    if way == "compiled":
        derivative = torch.compile(derivative, backend="aot_eager")
    # A compiled graph that records a backward refuses a dual tensor by itself.
    ours = frozen or way != "compiled"
    reason = "attention_block has no forward-mode" if ours else "forward.mode"
    with pytest.raises(NotImplementedError, match=reason):
        derivative(layer, x)


def test_a_tangent_may_pass_the_layer_by():
    layer, x = layer_and_input()
    torch.testing.assert_close(tangent(lambda y: y * layer(x), x), (1 + layer(x)) * x.cos())


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacrev])
def test_reverse_mode_in_torch_func_is_refused(transform):
    layer, x = layer_and_input()
    with pytest.raises(NotImplementedError, match="cannot differentiate seqfuse::attention_block"):
        transform(lambda x: layer(x).sum())(x)


@pytest.mark.parametrize("frozen", [True, False])
def test_backward_after_vmap(frozen):
    layer, x = layer_and_input(frozen, window=(4,))
    torch.testing.assert_close(gradient(torch.vmap(layer), x[:, None])[:, 0], gradient(layer, x))


def saved_and_loaded(function, x):
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(function, x), file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("trace", [saved_and_loaded, lambda layer, x: make_fx(layer)(x)])
@pytest.mark.parametrize("gradients", [False, True])
def test_backward_after_a_trace(trace, gradients):
    layer, x = layer_and_input(frozen=False, window=(4,))
    with torch.set_grad_enabled(gradients):
        traced = trace(layer, x)
    torch.testing.assert_close(gradient(traced, x), gradient(layer, x))


def assert_no_second_derivative(function, x):
    """A gradient penalty beside a linear loss, whose cotangent is constant."""
    x = x.detach().requires_grad_()
    loss = function(x).sum()
    (grad,) = torch.autograd.grad(loss, x, create_graph=True)
    with pytest.raises(NotImplementedError, match="seqfuse has no second derivative"):
        (loss + grad.square().sum()).backward()


def test_a_second_derivative_is_refused():
    layer, x = layer_and_input()
    assert_no_second_derivative(layer, x)
    assert_no_second_derivative(lambda x: seqfuse.scaled_dot_product_attention(x, x, x), x)


def on_shards():
    parallel = seqfuse.SequenceParallel()
    layer, x = layer_and_input(parallel=parallel)
    x = x + torch.distributed.get_rank()
    for function in (layer, column(), partial(seqfuse.gather, dim=1)):
        for derivative in (tangent, dual):
            with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
                derivative(function, x)
    torch.testing.assert_close(gradient(torch.vmap(layer), x[:, None])[:, 0], gradient(layer, x))

    linear = column(frozen=False)
    with torch.no_grad():
        traced = make_fx(lambda x: linear(x))(x)
    grads = (torch.autograd.grad(f(x).square().sum(), linear.func.weight) for f in (traced, linear))
    torch.testing.assert_close(*grads)

    assert_no_second_derivative(linear, x)
    attention = partial(seqfuse.attention, parallel=parallel)
    assert_no_second_derivative(lambda x: attention(x, x, x), x.unflatten(-1, (2, 4)))


def test_on_shards():
    on_ranks(2, on_shards)
