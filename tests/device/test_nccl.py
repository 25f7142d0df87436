"""The executor on a real process group: one NCCL rank on a GPU, or else two gloo ranks.

A layer on one rank exchanges nothing, so these tests hand the executor their own steps.
"""

import datetime
from functools import partial

import pytest
import torch
import torch.distributed as dist

import seqfuse
from seqfuse.comm import collectives, executor, schedules
from seqfuse.comm.executor import Compute, Exchange, Start, Wait, WaitStream
from seqfuse.comm.group import WORLD
from tests.support import DEVICE, ON_GPU
from tests.support.ranks import on_ranks

TOKENS = 2048 if ON_GPU else 8
assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0)


@pytest.fixture
def on_group(tmp_path):
    """Calls a function on every rank of the world."""
    if not ON_GPU:
        yield partial(on_ranks, 2)
        return
    torch.cuda.set_device(DEVICE)
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("nccl", f"file://{tmp_path}/store", timeout, world_size=1, rank=0)
    yield lambda function, *arguments: function(*arguments)
    dist.destroy_process_group()


def random(*shape):
    return torch.randn(shape).to(DEVICE, torch.bfloat16)


def copy_late(target, source):
    """On a GPU the stream is busy for 5 ms first, so whoever does not wait reads NaN."""
    if ON_GPU:
        torch.cuda._sleep(10_000_000)
    target.copy_(source)


def runtime():
    found = executor.runtime_for(dist.group.WORLD, DEVICE)
    assert isinstance(found, executor.CudaRuntime) == ON_GPU
    return found


def attend(x):
    return seqfuse.attention(x, x, x, window=(16,))


def round_trip(chunks):
    """Piece r of each chunk goes to rank r, which attends to it and sends the result back."""
    ranks = dist.get_world_size()
    streams = set()
    for _ in range(2):  # the first pass connects and compiles, which would hide a race
        x = random(chunks, ranks, TOKENS, 2, 64) + dist.get_rank()
        sent, arrived, attended, returned, y = (torch.full_like(x, torch.nan) for _ in range(5))
        counts = [x[0, 0].numel()] * ranks

        def exchanges(sends, receives, counts=counts):
            pairs = zip(sends, receives, strict=True)
            return [[Exchange(s.view(-1), r.view(-1), counts, counts)] for s, r in pairs]

        def work(chunk, attended=attended, arrived=arrived):
            streams.add(torch.cuda.current_stream().cuda_stream if ON_GPU else None)
            copy_late(attended[chunk], attend(arrived[chunk]))

        trip = schedules.AllToAllSchedule(
            lambda chunk, sent=sent, x=x: copy_late(sent[chunk], x[chunk]),
            exchanges(sent, arrived),
            schedules.one_step(work, chunks),
            exchanges(attended, returned),
            lambda chunk, y=y, returned=returned: copy_late(y[chunk], returned[chunk]),
        )
        executor.run(schedules.schedule(trip), runtime())
        assert_equal(y.clone(), torch.stack([attend(chunk) for chunk in x]))
    assert len(streams) == (2 if ON_GPU and chunks > 1 else 1)


@pytest.mark.parametrize("chunks", [1, 4])
def test_a_round_trip_of_all_to_alls(on_group, chunks):
    on_group(round_trip, chunks)


def ring(tokens):
    """Both streams pass a tensor on three times, from one peer to the next."""
    rank, ranks, hops = dist.get_rank(), dist.get_world_size(), 3
    for _ in range(2):
        x = random(ranks, 2, tokens, 64)  # of every rank, for each stream
        held = x.new_full((2, hops + 1, tokens, 64), torch.nan)
        steps = [WaitStream(1, "fork")]
        for stream in (0, 1):
            steps.append(
                Compute(stream, "fill", partial(copy_late, held[stream, 0], x[rank, stream]))
            )
        for hop in range(hops):
            shifts = [Exchange.shift(own[hop], own[hop + 1], rank, ranks, 1) for own in held]
            steps += [Start(stream, "keys", shift) for stream, shift in enumerate(shifts)]
            for stream, shift in enumerate(shifts):
                steps += [Wait(stream, "keys", shift), Compute(stream, "work", shift.receive.neg_)]
        executor.run([*steps, WaitStream(0, "join")], runtime())
        assert_equal(held[:, hops].clone(), -x[(rank - hops) % ranks])


@pytest.mark.parametrize("tokens", [TOKENS, 0])
def test_a_ring_of_sends_to_one_peer(on_group, tokens):
    on_group(ring, tokens)


def exchange_between_graphs():
    """The op first compares the ranks' shapes, as a sharded layer does."""
    rows = [4] * dist.get_world_size()

    def there_and_back(x, weight):
        x = collectives.all_to_all_rows(x @ weight, rows, rows, WORLD, True)
        return collectives.all_to_all_rows(x @ weight, rows, rows, WORLD, True) @ weight

    torch.compiler.reset()
    compiled = torch.compile(there_and_back, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):  # Inductor warms up, records, and then replays
        torch.compiler.cudagraph_mark_step_begin()
        x, weight = (torch.randn(n, 8, device=DEVICE).double() for n in (sum(rows), 8))
        x += dist.get_rank()
        torch.testing.assert_close(compiled(x, weight), x @ weight @ weight @ weight)


def test_an_all_to_all_under_reduce_overhead(on_group):
    on_group(exchange_between_graphs)
