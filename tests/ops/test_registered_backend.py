"""`register_backend`, with stand-ins for the kernels that users would bring."""

import re
import sys
import types
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import seqfuse
from seqfuse import SequenceParallel
from seqfuse.ops.backends import selection
from tests.support import DEVICE, reference
from tests.support.cases import COGVIDEOX, WAN, Case, check_attention, check_block
from tests.support.compare import evaluate
from tests.support.kernel_stand_ins import registered, with_lse, without_lse
from tests.support.ranks import on_ranks
from tests.support.sharded import sharded

CASES = [
    Case((9,), heads=4, key_heads=2, causal=True, rope="adjacent", qk_norm=WAN, layout="stepped"),
    Case((5, 7), window=(2, 4), shift=(1, 0), qk_norm=COGVIDEOX, scale=0.1, lse=True),
    Case((4, 3), heads=3, window=(-1, 1), causal=True, rope="halves", dtype=torch.bfloat16),
]


def trains(case, strategy):
    def on(op):
        op = case.assembled(op)
        return sharded(op, SequenceParallel(strategy=strategy, chunks=2)) if strategy else op

    with registered(with_lse) as calls, seqfuse.explain() as records:
        check_attention(case, "own", on(seqfuse.attention))
        check_block(case, "own", on(seqfuse.attention_block))
    assert {record.backend for record in records} == {"own"}
    return len(calls)


@pytest.mark.parametrize("strategy", [None, "heads", "windows", "ring"])
@pytest.mark.parametrize("case", CASES, ids=["wan", "windows", "temporal"])
def test_with_a_log_sum_exp_it_trains(case, strategy):
    assert sum(on_ranks(3, trains, case, strategy) if strategy else [trains(case, None)])


def test_keys_may_have_another_length():
    with registered(with_lse):
        check_attention(Case((6,), key_grid=(2, 2)), "own")


def test_its_result_is_what_comes_out_and_is_not_kept():
    q, own = Case((5,)).qkv()["q"], torch.full((2, 5, 2, 16), 7.0, device=DEVICE)
    with registered(lambda q, k, v, **_: own), seqfuse.use_backend("own"):
        out = seqfuse.attention(q, q, q)
        seqfuse.register_backend("own", lambda q, k, v, **_: own + 1)
        assert (seqfuse.attention(q, q, q) == 8).all()
    own.zero_()
    assert (out == 7).all()


def serves(strategy, heads):
    """The last rank has no token, and may have no head."""
    case, sizes = Case((7,), heads=heads, rope="adjacent"), (4, 3, 0)
    tensors, options = case.qkv(), case.options()
    op = sharded(seqfuse.attention, SequenceParallel(strategy=strategy), sizes, tell=True)
    with registered(without_lse), seqfuse.use_backend("own"), seqfuse.explain() as records:
        with pytest.raises(ValueError, match="'own' backend returns no log-sum-exp"):
            evaluate(lambda **given: op(**given, **options), tensors)
        if strategy == "ring":
            with pytest.raises(
                ValueError, match="'ring' does not take a backend that gives no log"
            ):
                op(**tensors, **options)
            return None
        torch.testing.assert_close(
            op(**tensors, **options), reference.attention(**tensors, **options)
        )
    return records[0].strategy


@pytest.mark.parametrize(
    ("strategy", "ran"),
    [("heads", "heads"), ("windows", "windows"), ("auto", "heads"), ("ring", None)],
)
def test_without_one_it_serves_and_every_rank_refuses_the_rest(strategy, ran):
    assert on_ranks(3, serves, strategy, 1) == [ran] * 3


def only_one_rank_trains():
    q = Case((3,)).qkv()["q"].requires_grad_(dist.get_rank() == 1)
    with registered(without_lse), seqfuse.use_backend("own"):
        with pytest.raises(ValueError, match="returns no log-sum-exp"):
            seqfuse.attention(q, q, q, parallel=SequenceParallel())
        seqfuse.attention(*[q.detach()] * 3, parallel=SequenceParallel())


def test_a_refusal_on_one_rank_reaches_the_others():
    on_ranks(2, only_one_rank_trains)


@pytest.mark.parametrize(
    ("message", "function", "change"),
    [
        ("returns no log-sum-exp", without_lse, {"return_lse": True}),
        ("returns no log-sum-exp", without_lse, {"v": torch.ones(2, 5, 2, 16, requires_grad=True)}),
        ("causal only with as many keys", with_lse, {"q": torch.ones(2, 3, 2, 16), "causal": True}),
        ("does not take bias", with_lse, {"bias": torch.zeros(5, 5)}),
        ("does not take key_lengths", with_lse, {"key_lengths": [5, 1]}),
        ("does not take dropout_p", with_lse, {"dropout_p": 0.1}),
        ("does not take softcap", with_lse, {"softcap": 3.0}),
        ("must return a tensor or", lambda q, k, v, **_: (q, q, q), {}),
        ("an output of", lambda q, k, v, **_: q.transpose(1, 2), {}),
        ("a log-sum-exp of", lambda q, k, v, **_: (q, q[..., 0].mT), {}),
    ],
)
def test_refusals(message, function, change):
    change = {n: v.to(DEVICE) if isinstance(v, torch.Tensor) else v for n, v in change.items()}
    with (
        registered(function),
        seqfuse.use_backend("own"),
        pytest.raises((TypeError, ValueError), match=f"'own' backend .*{message}"),
    ):
        seqfuse.attention(**Case((5,)).qkv() | change)


@pytest.mark.parametrize(
    ("kind", "argument", "arguments"),
    [
        (ValueError, "name", ("torch", with_lse)),
        (ValueError, "name", ("sdpa", with_lse)),
        (TypeError, "name", (with_lse, "own")),
        (TypeError, "function", ("own", None)),
    ],
)
def test_bad_registrations(kind, argument, arguments):
    with pytest.raises(kind, match=f"^{argument}"):
        seqfuse.register_backend(*arguments)
    assert not selection.is_registered("own")


def compiled(parallel):
    torch.compiler.reset()
    layer = seqfuse.nn.SelfAttention(16, 4, qk_norm=True, parallel=parallel, device=DEVICE)
    function, x = (
        torch.compile(layer, fullgraph=True, backend="aot_eager"),
        Case(()).random(2, 5, 16),
    )
    expected = evaluate(lambda x: layer(x), {"x": x})
    with registered(with_lse) as calls, seqfuse.use_backend("own"):
        torch.testing.assert_close(evaluate(lambda x: function(x), {"x": x}), expected)
    assert calls


@pytest.mark.more(except_for=1)
@pytest.mark.parametrize("ranks", [1, 2])
def test_compiled(ranks):
    on_ranks(2, compiled, SequenceParallel()) if ranks > 1 else compiled(None)


def sageattn(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, return_lse=False):
    """With the signature of SageAttention 2.2's, and its log-sum-exp of `[B, heads, L]`."""
    assert tensor_layout == "NHD" and return_lse
    out, lse = with_lse(q, k, v, causal=is_causal, scale=sm_scale)
    return out, lse.mT


def flash_attn_func(q, k, v, softmax_scale=None, causal=False, *, return_attn_probs=False):
    """The same for FlashAttention 3's."""
    return sageattn(q, k, v, "NHD", causal, softmax_scale, return_attn_probs)


@pytest.mark.parametrize("name", ["sage", "fa3"])
def test_the_manuals_adapters_on_stand_ins(name):
    page = Path(__file__).parents[2] / "docs" / "own-kernel.md"
    packages = {
        "sageattention": types.SimpleNamespace(sageattn=sageattn),
        "flash_attn_interface": types.SimpleNamespace(flash_attn_func=flash_attn_func),
    }
    with mock.patch.dict(sys.modules, packages), mock.patch.dict(selection._registered):
        names = {}
        for snippet in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
            exec(snippet, names)
        check_attention(replace(CASES[0], scale=0.1), name)
