"""The modules' norms and head layouts: which children are fused, and that none changes a number."""

import copy

import peft
import pytest
import torch
from torch import nn

import seqfuse
from seqfuse.nn import CrossAttention, JointAttention, RMSNorm, SelfAttention
from tests.support import DEVICE, layers, reference
from tests.support.cases import Case
from tests.support.compare import assert_accurate, evaluate
from tests.support.ranks import on_ranks
from tests.support.sharded import average_gradients

KINDS = ("rms", "layer", "rms_across_heads")
SIZES = {"num_kv_heads": 2, "head_dim": 6}
random = Case(()).random


def grouped(qk_norm, **options):
    return layers.randomised(SelfAttention(10, 4, qk_norm=qk_norm, **SIZES, **options)).to(DEVICE)


@pytest.mark.parametrize("hooked", [None, "qkv", "k_norm"])
@pytest.mark.parametrize("qk_norm", KINDS)
def test_self_attention(qk_norm, hooked):
    layer, seen = grouped(qk_norm, out_bias=False, scale=0.3, norm_eps=0.01), []
    rope = seqfuse.Rope.sequence(5, 6, device=DEVICE)
    if hooked:
        child = layer.get_submodule(hooked)
        child.register_forward_hook(lambda _, inputs, out: seen.append(inputs[0].shape))

    def ours(x, **state):
        return torch.func.functional_call(layer, state, (x,), {"rope": rope})

    def formula(x, **state):
        qkv = layers.projected(layer, state, "", x, eps=0.01)
        return layers.apply(
            state, "proj", reference.attention(*qkv, rope=rope, scale=0.3).flatten(2)
        )

    assert_accurate(ours, formula, {"x": random(2, 5, 10)} | dict(layer.named_parameters()))
    if hooked == "k_norm":
        assert seen == [(2, 5, 12) if qk_norm == "rms_across_heads" else (2, 5, 2, 6)]


def test_the_state_has_the_documented_shapes():
    def shapes(qk_norm):
        return {name: tuple(t.shape) for name, t in grouped(qk_norm).state_dict().items()}

    linears = {
        "qkv.weight": (48, 10),
        "qkv.bias": (48,),
        "proj.weight": (10, 24),
        "proj.bias": (10,),
    }
    weights, biases = ({f"{s}_norm.{name}": (6,) for s in "qk"} for name in ("weight", "bias"))
    assert shapes(False) == linears
    assert shapes(True) == shapes("rms") == linears | weights
    assert shapes("layer") == linears | weights | biases
    assert shapes("rms_across_heads") == linears | {"q_norm.weight": (24,), "k_norm.weight": (12,)}


@pytest.mark.parametrize(
    ("q_norm", "k_norm", "reason"),
    [
        (nn.RMSNorm(6), nn.RMSNorm(6, elementwise_affine=False), None),
        (nn.RMSNorm(24, 0.1), RMSNorm(12, 0.1), None),
        (nn.LayerNorm(6, bias=False), nn.LayerNorm(12), None),
        (nn.Identity(), nn.LayerNorm(6, elementwise_affine=False), None),
        (nn.RMSNorm(6, 1e-5), nn.LayerNorm(6), "q_norm and k_norm differ in kind"),
        (nn.LayerNorm((4, 6)), nn.LayerNorm(6), "q_norm normalises neither one head nor all"),
    ],
)
def test_torchs_norms_are_fused(q_norm, k_norm, reason):
    layer, tensors = grouped(False), {"x": 1e-3 * random(2, 5, 10)}
    layer.qkv.bias.detach().zero_()  # so that q and k are small, and the epsilon counts
    layer.q_norm, layer.k_norm = (layers.randomised(norm).to(DEVICE) for norm in (q_norm, k_norm))
    called = copy.deepcopy(layer)
    called.k_norm.register_forward_hook(lambda *_: None)
    with seqfuse.explain() as records:
        results = [evaluate(lambda x, m=m: m(x), tensors) for m in (layer, called)]
    assert records[0].reason == reason and not records[1].fused_projections
    grads = [[parameter.grad for parameter in m.parameters()] for m in (layer, called)]
    torch.testing.assert_close(*zip(results, grads, strict=True), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("qk_norm", KINDS)
def test_cross_attention(qk_norm, hooked):
    layer = CrossAttention(12, 2, context_dim=7, qk_norm=qk_norm, norm_eps=0.01)
    layer = layers.randomised(layer).to(DEVICE)
    if hooked:
        layer.q_norm.register_forward_hook(lambda *_: None)

    def ours(x, text, **state):
        return torch.func.functional_call(layer, state, (x, text, [4, 2]))

    def formula(x, text, **state):
        q = layers.apply(state, "q_linear", x).unflatten(-1, (2, 6))
        k, v = layers.apply(state, "kv_linear", text).unflatten(-1, (2, 2, 6)).unbind(2)
        out = reference.attention(*layers.normalised(state, "", q, k, 0.01), v, key_lengths=[4, 2])
        return layers.apply(state, "proj", out.flatten(-2))

    tensors = {"x": random(2, 3, 2, 12), "text": random(2, 4, 7)}
    assert_accurate(ours, formula, tensors | dict(layer.named_parameters()))


def with_lora(layer):
    targets = [name for name, _ in layer.named_children() if name.endswith(("qkv", "proj"))]
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    return peft.get_peft_model(layer, config)


@pytest.mark.parametrize(
    ("qk_norm", "kernel"), [("layer", "norm_rope"), ("rms_across_heads", "across_heads")]
)
def test_lora_keeps_the_fused_norm_and_rope(qk_norm, kernel, launches, monkeypatch):
    model, rope = with_lora(grouped(qk_norm)), seqfuse.Rope.sequence(5, 6, device=DEVICE)
    merged, tensors = copy.deepcopy(model).merge_and_unload(), {"x": random(2, 5, 10)}
    expected = evaluate(lambda x: merged(x, rope=rope), tensors)
    for kind in (RMSNorm, nn.LayerNorm):
        monkeypatch.setattr(kind, "forward", None)
    with seqfuse.use_backend("triton"):
        got = evaluate(lambda x: model(x, rope=rope), tensors)
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
    assert {f"{kernel}_forward", f"{kernel}_backward"} <= set(launches)


def joint_lora(qk_norm):
    single = with_lora(layers.randomised(JointAttention(16, 4, qk_norm=qk_norm)).to(DEVICE))
    model, x, text = copy.deepcopy(single), random(2, 7, 16), random(2, 3, 16)
    model.base_model.model.parallel = seqfuse.SequenceParallel(chunks=2)
    rope = seqfuse.Rope.sequence(10, 4, device=DEVICE)
    y, y_text = model(seqfuse.split(x, 1), text, rope=rope)
    results = (seqfuse.gather(y, 1), y_text), single(x, text, rope=rope)
    torch.testing.assert_close(
        results[0], copy.deepcopy(single).merge_and_unload()(x, text, rope=rope)
    )
    for outputs in results:
        sum(output.square().sum() for output in outputs).backward()
    average_gradients(model)
    grads = [[p.grad for p in m.parameters() if p.requires_grad] for m in (model, single)]
    assert len(grads[0]) == 8
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("qk_norm", ["rms", "rms_across_heads"])
def test_lora_on_both_streams_and_two_ranks(qk_norm):
    on_ranks(2, joint_lora, qk_norm)


@pytest.mark.slow
def test_compiled():
    torch.compiler.reset()
    wan, cross = grouped("rms_across_heads", scale=0.3), CrossAttention(10, 2, qk_norm="layer")
    cross.to(DEVICE).q_norm = nn.LayerNorm(5, 1e-6, elementwise_affine=False)
    weights = tuple(random(rows, 10) for rows in (8, 4, 4))

    def model(x, out, norm):
        x = cross(wan(x), x)
        norm = seqfuse.QKNorm(norm, None, kind="layer", q_bias=norm)
        return seqfuse.attention_block(x, weights, None, out, None, 2, num_kv_heads=1, qk_norm=norm)

    tensors = {"x": random(2, 5, 10), "out": random(10, 8), "norm": random(8)}
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(evaluate(compiled, tensors), evaluate(model, tensors))
