"""The schedule that hides a round trip behind compute: send chunks out, work, send them back."""

from collections.abc import Callable, Sequence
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
    work: Callable[[int], object]
    homeward: Sequence[Sequence[Exchange]]
    drain: Callable[[int], object]
    # Hides the last transfer. It may read what all chunks but the last have drained.
    meanwhile: Callable[[], object] | None = None


def lane_of(chunk: int, chunks: int) -> int:
    """Chunks alternate, so that one's last wave of programs overlaps the next one's first.

    The last chunk gets lane 1, which leaves lane 0 free for `meanwhile`.
    """
    return (chunks - chunk) % 2 if chunks > 1 else 0


def schedule(trip: RoundTrip) -> list[Step]:
    """The steps of `trip`. With one chunk nothing overlaps."""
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
            Compute(lane, f"work {chunk}", partial(trip.work, chunk)),
            *(Start(lane, f"homeward {chunk}", e) for e in trip.homeward[chunk]),
        ]

    def receive(chunk: int, lane: int) -> list[Step]:
        drain = Compute(lane, f"drain {chunk}", partial(trip.drain, chunk))
        return [*(Wait(lane, f"homeward {chunk}", e) for e in trip.homeward[chunk]), drain]

    meanwhile: list[Step] = [Compute(0, "meanwhile", trip.meanwhile)] if trip.meanwhile else []
    if chunks == 1:
        return send(0) + work(0) + receive(0, 0) + meanwhile

    steps: list[Step] = [Follow(1, "fork")]
    for chunk in range(chunks + AHEAD):
        if chunk < chunks:
            steps += send(chunk)
        if chunk >= AHEAD:
            steps += work(chunk - AHEAD)
    for chunk in range(last):
        steps += receive(chunk, 0)
    return steps + meanwhile + receive(last, 1) + [Follow(0, "join")]
