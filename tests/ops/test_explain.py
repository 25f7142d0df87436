"""`explain`, the debug log and the profiler's ranges."""

import logging
import re
from dataclasses import astuple

import pytest
import torch
from torch import nn

import seqfuse
from tests.support import DEVICE
from tests.support.ranks import on_ranks


@pytest.fixture(autouse=True)
def _on_torch():
    with seqfuse.use_backend("torch"):
        yield


def tokens(length=6):
    return torch.randn(2, length, 16, device=DEVICE, requires_grad=True)


def layer(**options):
    return seqfuse.nn.SelfAttention(16, 2, device=DEVICE, **options)


@pytest.mark.parametrize("backend", ["torch", "triton", "fused", "auto"])
def test_one_record_for_each_forward_call(backend):
    module, x = layer(), tokens()
    with seqfuse.use_backend(backend), seqfuse.explain() as outer:
        with seqfuse.explain() as inner:
            module(x).sum().backward()
        module(x)
    module(x)
    assert (len(outer), len(inner)) == (2, 1)
    assert outer[0].backend == backend or (backend == "auto" and outer[0].backend != "auto")
    assert astuple(outer[0])[1:] == (None, True, None)


class Wrapped(nn.Linear):
    pass


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda m: m.qkv.register_forward_hook(lambda *_: None), "qkv has a hook"),
        (lambda m: setattr(m, "proj", Wrapped(16, 16, device=DEVICE)), "proj is a .*Wrapped, not"),
        (lambda m: setattr(m, "k_norm", nn.Tanh()), "k_norm is a .*Tanh, not"),
        (lambda m: setattr(m.k_norm, "eps", 0.1), "q_norm and k_norm differ"),
    ],
)
def test_the_reason_names_the_child(change, reason):
    module = layer(qk_norm=True)
    change(module)
    with seqfuse.explain() as records:
        module(tokens())
    (record,) = records
    assert not record.fused_projections
    assert re.match(reason, record.reason)


def every_kind_of_call():
    cross = seqfuse.nn.CrossAttention(16, 2, device=DEVICE)
    multihead = seqfuse.nn.MultiheadAttention(16, 2, batch_first=True, device=DEVICE)
    module = layer()

    def model(x):
        x = cross(module(x), x)
        x = multihead(x, x, x, need_weights=False)[0]
        x = multihead(x, x, x)[0].unflatten(-1, (2, 8))
        x = seqfuse.attention(x, x, x)
        return seqfuse.scaled_dot_product_attention(x, x, x)

    return model


@pytest.mark.parametrize(
    "compiler", [None, "aot_eager", pytest.param("inductor", marks=pytest.mark.more)]
)
def test_every_function_and_module_is_recorded_each_time_it_runs(compiler):
    model = every_kind_of_call()
    if compiler:
        torch.compiler.reset()
        model = torch.compile(model, fullgraph=True, backend=compiler)
    model(tokens())
    with seqfuse.explain() as records:
        for _ in range(2):
            model(tokens()).sum().backward()
    assert [r.fused_projections for r in records] == [True, False, True, False, False, False] * 2
    assert all((r.reason is None) == r.fused_projections for r in records)
    assert "need_weights" in records[3].reason


def test_it_prints_as_a_table():
    module, x = layer(), tokens()
    with seqfuse.explain() as records:
        module(module(x))
        module.qkv.register_forward_hook(lambda *_: None)
        module(x)
    assert str(records).splitlines() == [
        "calls  backend  strategy  fused_projections  reason",
        "2      torch    -         True               -",
        "1      torch    -         False              qkv has a hook",
    ]
    assert str(records[2]) == "backend torch, on one device, projections not fused: qkv has a hook"


def test_each_distinct_record_is_logged_once_while_debugging(caplog):
    module, x = layer(), tokens()
    for _ in range(2):
        caplog.clear()
        module(x)
        assert not caplog.records
        with caplog.at_level(logging.DEBUG, "seqfuse"):
            module(module(x))
            seqfuse.attention(*[x[:, :, None]] * 3)
        assert [("not fused" in line) for line in caplog.messages] == [False, True]


def on_shards(strategy, window):
    module = layer(window=window, parallel=seqfuse.SequenceParallel(None, 1, strategy, 2))
    activities = [torch.profiler.ProfilerActivity.CPU]
    with seqfuse.explain() as records, torch.profiler.profile(activities=activities) as profile:
        module(tokens()).sum().backward()
    return [record.strategy for record in records], {event.name for event in profile.events()}


@pytest.mark.parametrize(
    ("strategy", "window", "expected", "step"),
    [
        ("auto", None, "heads", "wait for dispatch 0"),
        ("ulysses", None, "heads", "start combine 0"),
        ("heads2xring1", None, "heads", "work 0"),
        ("heads1xring2", None, "ring", "work on keys 1"),
        ("windows", (4,), "windows", "unpack 0"),
    ],
)
def test_the_strategy_that_ran_and_its_steps_in_a_profile(strategy, window, expected, step):
    for strategies, names in on_ranks(2, on_shards, strategy, window):
        assert strategies == [expected]
        assert f"seqfuse: {step}" in names
        assert {name.split()[1] for name in names if name.startswith("seqfuse: ")} >= {
            "forward",
            "backward",
        }
