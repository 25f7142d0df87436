"""Records when a rank computes, when it waits and when each exchange is on the link; draws that."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from bench import measure
from bench.link import Link
from bench.overlap.transports import from_every_rank, payload
from bench.record import Json
from seqfuse.comm import executor
from seqfuse.comm.executor import Exchange, Pending, Runtime

Moment = Callable[[], float]  # seconds on the host's monotonic clock, known once the step is over

ATTENTION, OTHER, WAITING, DISPATCH, COMBINE = LEGEND = (
    "attention",
    "projections and copies",
    "waiting",
    "transfer to attention",
    "transfer back",
)
COLOURS = dict(zip(LEGEND, ("#1f5fa8", "#9cc3e6", "#e4e4e4", "#e07b26", "#f3c17e"), strict=True))


class Clock:
    """The ranks of one machine read the same monotonic clock, so their moments compare."""

    def now(self) -> Moment:
        seconds = time.perf_counter()
        return lambda: seconds

    def when_done(self, work: Any) -> Moment:
        """gloo calls back from its own thread, whatever the caller is doing by then."""
        return work.get_future().then(lambda _: time.perf_counter()).wait


class CudaClock(Clock):
    def __init__(self) -> None:
        self.watcher, self.origin = torch.cuda.Stream(), torch.cuda.Event(enable_timing=True)
        self.origin.record()
        self.origin.synchronize()
        self.offset = time.perf_counter()

    def now(self) -> Moment:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return lambda: self.offset + self.origin.elapsed_time(event) / 1e3

    def when_done(self, work: Any) -> Moment:
        with torch.cuda.stream(self.watcher):
            work.wait()
            return self.now()


class Timed(Runtime):
    """Wraps a runtime for one list of steps, which the executor enters in order."""

    def __init__(self, inner: Runtime, steps: Sequence[executor.Step], log: "Log") -> None:
        super().__init__(inner.group)
        self.inner, self.steps, self.log = inner, iter(steps), log

    @contextlib.contextmanager
    def on(self, stream: int) -> Iterator[None]:
        self.step = next(self.steps)
        with self.inner.on(stream):
            start = self.log.clock.now()
            yield
            self.log.steps.append((self.step, (start, self.log.clock.now())))

    def wait_stream(self, stream: int) -> None:
        self.inner.wait_stream(stream)

    def start(self, exchange: Exchange) -> Pending:
        issued, work = self.log.clock.now(), self.inner.start(exchange)
        done = self.log.clock.when_done(work)
        self.log.exchanges.append((self.step.name, payload(self, exchange), issued, done))
        return work


class Log:
    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.steps: list[tuple[executor.Step, tuple[Moment, Moment]]] = []
        self.exchanges: list[tuple[str, int, Moment, Moment]] = []


def record(step: measure.Step, link: Link) -> Json:
    """Each of the `ranks`' steps, and the `transfers`, in seconds from the start of `step`."""
    link.barrier()
    log, run = Log(CudaClock() if link.device.type == "cuda" else Clock()), executor.run
    begin = log.clock.now()
    with mock.patch.object(executor, "run", lambda s, runtime: run(s, Timed(runtime, s, log))):
        step()
    end = log.clock.now()
    measure.wait_for(link.device)
    zero = min(from_every_rank(begin()))

    def span(start: Moment, stop: Moment) -> Json:
        return {"start": start() - zero, "end": stop() - zero}

    steps = [{"kind": type(s).__name__, "name": s.name} | span(*when) for s, when in log.steps]
    ranks = from_every_rank(span(begin, end) | {"steps": steps})
    own = [(name, size, start() - zero, stop() - zero) for name, size, start, stop in log.exchanges]
    seconds = max(rank["end"] for rank in ranks)
    return {"seconds": seconds, "ranks": ranks, "transfers": transfers(from_every_rank(own))}


def transfers(ranks: Sequence[Sequence[tuple[str, int, float, float]]]) -> list[Json]:
    """From each rank's (name, bytes, issued, done) for each exchange, in order.

    Data flows once every rank has issued the exchange and the link's queue has reached it. It is
    over when the last rank has all of it.
    """
    found: list[Json] = []
    for exchange in zip(*ranks, strict=True):
        names, sizes, issued, done = zip(*exchange, strict=True)
        start = max(*issued, found[-1]["end"] if found else 0)
        end = max(start, *done)
        found.append({"name": names[0], "bytes": sum(sizes), "start": start, "end": end})
    return found


def draw(panels: dict[str, dict[str, Json]], caption: str, path: Path) -> None:
    """`panels[title][label]` is a result of `record`. Raises ImportError without matplotlib."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    figure = Figure(figsize=(10, 0.8 + 2.6 * len(panels)))
    for axes, title in zip(figure.subplots(len(panels), squeeze=False)[:, 0], panels, strict=True):
        ticks: dict[float, str] = {}
        for index, (label, timeline) in enumerate(panels[title].items()):
            top = 4.4 * index
            axes.text(0, top - 0.6, f"{label}: {1e3 * timeline['seconds']:,.0f} ms", va="bottom")
            first, second = map(_of_rank, timeline["ranks"][:2])
            rows_shown = {
                "rank 0": first,
                "link": _of_link(timeline["transfers"]),
                "rank 1": second,
            }
            for row, (name, spans) in enumerate(rows_shown.items()):
                ticks[top + row] = name
                for kind, span in spans:
                    start, width = 1e3 * span["start"], 1e3 * (span["end"] - span["start"])
                    axes.barh(top + row, width, 0.85, start, color=COLOURS[kind], ec="w", lw=0.4)
        axes.set_yticks(list(ticks), list(ticks.values()))
        axes.set_ylim(max(ticks) + 0.7, -1.6)
        axes.set_xlim(0)
        axes.set_title(title, loc="left", fontweight="bold", fontsize=11)
        axes.tick_params(axis="y", length=0)
        axes.xaxis.set_major_formatter("{x:,g} ms")
        axes.spines[["top", "right", "left"]].set_visible(False)
    figure.set_layout_engine("constrained", hspace=0.08)
    handles = [Patch(color=colour, label=kind) for kind, colour in COLOURS.items()]
    figure.legend(handles=handles, loc="outside upper center", ncols=len(handles), frameon=False)
    figure.supxlabel(caption, fontsize=9, color="dimgray")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)


def _of_rank(rank: Json) -> Iterator[tuple[str, Json]]:
    """From back to front. Outside a wait the rank computes, also between the executor's steps."""
    yield OTHER, rank
    for step in rank["steps"]:
        # A shorter wait would show only as its edge.
        if step["kind"] == "Wait" and step["end"] - step["start"] > rank["end"] / 1000:
            yield WAITING, step
    yield from ((ATTENTION, step) for step in rank["steps"] if step["name"].startswith("work"))


def _of_link(found: Sequence[Json]) -> Iterator[tuple[str, Json]]:
    return ((DISPATCH if t["name"].startswith("dispatch") else COMBINE, t) for t in found)
