"""Schedules that hide exchanges behind compute: an all-to-all in chunks, and a ring of keys.

To dispatch is to send tokens to the ranks that attend with them, and to combine is to send the
results back.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from seqfuse.comm.executor import Compute, Exchange, Start, Step, Wait, WaitStream

# Chunks that are on their way while one is worked on. A communicator is a queue, so starting all
# of them at once would hold the first results back.
AHEAD = 2


@dataclass(frozen=True)
class AllToAllSchedule:
    """For chunk c: `pack(c)`, `dispatch[c]`, `work(c)`, `combine[c]`, `unpack(c)`."""

    pack: Callable[[int], object]
    dispatch: Sequence[Sequence[Exchange]]
    work: Callable[[int], Sequence[Step]]  # on the chunk's stream
    combine: Sequence[Sequence[Exchange]]
    unpack: Callable[[int], object]
    # Hides the last transfer. It may read what all chunks but the last have unpacked.
    meanwhile: Callable[[], object] | None = None
    reads_all_work: bool = False  # whether it also reads what the last chunk's work wrote
    # Whether all chunks are packed before the first is worked on, to hide the first transfer.
    packs_first: bool = False


@dataclass(frozen=True)
class Return:
    """What a ring sends back after `work(s)`: `combine[s]`, then `collect(s)`."""

    combine: Mapping[int, Exchange]
    collect: Callable[[int], object]
    last: Callable[[], object]  # hides the last transfer


@dataclass(frozen=True)
class RingSchedule:
    """For step s from 1 on: `dispatch[s]`, `work(s)`. Steps two apart may share their buffers."""

    pack: Callable[[], object]  # writes what is dispatched
    first: Callable[[], object]  # hides the first transfer
    dispatch: Mapping[int, Exchange]
    work: Callable[[int], object]
    finish: Callable[[], object]
    back: Return | None = None


def stream_of(chunk: int, chunks: int) -> int:
    """The stream that works on a chunk.

    Chunks alternate, so that one's last wave of programs overlaps the next one's first. The last
    chunk gets stream 1, which leaves stream 0 free for `meanwhile`.
    """
    return (chunks - chunk) % 2 if chunks > 1 else 0


def one_step(run: Callable[[int], object], chunks: int) -> Callable[[int], list[Step]]:
    """`run` as the `work` of an `AllToAllSchedule`, for work that exchanges nothing."""
    return lambda chunk: [Compute(stream_of(chunk, chunks), f"work {chunk}", partial(run, chunk))]


def schedule(chunked: AllToAllSchedule, overlap: bool = True) -> list[Step]:
    """The steps of `chunked`. With one chunk, only `meanwhile` overlaps anything."""
    chunks = len(chunked.dispatch)
    last = chunks - 1

    def pack(chunk: int) -> Step:
        return Compute(stream_of(chunk, chunks), f"pack {chunk}", partial(chunked.pack, chunk))

    def send(chunk: int) -> list[Step]:
        stream = stream_of(chunk, chunks)
        starts = [Start(stream, f"dispatch {chunk}", e) for e in chunked.dispatch[chunk]]
        if not chunked.packs_first or chunk < AHEAD:
            return [pack(chunk), *starts]
        if chunk > AHEAD:
            return [*starts]
        return [pack(chunk), *starts, *map(pack, range(chunk + 1, chunks))]

    def work(chunk: int) -> list[Step]:
        stream = stream_of(chunk, chunks)
        return [
            *(Wait(stream, f"dispatch {chunk}", e) for e in chunked.dispatch[chunk]),
            *chunked.work(chunk),
            *(Start(stream, f"combine {chunk}", e) for e in chunked.combine[chunk]),
        ]

    def receive(chunk: int, stream: int) -> list[Step]:
        unpack = Compute(stream, f"unpack {chunk}", partial(chunked.unpack, chunk))
        return [*(Wait(stream, f"combine {chunk}", e) for e in chunked.combine[chunk]), unpack]

    meanwhile: list[Step] = (
        [Compute(0, "meanwhile", chunked.meanwhile)] if chunked.meanwhile else []
    )
    if chunks == 1:
        end = meanwhile + receive(0, 0) if overlap else receive(0, 0) + meanwhile
        return send(0) + work(0) + end

    # Stream 0 unpacks the earlier chunks. With no exchange to wait for, it must follow their work.
    stays_on_stream_1 = any(stream_of(c, chunks) and not chunked.combine[c] for c in range(last))
    steps: list[Step] = [WaitStream(1, "fork")]
    for chunk in range(chunks + AHEAD):
        if chunk < chunks:
            steps += send(chunk)
        if chunk - AHEAD == last and stays_on_stream_1:
            steps.append(WaitStream(0, "work at home"))
        if chunk >= AHEAD:
            steps += work(chunk - AHEAD)
    for chunk in range(last):
        steps += receive(chunk, 0)
    if chunked.reads_all_work:
        steps.append(WaitStream(0, "last work"))
    return steps + meanwhile + receive(last, 1) + [WaitStream(0, "join")]


def circulate(ring: RingSchedule, stream: int, overlap: bool) -> list[Step]:
    """The steps of `ring`. Keys arrive one step ahead, and gradients are collected one late."""
    steps: list[Step] = [Compute(stream, "pack keys", ring.pack)]
    lead, back = int(overlap), ring.back

    def start(step: int) -> None:
        if step in ring.dispatch:
            steps.append(Start(stream, f"keys {step}", ring.dispatch[step]))

    def collect(step: int) -> None:
        if back and step in back.combine:
            steps.append(Wait(stream, f"key gradients {step}", back.combine[step]))
            steps.append(Compute(stream, f"collect {step}", partial(back.collect, step)))

    start(lead)
    steps.append(Compute(stream, "work on own keys", ring.first))
    for step, exchange in ring.dispatch.items():
        start(step + lead)
        steps.append(Wait(stream, f"keys {step}", exchange))
        steps.append(Compute(stream, f"work on keys {step}", partial(ring.work, step)))
        if back:
            steps.append(Start(stream, f"key gradients {step}", back.combine[step]))
            collect(step - lead)
    if back:
        steps.append(Compute(stream, "work on own keys", back.last))
        collect(len(back.combine) + 1 - lead)
    return [*steps, Compute(stream, "finish", ring.finish)]
