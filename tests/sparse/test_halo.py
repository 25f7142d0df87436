"""What `halo` sends, and that it waits for it."""

import pytest

import seqfuse
from seqfuse import SequenceParallel
from seqfuse.comm.executor import Start, Wait
from tests.support.cases import Case
from tests.support.pattern_calls import PatternCall
from tests.support.ranks import on_ranks
from tests.support.schedules import REAL_RUN, Late, running
from tests.support.traffic import traffic


def elements(strategy):
    q = Case(()).random(1, 4, 48, 20, 4, 4).requires_grad_()
    options = {"pattern": seqfuse.Neighborhood((3, 7, 7)), "shard_sizes": (20,) * 4}
    with traffic() as forward:
        out = seqfuse.attention(q, q, q, parallel=SequenceParallel(None, 3, strategy), **options)
    with traffic() as backward:
        out.sum().backward()
    return sum(forward), sum(backward)


def test_only_the_seen_keys_travel_and_only_once():
    columns = 3, 6, 6, 3
    assert on_ranks(4, elements, "auto") == [(n * 4 * 48 * 2 * 16,) * 2 for n in columns]


def on_a_late_transport(block):
    options = {"pattern": seqfuse.Sliding(1, 1), "grid": (6, 3)}
    call, orders = PatternCall(Case((21,), head_dim=4), options, {}, (1, 2)), []

    def late(steps, group):
        orders.append(steps)
        REAL_RUN(steps, Late(group))

    def check():
        call.check("torch", block, SequenceParallel(strategy="halo"), (8, 10), tell=True)

    with running(late) as waits:
        check()
    assert len(waits) == 4
    for steps in orders:
        start, wait = (
            next(i for i, s in enumerate(steps) if isinstance(s, kind) and "halo" in s.name)
            for kind in (Start, Wait)
        )
        assert "work on inner queries" in [step.name for step in steps[start:wait]]
    for index in range(len(waits)):
        with running(late, index), pytest.raises(AssertionError, match="plain PyTorch"):
            check()


@pytest.mark.parametrize("block", [False, True])
def test_compute_hides_the_halo_and_no_wait_is_missing(block):
    on_ranks(2, on_a_late_transport, block)


def wider_than_a_shard(backend):
    case = Case((2, 11), heads=2, key_heads=1, key_lengths=(22, 9), lse=True, rope="halves")
    options = {"pattern": seqfuse.Neighborhood((2, 4), dilation=(1, 2))}
    call = PatternCall(case, options, {"relative_bias": case.random(2, 3, 7)})
    call.check(backend, False, SequenceParallel(None, 2, "halo"), (1, 0, 2, 7, 1))


def test_a_halo_that_spans_several_ranks():
    on_ranks(5, wider_than_a_shard, "torch")


def other_keys():
    case = Case((7,), key_grid=(19,))
    call = PatternCall(case, {"pattern": seqfuse.Sliding(3, 0)}, {})
    call.check("torch", False, SequenceParallel(strategy="halo"))


def test_keys_of_another_length():
    on_ranks(3, other_keys)


def flat_windows(strategy):
    case, options = Case((30,), rope="adjacent"), {"window": (2, 4), "grid": (5, 6)}
    biases = {"bias": case.random(30), "relative_bias": case.random(2, 3, 7)}
    for block in (False, True):
        call = PatternCall(case, options, {} if strategy == "ring" else biases)
        call.check("torch", block, SequenceParallel(strategy=strategy), (7, 20, 3))


@pytest.mark.parametrize("strategy", ["windows", "ring"])
def test_windows_on_flat_shards_that_end_within_a_row(strategy):
    on_ranks(3, flat_windows, strategy)
