"""A repeated eager call skips the checks and the dispatcher, and nothing else changes."""

import gc
import inspect
import weakref
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import seqfuse
from seqfuse.layout import cache
from seqfuse.ops import api, attention_op, block_op
from tests.support import DEVICE, ON_GPU, reference
from tests.support.cases import Case, check_attention, check_block
from tests.support.compare import assert_accurate, evaluate
from tests.support.ranks import on_ranks
from tests.support.sharded import sharded

CASE = Case((4, 3), norm=True, rope="adjacent")


def repeated(**parallel):
    layer = seqfuse.nn.SelfAttention(16, 2, qk_norm=True, device=DEVICE, **parallel)
    x, sizes = torch.randn(2, 3, 16, device=DEVICE), (3, 3) if parallel else None
    layer(x, key_lengths=[1, 2], shard_sizes=sizes)
    never = mock.Mock(side_effect=AssertionError)
    with (
        mock.patch.object(api, "options_of", never),
        mock.patch.multiple(block_op.OP, prepare=never, forward_op=never, backward_op=never),
    ):
        layer(x + 1, key_lengths=[3, 1], shard_sizes=sizes).sum().backward()
        with pytest.raises(AssertionError):
            layer(x[:1], key_lengths=[3], shard_sizes=sizes)


def test_a_repeated_call_is_neither_checked_nor_prepared_nor_dispatched():
    repeated()


def repeated_on_shards():
    repeated(parallel=seqfuse.SequenceParallel())


def test_nor_on_shards_whose_sizes_are_given():
    on_ranks(2, repeated_on_shards)


def beside_a_shard_that_changes():
    for sizes in ((3, 2), (3, 5), (3, 0)):
        op = sharded(seqfuse.attention, seqfuse.SequenceParallel(), sizes)
        check_attention(Case((sum(sizes),)), "torch", op)


def test_a_call_that_repeats_on_one_rank_only_still_exchanges_its_sizes():
    on_ranks(2, beside_a_shard_that_changes)


@pytest.mark.parametrize("backend", ["torch", "fused"])
def test_a_repeated_call_uses_its_own_tensors(backend):
    for lengths, layout in (((5, 12), "dense"), ((9, 1), "transposed")):
        case = replace(CASE, key_lengths=lengths, layout=layout)
        check_block(case, backend, bias=case.random(12, 12))
        check_attention(case, backend, bias=case.random(12, 12))


def test_a_repeated_call_draws_another_dropout_mask():
    tensors = CASE.qkv()
    first, second = (seqfuse.attention(**tensors, dropout_p=0.5) for _ in range(2))
    assert not torch.equal(first, second)


@pytest.mark.parametrize(
    ("good", "bad", "error"),
    [
        ({"causal": True}, {"causal": 1}, TypeError),
        ({"scale": 1}, {"scale": True}, TypeError),
        ({"window": (2, 1)}, {"window": (2.0, 1)}, TypeError),
        ({"key_lengths": [1, 2]}, {"key_lengths": [1, 13]}, ValueError),
        ({"key_lengths": [1, 2]}, {"key_lengths": [1.0, 2]}, TypeError),
        ({"key_lengths": [1, 2]}, {"key_lengths": [1, 2, 3]}, ValueError),
    ],
)
def test_a_good_call_does_not_let_a_bad_one_through(good, bad, error):
    tensors = CASE.qkv()
    seqfuse.attention(**tensors, **good)
    with pytest.raises(error, match=next(iter(bad))):
        seqfuse.attention(**tensors, **bad)


def test_gradient_mode_autocast_and_the_backend_are_part_of_the_key():
    layer, x = seqfuse.nn.SelfAttention(16, 2, device=DEVICE), torch.randn(1, 3, 16, device=DEVICE)
    for _ in range(2):
        with torch.inference_mode():
            assert not layer(x).requires_grad
        layer(x).sum().backward()
        for dtype in (torch.bfloat16, torch.float16):
            with torch.autocast(DEVICE.type, dtype):
                assert layer(x).dtype == dtype
        for backend in ("triton", "torch"):
            with seqfuse.use_backend(backend), seqfuse.explain() as records:
                layer(x)
            assert records[0].backend == backend


def test_the_dispatcher_gives_the_same_bits():
    tensors, options = CASE.qkv(), CASE.options()
    direct = evaluate(lambda **t: seqfuse.attention(**t, **options), tensors)
    forward = mock.Mock(wraps=attention_op.OP.forward_op)
    with FlopCounterMode(display=False), mock.patch.object(attention_op.OP, "forward_op", forward):
        dispatched = evaluate(lambda **t: seqfuse.attention(**t, **options), tensors)
    assert forward.called
    torch.testing.assert_close(direct, dispatched, rtol=0, atol=0)


def test_a_lazily_negated_tensor_goes_through_the_dispatcher():
    def negated(attention):
        return lambda q, k, v: attention(q, k, torch.complex(v, v).conj().imag)

    with seqfuse.use_backend("triton"):
        assert_accurate(negated(seqfuse.attention), negated(reference.attention), CASE.qkv())


def test_a_result_is_contiguous_and_may_be_changed_in_place():
    q = torch.randn(2, 2, 5, 8, device=DEVICE).transpose(1, 2)
    with torch.no_grad():
        out = seqfuse.attention(q, q, q)
    assert out.is_contiguous()
    out += torch.ones((), requires_grad=True)


def test_a_prepared_call_keeps_no_tensor_of_the_call_alive():
    tensors, rope = CASE.block() | {"bias": CASE.random(12, 12)}, CASE.options()["rope"]
    seqfuse.attention_block(**tensors, num_heads=2, rope=rope)
    storages = [weakref.ref(t.untyped_storage()) for t in (*tensors.values(), rope.cos)]
    del tensors, rope
    gc.collect()
    assert not any(storage() for storage in storages)


def test_a_prepared_call_is_dropped_before_its_tables_and_keeps_them_young():
    tables = cache.Cache(limit=cache.PREPARED_BYTES + 3 * cache.ENTRY_BYTES)
    tables.get("call", lambda: [tables.get("table", object)], prepared=True)
    for other in range(9):
        tables.get(other, object)
        assert tables.find("call") is not None
    table = tables.find("table")
    for other in range(9, 12):
        tables.get(other, object)
    assert (tables.find("call"), tables.find("table")) == (None, table)


@pytest.mark.skipif(ON_GPU, reason="a compiled kernel has no Python stack")
@pytest.mark.parametrize("training", [False, True])
def test_nine_files_lead_from_the_module_to_a_dot(training):
    from triton.runtime.interpreter import InterpreterBuilder

    stacks, create_dot, package = [], InterpreterBuilder.create_dot, Path(seqfuse.__file__).parent

    def noting(*arguments):
        files = (Path(frame.filename) for frame in reversed(inspect.stack(0)))
        stacks.append([file for file, _ in groupby(f for f in files if package in f.parents)])
        return create_dot(*arguments)

    with (
        mock.patch.object(InterpreterBuilder, "create_dot", noting),
        seqfuse.use_backend("fused"),
        torch.set_grad_enabled(training),
    ):
        seqfuse.nn.SelfAttention(16, 1)(torch.randn(1, 3, 16))
    assert len(stacks[0]) == len(set(stacks[0])) <= 9
