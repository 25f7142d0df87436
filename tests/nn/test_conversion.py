"""`convert`, and our module inside torch's transformer layers."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.fx
from torch import nn
from torch.nn.utils import parametrize

import seqfuse
from seqfuse.nn import MultiheadAttention
from seqfuse.ops import api
from tests.support import DEVICE
from tests.support.ranks import on_ranks
from tests.support.sharded import average_gradients

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
PADDING = torch.arange(7, device=DEVICE) >= torch.tensor([[7], [4]], device=DEVICE)
CAUSAL = torch.ones(5, 5, dtype=torch.bool, device=DEVICE).triu(1)


def random(*shape):
    return torch.randn(shape).to(DEVICE)


def encoder():
    layer = nn.TransformerEncoderLayer(16, 2, 16, 0.0, batch_first=True, device=DEVICE)
    return nn.TransformerEncoder(layer, 2)


def transformer():
    return nn.Transformer(16, 2, 1, 1, 16, 0.0, batch_first=True, device=DEVICE)


def test_everything_but_the_class_is_kept():
    model, calls, x = encoder(), [], random(2, 7, 16)
    first, second = (layer.self_attn for layer in model.layers)
    second.in_proj_weight = first.in_proj_weight
    second.eval().out_proj.bias.requires_grad_(False)
    first.register_forward_hook(lambda *_: calls.append(1))
    parameters, names = list(model.parameters()), list(model.state_dict())
    optimizer, before = torch.optim.SGD(parameters, 1.0), first.in_proj_weight.clone()

    assert seqfuse.convert(seqfuse.convert(model)) is model
    assert [layer.self_attn for layer in model.layers] == [first, second]
    assert type(first) is type(second) is MultiheadAttention
    assert vars(first).keys() == vars(MultiheadAttention(16, 2)).keys()
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert list(model.state_dict()) == names
    assert (first.training, second.training) == (True, False)
    assert len(second._forward_pre_hooks) == 1
    (model(x) * x).sum().backward()
    optimizer.step()
    assert calls == [1]
    assert not torch.equal(second.in_proj_weight, before)


@pytest.mark.parametrize("mode", ["train", "no_grad", "frozen", "autocast"])
@pytest.mark.parametrize("padding", [None, PADDING], ids=["whole", "padded"])
def test_a_transformer_reaches_the_kernels(padding, mode, launches):
    stock, source, target = transformer(), random(2, 7, 16), random(2, 5, 16)
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    model = seqfuse.convert(copy.deepcopy(stock)).train(mode == "train")
    model.requires_grad_(mode != "frozen")
    with torch.autocast(DEVICE.type, torch.bfloat16, mode == "autocast"):
        expected = stock(source, target, tgt_mask=CAUSAL, **masks)
        with seqfuse.use_backend("fused"), torch.set_grad_enabled(mode in ("train", "frozen")):
            got = model(source, target, tgt_mask=CAUSAL, **masks)
    limits = {"rtol": 0.02, "atol": 0.02} if mode == "autocast" else {}
    torch.testing.assert_close(got, expected, **limits)
    assert len(launches) == 3
    assert launches[:2] == ["block_forward"] * 2


def test_a_layer_swapped_by_hand_takes_the_encoders_nested_tensors():
    stock, x, nested = encoder().eval(), random(2, 7, 16), []
    model = copy.deepcopy(stock)
    for layer in model.layers:
        state = layer.self_attn.state_dict()
        layer.self_attn = MultiheadAttention(16, 2, batch_first=True, device=DEVICE)
        layer.self_attn.load_state_dict(state)
    with torch.no_grad(), mock.patch.object(api, "attend_block", wraps=api.attend_block) as op:
        torch.testing.assert_close(model(x, None, PADDING), stock(x, None, PADDING))
        assert op.call_count == 2
        layer.self_attn.register_forward_pre_hook(lambda _, args: nested.append(args[0].is_nested))
        model(x, None, PADDING)
        seqfuse.convert(model)(x, None, PADDING)
    assert nested == [True, False]


def test_a_float_mask_in_inference():
    stock, x, mask = encoder(), random(2, 7, 16), random(7, 7)
    model, expected = seqfuse.convert(copy.deepcopy(stock)).eval(), stock(x, mask)
    with torch.no_grad():
        torch.testing.assert_close(model(x, mask), expected)


class Named(nn.MultiheadAttention):
    def name(self):
        return "mine"


class OwnForward(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x)[0]


@pytest.mark.parametrize("kind", [nn.MultiheadAttention, Named])
def test_subclasses_and_parametrizations_survive(kind, launches):
    layer, x = kind(16, 2, device=DEVICE), random(3, 2, 16)
    parametrize.register_parametrization(layer, "in_proj_weight", nn.Tanh())
    expected = layer(x, x, x, need_weights=False)
    seqfuse.convert(layer)
    with seqfuse.use_backend("fused"):
        torch.testing.assert_close(layer(x, x, x, need_weights=False), expected)
        parametrize.remove_parametrizations(layer, "in_proj_weight")
        for clone in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
            assert isinstance(clone, kind)
            torch.testing.assert_close(clone(x, x, x, need_weights=False), expected)
    assert launches == ["block_forward"] * 3


def with_attribute(name):
    layer = nn.MultiheadAttention(16, 2)
    setattr(layer, name, print)
    return layer


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: OwnForward(16, 2), "is a OwnForward, which has its own forward"),
        (lambda: with_attribute("forward"), "has had its forward replaced"),
        (lambda: with_attribute("parallel"), "already has an attribute"),
        (lambda: torch.jit.script(nn.MultiheadAttention(16, 2)), "is compiled by TorchScript"),
    ],
)
def test_one_refusal_changes_nothing(build, reason):
    model = nn.ModuleDict({"good": encoder(), "bad": build()})
    with pytest.raises(TypeError, match=f"bad {reason}"):
        seqfuse.convert(model)
    assert not any(isinstance(module, MultiheadAttention) for module in model.modules())
    assert model.good.use_nested_tensor


def test_bad_arguments():
    with pytest.raises(TypeError, match="model must be"):
        seqfuse.convert([encoder()])
    with pytest.raises(ValueError, match=r"parallel\.dim"):
        seqfuse.convert(encoder(), seqfuse.SequenceParallel(dim=2))
    with pytest.raises(ValueError, match=r"no nn\.MultiheadAttention"):
        seqfuse.convert(nn.Linear(2, 2), seqfuse.SequenceParallel())
    with pytest.warns(UserWarning, match=r"no nn\.MultiheadAttention"):
        seqfuse.convert(nn.Linear(2, 2))


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
def test_torchscript_is_refused():
    with pytest.raises(RuntimeError, match="does not support TorchScript"):
        torch.jit.script(seqfuse.convert(encoder()))


class Attends(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = MultiheadAttention(16, 2, device=DEVICE)

    def forward(self, x):
        return self.layer(x, x, x, need_weights=False)[0]


def test_fx_needs_it_as_a_leaf():
    class Tracer(torch.fx.Tracer):
        def is_leaf_module(self, module, name):
            return isinstance(module, MultiheadAttention) or super().is_leaf_module(module, name)

    model, x = Attends(), random(3, 2, 16)
    with pytest.raises(TypeError, match="query must be a tensor, got Proxy"):
        torch.fx.symbolic_trace(model)
    assert torch.equal(torch.fx.GraphModule(model, Tracer().trace(model))(x), model(x))


def loss_curves(backend, parallel):
    """An encoder and a decoder learn to reverse a sequence; the optimiser predates `convert`."""
    stock, source = transformer(), random(2, 7, 16)
    masks = {"src_key_padding_mask": PADDING, "memory_key_padding_mask": PADDING}
    target, goal, curves = random(2, 5, 16), source[:, :5].flip(1), []
    for model in (copy.deepcopy(stock), stock):
        optimizer, inputs = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), (source, target)
        sharded = parallel is not None and model is not stock
        if model is not stock:
            seqfuse.convert(model, parallel)
        if sharded:
            inputs = [seqfuse.split(x, 1) for x in inputs]
        curves.append([])
        for _ in range(50):
            with seqfuse.use_backend(backend):
                out = model(*inputs, tgt_mask=CAUSAL, **masks)
            loss = nn.functional.mse_loss(seqfuse.gather(out, 1) if sharded else out, goal)
            optimizer.zero_grad()
            loss.backward()
            if sharded:
                average_gradients(model)
            optimizer.step()
            curves[-1].append(loss.item())
    assert curves[1][-1] < curves[1][0] / 4
    torch.testing.assert_close(*curves, rtol=1e-4, atol=0)


@pytest.mark.parametrize("backend", ["torch", pytest.param("fused", marks=pytest.mark.slow)])
def test_the_same_loss_curve(backend, launches):
    loss_curves(backend, None)
    assert launches.count("block_forward") == (100 if backend == "fused" else 0)


@pytest.mark.slow
def test_the_same_loss_curve_on_shards():
    on_ranks(3, loss_curves, "torch", seqfuse.SequenceParallel())
