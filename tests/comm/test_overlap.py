"""Two checks on the schedule, each shown to fail when any one wait is taken out of it.

A late transport moves data only when it is waited for. A recording follows every element that each
lane and each exchange reads and writes, and demands a happens-before order between conflicts.
"""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import seqfuse
from seqfuse.comm import executor
from seqfuse.comm.executor import Compute, Follow, Start, Wait
from seqfuse.comm.pipeline import RoundTrip, one_step, schedule
from tests.support.cases import Case, check_attention, check_block
from tests.support.compare import evaluate
from tests.support.ranks import on_ranks
from tests.support.sharded import sharded

CASE = Case((5, 2), heads=6, head_dim=4, norm=True, lse=True, rope="adjacent")
WIRE = 2  # the clock of the process group's stream, after those of the two lanes


class Late(executor.Runtime):
    def start(self, exchange):
        exchange.receive.fill_(torch.nan)
        return mock.Mock(wait=lambda: executor.Runtime.start(self, exchange).wait())


class Recording(executor.Runtime, TorchDispatchMode):
    """Vector clocks over the two lanes and the wire, and each element's last accesses by each."""

    def __init__(self, group):
        executor.Runtime.__init__(self, group)
        TorchDispatchMode.__init__(self)
        self.clocks, self.lane = torch.zeros(3, 3, dtype=torch.int64), 0
        self.history, self.races = {}, []

    @contextlib.contextmanager
    def on(self, lane):
        self.lane = lane
        yield

    def follow(self, lane):
        self.after(lane, self.clocks[1 - lane])

    def start(self, exchange):
        self.after(WIRE, self.clocks[self.lane])
        self.access(WIRE, [exchange.send], [exchange.receive])
        super().start(exchange).wait()
        done = self.clocks[WIRE].clone()
        return mock.Mock(wait=lambda: self.after(self.lane, done))

    def after(self, stream, clock):
        self.clocks[stream] = torch.maximum(self.clocks[stream], clock)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        # `contiguous`, `to` and `reshape` count as views, even when they copy.
        storages = {t.untyped_storage().data_ptr() for t in tree_leaves(result) if op.is_view}
        viewing = op.is_view and storages == {args[0].untyped_storage().data_ptr()}
        if not viewing and "empty" not in op.__name__:
            given = dict(zip([a.name for a in op._schema.arguments], args, strict=False)) | (
                kwargs or {}
            )
            changed = [given[a.name] for a in op._schema.arguments if a.is_write]
            self.access(self.lane, tree_leaves(given), changed or tree_leaves(result))
        return result

    def access(self, stream, reads, writes):
        self.clocks[stream, stream] += 1
        for writing, tensors in enumerate((reads, writes)):
            for t in tensors:
                if not isinstance(t, torch.Tensor) or t.numel() == 0:
                    continue
                storage = t.untyped_storage()  # kept in the history, so no address is used twice
                elements = storage.nbytes() // t.itemsize
                fresh = storage, torch.zeros(2, 3, elements, dtype=torch.int64)
                if not writing:
                    fresh[1][1, 0] = 1  # if this is its first use, the caller wrote it
                times = self.history.setdefault(storage.data_ptr(), fresh)[1]
                where = torch.arange(elements).as_strided(t.shape, t.stride(), t.storage_offset())
                conflicting = times[0 if writing else 1 :, :, where.flatten()].amax((0, 2))
                if (conflicting > self.clocks[stream]).any():
                    self.races.append(f"stream {stream} on a tensor of shape {tuple(t.shape)}")
                times[writing, stream, where.flatten()] = self.clocks[stream, stream]

    def run(self, steps):
        self.clocks[0, 0] = 1  # the caller's work so far, which made every operand

        def recorded(step):
            def run():
                with self:
                    step.run()

            return Compute(step.lane, step.name, run) if isinstance(step, Compute) else step

        REAL_RUN([recorded(step) for step in steps], self)
        if (self.clocks.diagonal() > self.clocks[0]).any():
            self.races.append("work is in flight when the caller goes on")


REAL_RUN = executor.run


@contextlib.contextmanager
def running(run, without=None):
    """Hand each schedule to `run`, less wait number `without`. Yields the waits seen."""
    waits = []

    def patched(steps, runtime):
        kept = []
        for step in steps:
            if isinstance(step, (Wait, Follow)):
                waits.append(step.name)
                if len(waits) - 1 == without:
                    continue
            kept.append(step)
        run(kept, runtime.group)

    with mock.patch.object(executor, "run", patched):
        yield waits


def late_transport(kind, chunks, backend):
    check, op = (
        (check_block, seqfuse.attention_block)
        if kind == "block"
        else (check_attention, seqfuse.attention)
    )
    op = sharded(op, seqfuse.SequenceParallel(chunks=chunks), (3, 2), tell=True)

    def late(steps, group):
        REAL_RUN(steps, Late(group))

    with running(late) as waits:
        check(CASE, backend, op)
    assert len(waits) >= 4 * chunks
    for index, name in enumerate(waits):
        if name not in ("fork", "join") and backend == "torch":
            with running(late, index), pytest.raises(AssertionError, match="plain PyTorch"):
                check(CASE, backend, op)


@pytest.mark.parametrize(("chunks", "backend"), [(1, "torch"), (3, "torch"), (3, "fused")])
@pytest.mark.parametrize("kind", ["block", "attention"])
def test_late_transport(kind, chunks, backend):
    on_ranks(2, late_transport, kind, chunks, backend)


def happens_before(kind, chunks):
    op = seqfuse.attention_block if kind == "block" else seqfuse.attention
    op = sharded(op, seqfuse.SequenceParallel(chunks=chunks), (3, 2), tell=True)
    tensors = (CASE.block() if kind == "block" else CASE.qkv()) | {"bias": CASE.random(10, 10)}
    options = CASE.options() | ({"num_heads": 6} if kind == "block" else {})

    def races(without):
        found = []

        def record(steps, group):
            recording = Recording(group)
            recording.run(steps)
            found.extend(recording.races)

        with running(record, without) as waits, seqfuse.use_backend("torch"):
            evaluate(lambda **t: op(**t, **options), tensors)
        return found, waits

    found, waits = races(None)
    assert found == []
    assert ("fork" in waits) == ("join" in waits) == (chunks > 1)
    for index, name in enumerate(waits):
        # The wire is a queue, so waiting for a chunk's last exchange covers its earlier ones.
        if waits[index + 1 : index + 2] != [name]:
            assert races(index)[0], f"nothing noticed that wait {index}, {name!r}, was missing"


@pytest.mark.parametrize("chunks", [1, 3])
@pytest.mark.parametrize("kind", ["block", "attention"])
def test_happens_before(kind, chunks):
    on_ranks(2, happens_before, kind, chunks)


@pytest.mark.parametrize("chunks", range(2, 9))
def test_compute_lies_between_every_start_and_its_wait(chunks):
    wires = [[[object()] for _ in range(chunks)] for _ in range(2)]
    steps = schedule(RoundTrip(print, wires[0], one_step(print, chunks), wires[1], print, print))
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
        executor.run([Follow(1, "fork"), Follow(0, "join")], runtime)
    assert [call.args for call in enter.call_args_list] == [(second,), (caller,)]
    second.wait_stream.assert_called_once_with(caller)
    caller.wait_stream.assert_called_once_with(second)
