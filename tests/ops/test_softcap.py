"""`softcap` against the formula, in every kernel that forms scores."""

import pickle
from dataclasses import replace
from functools import partial

import pytest
import torch

import seqfuse
from tests.support import BACKENDS, DEVICE, reference
from tests.support.cases import Case, check_attention, check_block, draw
from tests.support.compare import assert_accurate, evaluate


@pytest.mark.slow(except_for=16)
@pytest.mark.more(except_for=8)
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("seed", range(9))
def test_random_cases(seed, backend):
    case = replace(draw(seed, most_tokens=150), softcap=(0.5, 2, 30.0)[seed // 3])
    (check_block if backend == "fused" else check_attention)(case, backend)


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("length", [9, 131])
def test_the_bias_comes_after_the_cap_and_gets_its_gradient(length, backend):
    case = Case((length,), samples=1, heads=1, causal=True, lse=True, softcap=1.0)
    check_attention(case, backend, bias=case.random(length, length, size=3))


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize(
    ("softcap", "scale"),
    [(1e-30, None), (1e-3, None), (1e6, None), (1e30, None), (5.0, 1e3), (2.0, -0.5)],
)
def test_caps_and_scores_of_any_size(softcap, scale, backend):
    check_attention(Case((20,), softcap=softcap, scale=scale), backend)


@pytest.mark.parametrize("length", [21, 131])
def test_with_dropout(length):
    tensors = Case((length,), samples=1, heads=1).qkv()

    def dropped(backend, **given):
        torch.manual_seed(1)
        with seqfuse.use_backend(backend):
            return seqfuse.attention(**given, softcap=1.5, dropout_p=0.3)

    ours, plain = (evaluate(partial(dropped, backend), tensors) for backend in ("triton", "torch"))
    torch.testing.assert_close(ours, plain)


@pytest.mark.parametrize("how", ["fused", "hooked", "compiled", "exported", "pickled"])
def test_the_module(how):
    layer = seqfuse.nn.SelfAttention(16, 2, softcap=0.3, device=DEVICE)
    x, run = 3 * torch.randn(2, 7, 16, device=DEVICE), layer
    if how == "hooked":
        layer.qkv.register_forward_hook(lambda *_: None)
    elif how == "compiled":
        run = torch.compile(layer, fullgraph=True, backend="aot_eager")
    elif how == "exported":
        run = torch.export.export(layer, (x,)).module()
    elif how == "pickled":
        run = pickle.loads(pickle.dumps(layer))

    def formula(x):
        weights = (p.detach().to(x.dtype) for p in layer.parameters())
        return reference.attention_block(x, *weights, 2, softcap=0.3)

    assert_accurate(lambda x: run(x), formula, {"x": x})
    assert "softcap=0.3" in repr(layer)


@pytest.mark.parametrize(
    ("value", "error"),
    [
        (0, ValueError), (-1.0, ValueError), (float("nan"), ValueError), (float("inf"), ValueError),
        ("5", TypeError), (True, TypeError), (torch.tensor(5.0), TypeError),
    ],
)  # fmt: skip
def test_bad_values(value, error):
    q = torch.randn(1, 3, 2, 8)
    with pytest.raises(error, match="softcap must be"):
        seqfuse.attention(q, q, q, softcap=value)
    with pytest.raises(error, match="softcap must be"):
        seqfuse.nn.SelfAttention(16, 2, softcap=value)
