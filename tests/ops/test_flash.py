"""Our side of the `flash` backend, against a stand-in for flash-attn."""

from dataclasses import replace

import pytest
import torch

import seqfuse
from seqfuse.layout.cache import TABLES
from seqfuse.ops.api import Request, attend
from seqfuse.ops.backends.flash import flash_backend
from tests.support import flash_stand_in, reference
from tests.support.cases import Case, check_attention, check_block, draw
from tests.support.compare import assert_accurate
from tests.support.ranks import on_ranks
from tests.support.sharded import sharded

HALF = Case((9,), dtype=torch.float16)
CASES = {
    "more keys, causal": replace(HALF, key_grid=(14,), causal=True),
    "fewer keys, causal": replace(HALF, key_grid=(4,), causal=True),
    "key_lengths": replace(HALF, samples=3, key_lengths=(4, 0, 9)),
    "key_lengths, causal": replace(HALF, samples=3, key_lengths=(4, 0, 9), causal=True),
    "no key at all": replace(HALF, key_lengths=(0, 0)),
    "no tokens": replace(HALF, grid=(0,)),
    "GQA": replace(HALF, heads=4, key_heads=2, window=(4,), rope="halves"),
    "GQA, one query": replace(HALF, grid=(1,), key_grid=(6,), heads=4, key_heads=2),
    "odd head": replace(HALF, head_dim=10, layout="transposed"),
    "odd address": replace(HALF, layout="offset"),
    "odd stride": replace(HALF, layout="padded"),
    "negative scale": replace(HALF, scale=-0.3),
    "zero scale": replace(HALF, scale=0.0),
}


@pytest.fixture
def calls():
    with flash_stand_in.installed() as made:
        yield made


@pytest.mark.more(except_for=3)
@pytest.mark.parametrize("seed", range(12))
def test_random_cases(seed, calls):
    dtype = (torch.float16, torch.bfloat16)[seed % 2]
    case = replace(draw(500 + seed, 60), dtype=dtype, lse=False)
    check_attention(case, "flash")
    check_block(case, "flash")
    assert [direction for direction, _ in calls] == ["forward", "backward"] * 2


@pytest.mark.parametrize("name", CASES)
def test_awkward_shapes(name, calls):
    check_attention(CASES[name], "flash")


@pytest.mark.parametrize("name", ["fewer keys, causal", "key_lengths, causal", "GQA"])
def test_log_sum_exp(name, calls):
    case = CASES[name]
    tensors, options = case.qkv(), case.options() | {"return_lse": True}
    if case.rope:  # rotated values are rounded, and the comparison here is to float32's precision
        del options["rope"]
    with seqfuse.use_backend("flash"):
        _, lse = seqfuse.attention(**tensors, **options)
    _, expected = reference.attention(**{n: t.double() for n, t in tensors.items()}, **options)
    torch.testing.assert_close(lse, expected.float())


def test_packed_text(calls):
    lengths = (3, 0, 5)
    tensors = {"q": HALF.random(3, 7, 2, 16)} | {n: HALF.random(1, 8, 2, 16) for n in "kv"}

    def ours(q, k, v):
        return attend(q, k, v, Request(key_lengths=lengths, packed=True))[0]

    def expected(q, k, v):
        k, v = (torch.cat([t.roll(-start, 1) for start in (0, 3, 3)]) for t in (k, v))
        return reference.attention(q, k, v, key_lengths=lengths)

    with seqfuse.use_backend("flash"):
        assert_accurate(ours, expected, tensors)
    assert calls == [("forward", 2), ("backward", 2)]


def test_more_groups_than_one_launch_takes(calls, monkeypatch):
    assert flash_backend.MOST_SEQUENCES <= flash_stand_in.GRID_LIMIT
    monkeypatch.setattr(flash_backend, "MOST_SEQUENCES", 4)
    check_attention(replace(HALF, window=(2,)), "flash")
    assert [count for _, count in calls] == [4, 4, 2] * 2


def test_a_repeated_call_builds_no_table(calls):
    check_attention(CASES["GQA"], "flash")
    builds = TABLES.builds
    check_attention(CASES["GQA"], "flash")
    assert TABLES.builds == builds


def on_shards(case, dim, strategy):
    parallel = seqfuse.SequenceParallel(dim=dim, strategy=strategy, chunks=2)
    with flash_stand_in.installed() as made:
        check_block(case, "flash", sharded(seqfuse.attention_block, parallel))
        check_attention(case, "flash", sharded(seqfuse.attention, parallel))
    return len(made)


@pytest.mark.more(except_for=2)
@pytest.mark.parametrize(
    "options", [{"window": (2, 4), "rope": "adjacent"}, {"key_lengths": (7, 15), "causal": True}]
)
@pytest.mark.parametrize("strategy", ["heads", "windows", "ring"])
def test_under_each_strategy(strategy, options):
    case = replace(HALF, grid=(3, 5), heads=5, norm=True, **options)
    calls = on_ranks(2, on_shards, case, 2, strategy)
    assert any(calls) if strategy == "windows" else all(calls)  # a single group has one owner


@pytest.mark.parametrize(
    ("case", "options", "error", "name"),
    [
        (replace(HALF, dtype=torch.float32), {}, TypeError, "float32"),
        (replace(HALF, dtype=torch.float64), {}, TypeError, "float64"),
        (replace(HALF, head_dim=264), {}, ValueError, "head size"),
        (HALF, {"bias": HALF.random(9, 9)}, ValueError, "bias"),
        (HALF, {"dropout_p": 0.1}, ValueError, "dropout_p"),
    ],
)
def test_refusals(case, options, error, name, calls):
    with seqfuse.use_backend("flash"), pytest.raises(error, match=f"'flash'.*{name}"):
        seqfuse.attention(**case.qkv(), **options)


def test_refuses_a_log_sum_exp_gradient(calls):
    with pytest.raises(ValueError, match=r"'flash'.*log-sum-exp"):
        check_attention(replace(HALF, lse=True), "flash")


def test_refuses_a_missing_or_old_flash_attn():
    for state in (flash_stand_in.replaced_by(None, None), flash_stand_in.installed("2.6.3")):
        with state, pytest.raises(RuntimeError, match="needs flash-attn"):
            check_attention(HALF, "flash")
