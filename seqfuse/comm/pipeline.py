"""Schedules that hide exchanges behind compute: a round trip in chunks, and a circuit of keys."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from seqfuse.comm.executor import Compute, Exchange, Follow, Start, Step, Wait

# Chunks that are on their way while one is worked on. A communicator is a queue, so starting all
# of them at once would hold the first results back.
AHEAD = 2


@dataclass(frozen=True)
class RoundTrip:
    """For chunk c: `fill(c)`, `outward[c]`, `work(c)`, `homeward[c]`, `drain(c)`."""

    fill: Callable[[int], object]
    outward: Sequence[Sequence[Exchange]]
    work: Callable[[int], Sequence[Step]]  # on the chunk's lane
    homeward: Sequence[Sequence[Exchange]]
    drain: Callable[[int], object]
    # Hides the last transfer. It may read what all chunks but the last have drained.
    meanwhile: Callable[[], object] | None = None
    reads_all_work: bool = False  # whether it also reads what the last chunk's work wrote


@dataclass(frozen=True)
class Return:
    """What a circuit sends back after `work(s)`: `homeward[s]`, then `collect(s)`."""

    homeward: Mapping[int, Exchange]
    collect: Callable[[int], object]
    last: Callable[[], object]  # hides the last transfer


@dataclass(frozen=True)
class Circuit:
    """For step s from 1 on: `outward[s]`, `work(s)`. Steps two apart may share their buffers."""

    fill: Callable[[], object]  # writes what goes outward
    first: Callable[[], object]  # hides the first transfer
    outward: Mapping[int, Exchange]
    work: Callable[[int], object]
    finish: Callable[[], object]
    back: Return | None = None


def lane_of(chunk: int, chunks: int) -> int:
    """Chunks alternate, so that one's last wave of programs overlaps the next one's first.

    The last chunk gets lane 1, which leaves lane 0 free for `meanwhile`.
    """
    return (chunks - chunk) % 2 if chunks > 1 else 0


def one_step(run: Callable[[int], object], chunks: int) -> Callable[[int], list[Step]]:
    """As a round trip's `work`, a function that exchanges nothing."""
    return lambda chunk: [Compute(lane_of(chunk, chunks), f"work {chunk}", partial(run, chunk))]


def schedule(trip: RoundTrip, overlap: bool = True) -> list[Step]:
    """The steps of `trip`. With one chunk only `meanwhile` can hide anything, given `overlap`."""
    chunks = len(trip.outward)
    last = chunks - 1

    def send(chunk: int) -> list[Step]:
        lane = lane_of(chunk, chunks)
        fill = Compute(lane, f"fill {chunk}", partial(trip.fill, chunk))
        return [fill, *(Start(lane, f"outward {chunk}", e) for e in trip.outward[chunk])]

    def work(chunk: int) -> list[Step]:
        lane = lane_of(chunk, chunks)
        return [
            *(Wait(lane, f"outward {chunk}", e) for e in trip.outward[chunk]),
            *trip.work(chunk),
            *(Start(lane, f"homeward {chunk}", e) for e in trip.homeward[chunk]),
        ]

    def receive(chunk: int, lane: int) -> list[Step]:
        drain = Compute(lane, f"drain {chunk}", partial(trip.drain, chunk))
        return [*(Wait(lane, f"homeward {chunk}", e) for e in trip.homeward[chunk]), drain]

    meanwhile: list[Step] = [Compute(0, "meanwhile", trip.meanwhile)] if trip.meanwhile else []
    if chunks == 1:
        end = meanwhile + receive(0, 0) if overlap else receive(0, 0) + meanwhile
        return send(0) + work(0) + end

    # Lane 0 drains the earlier chunks. Without an exchange to wait for, it must follow their work.
    stays_on_lane_1 = any(lane_of(c, chunks) and not trip.homeward[c] for c in range(last))
    steps: list[Step] = [Follow(1, "fork")]
    for chunk in range(chunks + AHEAD):
        if chunk < chunks:
            steps += send(chunk)
        if chunk - AHEAD == last and stays_on_lane_1:
            steps.append(Follow(0, "work at home"))
        if chunk >= AHEAD:
            steps += work(chunk - AHEAD)
    for chunk in range(last):
        steps += receive(chunk, 0)
    if trip.reads_all_work:
        steps.append(Follow(0, "last work"))
    return steps + meanwhile + receive(last, 1) + [Follow(0, "join")]


def circulate(circuit: Circuit, lane: int, overlap: bool) -> list[Step]:
    """The steps of `circuit`. Keys arrive one step ahead, and gradients are collected one late."""
    steps: list[Step] = [Compute(lane, "fill keys", circuit.fill)]
    lead, back = int(overlap), circuit.back

    def start(step: int) -> None:
        if step in circuit.outward:
            steps.append(Start(lane, f"keys {step}", circuit.outward[step]))

    def collect(step: int) -> None:
        if back and step in back.homeward:
            steps.append(Wait(lane, f"key gradients {step}", back.homeward[step]))
            steps.append(Compute(lane, f"collect {step}", partial(back.collect, step)))

    start(lead)
    steps.append(Compute(lane, "work on own keys", circuit.first))
    for step, exchange in circuit.outward.items():
        start(step + lead)
        steps.append(Wait(lane, f"keys {step}", exchange))
        steps.append(Compute(lane, f"work on keys {step}", partial(circuit.work, step)))
        if back:
            steps.append(Start(lane, f"key gradients {step}", back.homeward[step]))
            collect(step - lead)
    if back:
        steps.append(Compute(lane, "work on own keys", back.last))
        collect(len(back.homeward) + 1 - lead)
    return [*steps, Compute(lane, "finish", circuit.finish)]
