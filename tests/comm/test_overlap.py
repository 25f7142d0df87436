"""Two checks on the schedule, each shown to fail when any one wait is taken out of it.

A late transport moves data only when it is waited for. A recording follows every element that each
stream and each exchange reads and writes, and demands a happens-before order between conflicts.
"""

import contextlib
import itertools
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import seqfuse
from seqfuse.comm import executor
from seqfuse.comm.executor import Compute, Start, Wait, WaitStream
from seqfuse.comm.schedules import (
    AllToAllSchedule,
    Return,
    RingSchedule,
    circulate,
    one_step,
    schedule,
)
from tests.support import DEVICE
from tests.support.cases import Case, check_attention, check_block
from tests.support.compare import evaluate
from tests.support.joint import check_joint
from tests.support.layers import randomised
from tests.support.ranks import on_ranks
from tests.support.schedules import REAL_RUN, Late, running
from tests.support.sharded import sharded
from tests.support.streams import Streams

CASE = Case((5, 2), heads=6, head_dim=4, norm=True, lse=True, rope="adjacent")
# Ranks, shard sizes and pattern. Some windows are at home on each rank, and some cross.
LAYOUTS = {
    "heads": (2, (3, 2), CASE),
    "windows": (2, (7, 5), replace(CASE, grid=(12, 3), heads=2, window=(2, 1))),
    "ring": (4, (2, 1, 1, 1), replace(CASE, heads=1)),
    "heads2xring2": (4, (2, 1, 1, 1), replace(CASE, heads=4, causal=True)),
}


class Recording(executor.Runtime):
    """The two streams and the process group's stream, as vector clocks."""

    def __init__(self, group):
        super().__init__(group)
        self.streams = Streams()
        self.compute, self.wire = (
            (self.streams.caller, self.streams.new("1")),
            self.streams.new("2"),
        )

    def on(self, stream):
        return self.streams.on(self.compute[stream])

    def wait_stream(self, stream):
        self.compute[stream].wait_stream(self.compute[1 - stream])

    def start(self, exchange):
        def run():
            executor.Runtime.start(self, exchange).wait()

        return self.streams.transfer(self.wire, [exchange.send], [exchange.receive], run)

    def races_in(self, steps):
        with self.streams:
            REAL_RUN(steps, self)
        self.streams.finish()
        return self.streams.races


def on_shards(kind, strategy, chunks):
    _, sizes, case = LAYOUTS[strategy]
    op = seqfuse.attention_block if kind == "block" else seqfuse.attention
    return case, sharded(op, seqfuse.SequenceParallel(None, 1, strategy, chunks), sizes, tell=True)


def on_any_rank(found):
    """A rank that receives nothing in an exchange cannot miss the wait for it."""
    found = torch.tensor(int(found))
    dist.all_reduce(found)
    return bool(found)


def late_transport(kind, strategy, chunks, backend):
    check = check_block if kind == "block" else check_attention
    case, op = on_shards(kind, strategy, chunks)

    def late(steps, group):
        REAL_RUN(steps, Late(group))

    with running(late) as waits:
        check(case, backend, op)
    assert len(waits) >= 4 * min(chunks, 2)
    for index, name in enumerate(waits):
        if name not in ("fork", "work at home", "last work", "join") and backend == "torch":
            with running(late, index), pytest.raises(AssertionError, match="plain PyTorch"):
                check(case, backend, op)


SCHEDULES = [("heads", 1), ("heads", 3), ("windows", 3), ("ring", 2), ("heads2xring2", 2)]


@pytest.mark.slow(except_for=6)
@pytest.mark.more(except_for=2)
@pytest.mark.parametrize(
    ("strategy", "chunks", "backend"),
    [*((*schedule, "torch") for schedule in SCHEDULES), ("heads", 3, "fused")],
)
@pytest.mark.parametrize("kind", ["block", "attention"])
def test_late_transport(kind, strategy, chunks, backend):
    on_ranks(LAYOUTS[strategy][0], late_transport, kind, strategy, chunks, backend)


def happens_before(kind, strategy, chunks, every_wait):
    case, op = on_shards(kind, strategy, chunks)
    tensors = case.block() if kind == "block" else case.qkv()
    tensors |= {} if case.window else {"bias": case.random(10, 10)}
    options = case.options() | ({"num_heads": case.heads} if kind == "block" else {})

    def races(without):
        found = []

        def record(steps, group):
            found.extend(Recording(group).races_in(steps))

        with running(record, without) as waits, seqfuse.use_backend("torch"):
            evaluate(lambda **t: op(**t, **options), tensors)
        return found, waits

    found, waits = races(None)
    assert found == []
    assert ("fork" in waits) == ("join" in waits) == (chunks > 1 and strategy != "ring")
    for index, name in enumerate(waits if every_wait else ()):
        # The wire is a queue, so waiting for a chunk's last exchange covers its earlier ones.
        if waits[index + 1 : index + 2] != [name]:
            noticed = on_any_rank(bool(races(index)[0]))
            assert noticed, f"nothing noticed that wait {index}, {name!r}, was missing"


@pytest.mark.more(except_for=3)
@pytest.mark.parametrize(("strategy", "chunks"), SCHEDULES)
@pytest.mark.parametrize("kind", ["block", "attention"])
def test_happens_before(kind, strategy, chunks):
    ranks = LAYOUTS[strategy][0]
    on_ranks(ranks, happens_before, kind, strategy, chunks, ranks == 2)


@pytest.mark.slow
def test_happens_before_misses_no_wait_of_a_ring():
    on_ranks(4, happens_before, "block", "ring", 2, True)


@pytest.mark.parametrize("chunks", range(1, 8))
def test_a_chunk_is_unpacked_after_its_work_whichever_chunks_travel(chunks):
    for travels in itertools.product([0, 1], repeat=chunks):
        wires = [[[object()] * n for n in travels] for _ in range(2)]
        done, carried = [set(), set()], {}  # the steps that each stream, and each exchange, follows
        for step in schedule(
            AllToAllSchedule(print, wires[0], one_step(print, chunks), wires[1], print)
        ):
            if isinstance(step, WaitStream):
                done[step.stream] |= done[1 - step.stream]
            elif isinstance(step, Start):
                carried[step.exchange] = set(done[step.stream])
            elif isinstance(step, Wait):
                done[step.stream] |= carried[step.exchange]
            else:
                kind, chunk = step.name.split()
                before = {"work": "pack", "unpack": "work"}.get(kind)
                assert before is None or f"{before} {chunk}" in done[step.stream], travels
                done[step.stream].add(step.name)
        assert done[1] <= done[0]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("teams", [2, 3, 8])
def test_compute_hides_every_exchange_of_a_circuit(teams, overlap):
    there, back = ({step: object() for step in range(1, teams)} for _ in range(2))
    circuit = RingSchedule(print, print, there, print, print, Return(back, print, print))
    steps = circulate(circuit, 0, overlap)
    waits = {step.exchange: i for i, step in enumerate(steps) if isinstance(step, Wait)}
    assert len(waits) == 2 * (teams - 1)
    for i, step in enumerate(steps):
        if isinstance(step, Start):
            between = steps[i : waits[step.exchange]]
            assert any(s.name.startswith("work") for s in between) == overlap, step.name


@pytest.mark.parametrize("chunks", range(2, 9))
def test_compute_lies_between_every_start_and_its_wait(chunks):
    wires = [[[object()] for _ in range(chunks)] for _ in range(2)]
    steps = schedule(
        AllToAllSchedule(print, wires[0], one_step(print, chunks), wires[1], print, print)
    )
    waits = {step.exchange: i for i, step in enumerate(steps) if isinstance(step, Wait)}
    assert len(waits) == 2 * chunks
    for i, step in enumerate(steps):
        if isinstance(step, Start):
            assert any(isinstance(s, Compute) for s in steps[i : waits[step.exchange]]), step.name


def test_the_cuda_runtime_puts_lanes_on_streams():
    caller, second = mock.Mock(name="caller"), mock.Mock(name="second")
    with (
        mock.patch("torch.cuda.current_stream", return_value=caller),
        mock.patch("torch.cuda.Stream", return_value=second),
        mock.patch("torch.cuda.stream", return_value=contextlib.nullcontext()) as enter,
    ):
        runtime = executor.runtime_for(mock.Mock(dist.ProcessGroup), torch.device("cuda", 1))
        executor.run([WaitStream(1, "fork"), WaitStream(0, "join")], runtime)
    assert [call.args for call in enter.call_args_list] == [(second,), (caller,)]
    second.wait_stream.assert_called_once_with(caller)
    caller.wait_stream.assert_called_once_with(second)


def joint_schedules(qk_norm, strategy):
    """Two streams: replicated results travel in exchanges of their own."""
    parallel, sizes = seqfuse.SequenceParallel(None, 1, strategy, 4), (3, 2)
    layer = seqfuse.nn.JointAttention(16, 8, head_dim=4, qk_norm=qk_norm, parallel=parallel)
    layer, found = randomised(layer).to(DEVICE), []
    tensors = {"x": CASE.random(2, 5, 16), "context": CASE.random(2, 3, 16)}

    def late(steps, group):
        REAL_RUN(steps, Late(group))

    with seqfuse.use_backend("torch"):
        with running(lambda steps, group: found.extend(Recording(group).races_in(steps))):
            check_joint(layer, tensors, sizes, tell=True)
        assert found == []
        with running(late) as waits:
            check_joint(layer, tensors, sizes, tell=True)
        for index in (waits.index("combine 0"), waits.index("combine 0") + (strategy == "heads")):
            with running(late, index), pytest.raises(AssertionError, match="plain PyTorch"):
                check_joint(layer, tensors, sizes, tell=True)


@pytest.mark.more(except_for=1)
@pytest.mark.parametrize("strategy", ["heads", "ring"])
@pytest.mark.parametrize("qk_norm", ["rms", "rms_across_heads"])
def test_two_streams_and_a_norm_across_heads_miss_no_wait(qk_norm, strategy):
    on_ranks(2, joint_schedules, qk_norm, strategy)
