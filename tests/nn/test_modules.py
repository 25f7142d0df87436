import copy

import peft
import pytest
import torch
from torch.nn.utils import parametrize, prune

import seqfuse
from seqfuse.nn import CrossAttention, SelfAttention
from tests.support import BACKENDS, DEVICE, reference
from tests.support.cases import Case
from tests.support.compare import assert_accurate, evaluate
from tests.support.ranks import on_ranks
from tests.support.sharded import average_gradients

CASE = Case((4, 5), window=(3, 2), shift=(1, 0), causal=True, rope="adjacent", norm=True)
STATE = {
    "qkv.weight": "qkv_weight", "qkv.bias": "qkv_bias", "q_norm.weight": "q_norm_weight",
    "k_norm.weight": "k_norm_weight", "proj.weight": "out_weight", "proj.bias": "out_bias",
}  # fmt: skip


def layer_for(case, **more):
    options = {"window": case.window, "shift": case.shift, "causal": case.causal}
    return SelfAttention(32, 2, **options, qk_norm=True, norm_eps=0.01, device=DEVICE, **more)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("hooked", [None, "qkv", "k_norm", "proj"])
def test_self_attention(hooked, backend, launches):
    layer, options, calls = layer_for(CASE), CASE.options(), []
    assert list(layer.state_dict()) == list(STATE)
    if hooked:
        layer.get_submodule(hooked).register_forward_hook(lambda *_: calls.append(hooked))

    def ours(x, **tensors):
        state = {key: tensors[name] for key, name in STATE.items()}
        return torch.func.functional_call(layer, state, (x,), {"rope": options["rope"]})

    def theirs(**tensors):
        return reference.attention_block(**tensors, **options, num_heads=2, norm_eps=0.01)

    with seqfuse.use_backend(backend):
        assert_accurate(ours, theirs, CASE.block())
    assert calls == ([hooked] if hooked else [])
    assert ("block_forward" in launches) == (backend == "fused" and not hooked)


class Doubled(torch.nn.Module):
    def forward(self, weight):
        return 2 * weight


def patch_forward(linear):
    linear.forward = lambda x: torch.nn.functional.linear(x, 2 * linear.weight, linear.bias)


@pytest.mark.parametrize(
    "double",
    [
        patch_forward,
        lambda linear: parametrize.register_parametrization(linear, "weight", Doubled()),
        lambda linear: prune.custom_from_mask(linear, "weight", torch.full_like(linear.weight, 2)),
    ],
    ids=["patched", "parametrized", "pruned"],
)
def test_a_changed_projection_is_called(double):
    layer, x = layer_for(CASE), CASE.block()["x"]
    expected = copy.deepcopy(layer)
    expected.qkv.weight.data *= 2
    double(layer.qkv)
    for _ in range(2):  # a pruned weight that is read without its hook fails the second time
        y = layer(x)
        y.sum().backward()
        torch.testing.assert_close(y, expected(x))


def lora(parallel):
    config = peft.LoraConfig(r=2, target_modules=["qkv", "proj"], init_lora_weights=False)
    single = peft.get_peft_model(layer_for(CASE), config)
    layer, x = copy.deepcopy(single), CASE.block()["x"]
    layer.base_model.model.parallel = parallel
    y = seqfuse.gather(layer(seqfuse.split(x, 1)), 1) if parallel else layer(x)
    with single.disable_adapter():
        assert (y - single(x)).abs().max() > 0.01
    torch.testing.assert_close(y, copy.deepcopy(single).merge_and_unload()(x))
    y.square().sum().backward()
    single(x).square().sum().backward()
    if parallel:
        average_gradients(layer)
    grads = [[p.grad for p in model.parameters() if p.requires_grad] for model in (layer, single)]
    assert len(grads[0]) == 4
    assert all(grad.any() for grad in grads[0])
    torch.testing.assert_close(*grads, rtol=1e-5, atol=1e-4)


def test_lora():
    lora(None)
    on_ranks(2, lora, seqfuse.SequenceParallel())


def test_dropout_only_in_training():
    layers = SelfAttention(8, 2, dropout=0.5), CrossAttention(8, 2, dropout=0.5)
    x = torch.randn(2, 6, 8)
    for layer, arguments in zip(layers, ((x,), (x, x)), strict=True):
        assert not torch.equal(layer(*arguments), layer(*arguments))
        assert torch.equal(layer.eval()(*arguments), layer(*arguments))


def cross_reference(layer, x, texts):
    rows = []
    for tokens, text in zip(x, texts, strict=True):
        q = layer.q_linear(tokens)[None].unflatten(-1, (layer.num_heads, -1))
        k, v = layer.kv_linear(text)[None].unflatten(-1, (2, *q.shape[-2:])).unbind(-3)
        rows.append(layer.proj(reference.attention(q, k, v).flatten(-2)))
    return torch.cat(rows)


@pytest.mark.more(except_for=4)
@pytest.mark.parametrize("backend", ["torch", "fused"])
@pytest.mark.parametrize("lengths", [[3, 0, 5], torch.tensor([70, 1, 2], device=DEVICE), None])
@pytest.mark.parametrize("packed", [False, True])
def test_cross_attention(packed, lengths, backend, launches):
    layer = CrossAttention(24, 2, context_dim=10, device=DEVICE)
    counts = [70] * 3 if lengths is None else [int(n) for n in lengths]
    tensors = {"x": CASE.random(3, 4, 5, 24), "context": CASE.random(3, 70, 10)}

    def texts(context):
        return [text[:n] for text, n in zip(context, counts, strict=True)]

    def ours(x, context):
        if packed:
            return layer(x, torch.cat(texts(context))[None], counts if lengths is None else lengths)
        return layer(x, context, lengths)

    def theirs(x, context):
        return cross_reference(copy.deepcopy(layer).to(x.dtype), x, texts(context))

    with seqfuse.use_backend(backend):
        assert_accurate(ours, theirs, tensors)
    assert ("streaming_forward" in launches) == (backend == "fused")


@pytest.mark.parametrize(
    ("name", "context", "lengths"),
    [
        ("lengths", (1, 7, 8), [3, 3]),
        ("lengths", (2, 7, 8), [3, 8]),
        ("lengths", (2, 7, 8), [3]),
        ("context", (1, 7, 8), None),
        ("context", (2, 7, 9), None),
    ],
)
def test_cross_attention_refusals(name, context, lengths):
    with pytest.raises(ValueError, match=f"^{name}"):
        CrossAttention(8, 2)(torch.ones(2, 4, 8), torch.ones(context), lengths)


def whole_model_gradients():
    """With layers before and after the sharded region, DDP's mean is the gradient."""
    layers = torch.nn.Linear(32, 32), layer_for(CASE), torch.nn.Linear(32, 3)
    single = torch.nn.Sequential(*layers).to(DEVICE)
    model, x = copy.deepcopy(single), CASE.block()["x"]
    model[1].parallel = seqfuse.SequenceParallel(dim=2)

    model[1].register_forward_pre_hook(lambda _, inputs: seqfuse.split(inputs[0], 2))
    model[1].register_forward_hook(lambda _, inputs, y: seqfuse.gather(y, 2))
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    torch.testing.assert_close(
        *(evaluate(lambda x, m=m: m(x), {"x": x}) for m in (wrapped, single))
    )
    grads = [[p.grad for p in m.parameters()] for m in (model, single)]
    torch.testing.assert_close(*grads)


def test_whole_model_gradients():
    on_ranks(4, whole_model_gradients)
