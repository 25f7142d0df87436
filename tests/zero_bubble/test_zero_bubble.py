"""B then W gives the gradients of one backward, for the same matmuls and exchanges."""

import copy
import gc
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import seqfuse
from seqfuse.compat.colossalai import backward_b, backward_w, deallocate_output_tensor
from tests.support.linears import Pair, mlp
from tests.support.ranks import on_ranks
from tests.support.splits import assert_splits, ours


@pytest.mark.parametrize(
    ("width", "order"),
    [
        (8, "B0 W0 B1 W1"),
        (8, "B0 B1 W0 W1"),
        pytest.param(4096, "B0 B1 W0 W1", marks=pytest.mark.slow),
    ],
)
def test_microbatches_interleave(width, order):
    model = nn.Linear(width, width, bias=width > 8)
    plain, inputs = copy.deepcopy(model), [torch.rand(width, width).requires_grad_() for _ in "01"]
    losses = [model(x).sum() for x in inputs]
    for kind, index in ((step[0], int(step[1])) for step in order.split()):
        if kind == "B":
            backward_b(losses[index], inputs[index], model)
        else:
            backward_w(losses[index], model)
            x = inputs[index].detach().requires_grad_()
            plain(x).sum().backward()
            assert_close(inputs[index].grad, x.grad)
        assert_close(*([p.grad for p in m.parameters()] for m in (model, plain)))


def test_three_linears_cost_three_matmuls_in_each_pass():
    b, w = assert_splits(nn.Sequential(*(nn.Linear(8, 8) for _ in range(3))), torch.randn(4, 8))
    assert b.flops == w.flops == 3 * 2 * 4 * 8 * 8


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        return dy @ weight.T, x.T @ dy


class Tangled(nn.Module):
    """Shared layers, a branch beside the input's, a foreign Function, hooks and dead ends."""

    def __init__(self):
        super().__init__()
        self.norm, self.twice, self.embed, self.gate = (
            nn.LayerNorm(6),
            *(nn.Linear(6, 6) for _ in "abc"),
        )
        self.foreign, self.alone, self.unused = (nn.Parameter(torch.randn(6, 6)) for _ in "abc")
        self.frozen = nn.Linear(6, 6).requires_grad_(False)

    def forward(self, x):
        for parameter in (self.norm.weight, self.twice.bias, self.gate.bias):
            if not parameter._backward_hooks:
                parameter.register_hook(lambda grad: grad * 3)
        time = self.embed(torch.ones(1, 6))
        x = self.twice(self.norm(x) * time).relu_()
        scale, shift = self.gate(time).chunk(2, 1)
        x = self.twice(self.frozen(self.norm(x + time)))
        x.register_hook(lambda grad: grad * 2)
        x = Product.apply(x, self.foreign) @ self.twice.weight
        return (x[:, :3] * scale + shift).sum() + self.alone.square().mean()


def test_a_tangled_graph_repeats_nothing():
    b, w = assert_splits(Tangled(), torch.randn(4, 6), [ours])
    assert b.flops and w.flops


def test_autocast_checkpoints_and_compiled_code():
    model, x = mlp(dtype=torch.float32), torch.randn(4, 5)
    assert_splits(model, x, [ours], torch.autocast("cpu", torch.bfloat16)(model.forward))
    with torch._functorch.config.patch(donated_buffer=False):
        assert_splits(model, x, [ours], torch.compile(model, backend="aot_eager"))
    expected, _ = [p.grad for p in model.parameters()], model.zero_grad()
    ours(checkpoint(model, x.requires_grad_(), use_reentrant=False).square().sum(), x, model)()
    assert_close([p.grad for p in model.parameters()], expected)


def test_an_input_inside_the_model_several_inputs_and_none():
    model, x, extra = mlp(), torch.randn(4, 5).double(), torch.randn(7).double().requires_grad_()
    hidden = model[0](x)
    expected = torch.autograd.grad(
        (model[1:](hidden) * extra).sum(), [hidden, extra, *model.parameters()]
    )
    hidden = model[0](x)
    ours((model[1:](hidden) * extra).sum(), [hidden, extra], model)()
    assert_close([t.grad for t in (hidden, extra, *model.parameters())], expected)
    backward_w((model(x) * extra).sum(), model)
    assert_close([p.grad / 2 for p in model.parameters()], expected[2:])
    assert_close(extra.grad, expected[1])
    model.zero_grad()
    hidden = model[:2](x)  # an earlier stage, whose graph must outlive the later one's W
    ours((model[2](hidden) * extra).sum(), hidden, model[2])()
    hidden.backward(hidden.grad)
    assert_close([p.grad for p in model.parameters()], expected[2:])


@pytest.mark.parametrize("hooks", [False, True])
@pytest.mark.parametrize("width", [8, pytest.param(8192, marks=pytest.mark.slow)])
def test_activations_are_freed(width, hooks):
    layers = [m for _ in range(3) for m in (nn.Linear(width, width, bias=False), nn.Tanh())]
    model, calls = nn.Sequential(*layers), []
    if hooks:
        for layer in layers:
            layer.register_forward_hook(lambda *_: calls.append("forward"))
            layer.register_full_backward_hook(lambda *_: calls.append("backward"))
    gc.disable()
    try:
        for _ in range(3):
            x = y = torch.rand(16, width, requires_grad=True)
            storages = [weakref.ref(x.untyped_storage())]
            for layer in layers:
                y = layer(y)
                storages.append(weakref.ref(y.untyped_storage()))
            y = y * 2
            storages.append(weakref.ref(y.untyped_storage()))
            loss = y.sum()
            backward_b(loss, x, model)
            assert sum(storage() is not None for storage in storages) == 5
            backward_w(loss, model)
            deallocate_output_tensor(x), deallocate_output_tensor(y)
            assert not any(storage() is not None for storage in storages)
            with pytest.raises(RuntimeError, match="second time"):
                backward_w(loss, model)
    finally:
        gc.enable()
    assert calls == (["forward"] * 6 + ["backward"] * 6) * 3 * hooks


def test_a_loss_that_never_gets_its_w_is_freed():
    model, x = seqfuse.nn.SelfAttention(8, 2), torch.randn(1, 3, 8, requires_grad=True)
    hidden = x * 2
    loss, storage = model(hidden).sum(), weakref.ref(hidden.untyped_storage())
    backward_b(loss, x, model)
    del loss, hidden
    assert storage() is None


def test_deallocation_and_misuse():
    model, x = nn.Linear(4, 4), torch.ones(2, 4, requires_grad=True)
    y = model(x)
    loss, node = y.sum(), y.grad_fn
    for call, kind, message in [
        (lambda: deallocate_output_tensor(y[0]), ValueError, "view"),
        (lambda: deallocate_output_tensor([y]), TypeError, "tensor"),
        (lambda: backward_b(y, x, model), ValueError, "scalar"),
        (lambda: backward_b(loss, x.detach(), model), ValueError, "x must require grad"),
        (lambda: backward_b(loss.detach(), x, model), ValueError, "no graph"),
        (lambda: backward_w(loss, None), TypeError, "model"),
        (lambda: [backward_b(loss, x, model) for _ in "12"], RuntimeError, "already"),
    ]:
        with pytest.raises(kind, match=message):
            call()
    deallocate_output_tensor(y)
    assert (y.shape, y.dtype, y.grad_fn) == ((1,), torch.float32, node)
    with pytest.raises(RuntimeError, match="Mismatch in shape"):
        y.backward(torch.ones(2, 4))
    torch.autograd.backward(get_gradient_edge(y), torch.ones(2, 4))
    assert model.bias.grad.tolist() == [2] * 4


def linears():
    for dim, whole, ring in [(None, False, False), (1, False, False), (1, True, True)]:
        pair = Pair(mlp(), whole, ring, sequence_dim=dim, chunks=2)
        b, w = assert_splits(pair, torch.randn(2, 3, 5, dtype=torch.float64))
        assert b.flops == w.flops and b.sent

    # What B left is used for its own cotangent only, and only while nothing has changed.
    x, weight = torch.randn(2, 3, 5, dtype=torch.float64, requires_grad=True), pair.column.weight
    pair.column.gather_output = False
    y = pair.column(x)
    dy = torch.randn_like(y)
    expected = torch.autograd.grad(y, weight, 2 * dy, retain_graph=True)
    for doubled in (lambda: 2 * dy, lambda: dy.mul_(2)):
        torch.autograd.grad(y, x, dy, retain_graph=True)
        assert_close(torch.autograd.grad(y, weight, doubled(), retain_graph=True), expected)


def test_parallel_linears():
    on_ranks(2, linears)


class Attending(nn.Module):
    """Each of our ways to attend, with every kind of parameter, and a context beside the input."""

    KINDS = ("fused", "windowed", "hooked", "function", "cross", "multihead", "memory", "joint")

    def __init__(self, kind, parallel=None):
        super().__init__()
        self.kind, self.parallel, self.first = kind, parallel, nn.Linear(8, 8)
        if kind in ("fused", "windowed", "hooked"):
            window = (4,) if kind == "windowed" else None
            self.layer = seqfuse.nn.SelfAttention(
                8, 4, window=window, qk_norm=True, parallel=parallel
            )
            if kind == "hooked":
                self.layer.qkv.register_forward_hook(lambda *_: None)
        elif kind == "joint":
            options = {"qk_norm": "rms_across_heads", "num_kv_heads": 2, "parallel": parallel}
            self.layer = seqfuse.nn.JointAttention(8, 4, **options)
        elif kind == "cross":
            self.layer = seqfuse.nn.CrossAttention(8, 4)
        elif kind == "function":
            self.layer = nn.Linear(8, 24)
        else:
            self.layer = seqfuse.nn.MultiheadAttention(8, 4, batch_first=True, parallel=parallel)
        self.bias = nn.Parameter(torch.randn(6, 6)) if kind in ("fused", "function") else None
        self.context, self.last = torch.randn(2, 3, 8), nn.Linear(8, 8)

    def forward(self, x):
        x = self.first(x)
        if self.kind == "function":
            q, k, v = self.layer(x).unflatten(2, (3, 4, 2)).unbind(2)
            y = seqfuse.attention(q, k, v, bias=self.bias, parallel=self.parallel).flatten(2)
        elif self.kind == "joint":
            y, y_context = self.layer(x, self.context)
            y = y + y_context.mean(1, keepdim=True)
        elif self.kind == "cross":
            y = self.layer(x, self.context)
        elif self.kind in ("multihead", "memory"):
            keys = x if self.kind == "multihead" else self.context
            y = self.layer(x, keys, keys, need_weights=False)[0]
        else:
            y = self.layer(x, bias=self.bias)
        return self.last(x + y)


def attention_splits(kind, parallel=None):
    model, x = Attending(kind, parallel), torch.randn(2, 6 if parallel is None else 3, 8)
    b, w = assert_splits(model, x)
    if parallel is None and kind in ("fused", "windowed", "multihead"):
        assert w.flops == 2 * 12 * 8 * (8 + 24 + 8 + 8)  # the weights' matmuls, and nothing else
    assert not w.attention_backwards
    return len(b.sent)


@pytest.mark.parametrize("kind", Attending.KINDS)
def test_attention_on_one_device(kind):
    attention_splits(kind)


def sharded_attention(strategy):
    parallel = seqfuse.SequenceParallel(strategy=strategy, chunks=2)
    kinds = {
        "windows": ["windowed"],
        "heads": ["fused", "memory", "joint"],
        "ring": ["fused", "function"],
    }
    for kind in kinds.get(strategy, Attending.KINDS):
        assert attention_splits(kind, parallel) or kind == "cross"
    if strategy != "windows":
        layer = seqfuse.nn.SelfAttention(8, 4, qk_norm=True, parallel=parallel)
        assert_splits(layer, torch.randn(2, 5, 8), call=lambda x: layer(x, replicated=(1, 1)))


@pytest.mark.parametrize(
    "strategy", ["heads", "windows", "ring", pytest.param("auto", marks=pytest.mark.slow)]
)
def test_sharded_attention(strategy):
    on_ranks(2, sharded_attention, strategy)


def test_triton_kernels_run_in_b_alone(launches):
    model, x = Attending("windowed"), torch.randn(2, 6, 8, requires_grad=True)
    with seqfuse.use_backend("fused"):
        losses = [model(x).sum() for _ in range(2)]
    launches.clear()
    expected, whole = torch.autograd.grad(losses[0], [x, *model.parameters()]), list(launches)
    backward_b(losses[1], x, model)
    assert whole and launches == 2 * whole
    backward_w(losses[1], model)
    assert launches == 2 * whole
    assert_close([t.grad for t in (x, *model.parameters())], expected)


def test_a_layer_that_is_used_twice():
    layer, x = seqfuse.nn.SelfAttention(8, 2, qk_norm=True), torch.randn(2, 6, 8)
    assert_splits(layer, x, call=lambda x: layer(layer(x)))


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--store"]])
def test_the_example(options):
    example = Path(__file__).parents[2] / "examples" / "zero_bubble.py"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    done = subprocess.run(
        [*torchrun, example, *options], capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0 and "OK" in done.stdout, done.stdout + done.stderr


def under_fsdp():
    model, x = fully_shard(nn.Linear(4, 4)), torch.randn(2, 4, requires_grad=True)
    with pytest.raises(TypeError, match="sharded by FSDP"):
        backward_b(model(x).sum(), x, model)


def test_fsdp_is_refused():
    on_ranks(2, under_fsdp)
