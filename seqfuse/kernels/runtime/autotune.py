"""Finds a kernel's fastest tile with `triton.autotune`, among those whose numbers are right."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import triton
from triton.errors import TritonError

from seqfuse.kernels.runtime import tiles
from seqfuse.kernels.runtime.launch import Launch, Launcher, using
from seqfuse.kernels.runtime.tiles import Problem, Tile, default_tile

# Milliseconds that a function takes.
Timer = Callable[[Callable[[], object]], float]
# Gets the name of what is about to run. Returns None, or a reason to leave it out: a caller that
# watches from another process may know that it crashed before.
Attempt = Callable[[str], str | None]


class Rejected(Exception):
    """A candidate tile failed. It is not an `OutOfResources`, so no smaller tile is tried."""


@dataclass
class Trial(Launcher):
    """A launcher that runs on `tiles`, or else the defaults, and keeps one launch per problem."""

    tiles: dict[Problem, Tile]
    strict: Problem | None = None  # whose tile must run as it is
    launches: dict[Problem, Launch] = field(default_factory=dict)
    _asked: dict[str, Problem] = field(default_factory=dict)

    def tile(self, problem: Problem, device: torch.device) -> Tile:
        self._asked[problem.kernel] = problem
        return self.tiles.get(problem) or default_tile(problem)

    def run(self, kernel: Any, tile: Tile, programs: int, arguments: tuple[Any, ...]) -> None:
        problem = self._asked[kernel.fn.__name__]
        try:
            super().run(kernel, tile, programs, arguments)
        except (TritonError, RuntimeError) as error:
            if problem == self.strict:
                raise Rejected(str(error).strip().partition("\n")[0]) from error
            raise
        if self.strict in (None, problem):
            self.launches[problem] = Launch(kernel, tile, programs, arguments)


class Outcome(NamedTuple):
    milliseconds: dict[Tile, float]
    discarded: dict[Tile, str]  # with the reason


def problems_of(run: Callable[[], object]) -> list[Problem]:
    """The problems of the kernels that `run` launches."""
    trial = Trial({})
    with using(trial):
        run()
    wait_for_gpu()
    return list(trial.launches)


def time_tiles(
    problem: Problem, is_right: Callable[[], bool], timer: Timer, attempt: Attempt = lambda _: None
) -> Outcome:
    """Time the candidates with which `is_right`, which launches the kernel, returns True."""
    launches: dict[Tile, Launch] = {}
    discarded: dict[Tile, str] = {}
    shared: dict[tuple[int, int], Launch] = {}  # arguments depend on these alone, and are large
    for tile in tiles.candidates(problem):
        if fault := attempt(f"{problem} on {tile}"):
            discarded[tile] = fault
            continue
        trial = Trial({problem: tile}, strict=problem)
        try:
            with using(trial):
                right = is_right()
        except Rejected as error:
            wait_for_gpu()
            discarded[tile] = str(error)
            continue
        if not right:
            discarded[tile] = "wrong numbers"
        elif problem in trial.launches:
            launches[tile] = shared.setdefault((tile.rows, tile.columns), trial.launches[problem])
    if fault := attempt(f"timing {problem}"):
        return Outcome({}, discarded | dict.fromkeys(launches, fault))
    return Outcome(_autotune(launches, timer), discarded)


def wait_for_gpu() -> None:
    """Wait for all launches. Raises if one has faulted, after which this process can run none."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


class _Replay:
    """What `triton.autotune` times in place of the kernel: a launch's grid depends on its tile."""

    arg_names = ("CANDIDATE",)

    def __init__(self, launches: dict[Tile, Launch]) -> None:
        self.launches = list(launches.items())
        self.fn = self.launches[0][1].kernel

    def run(self, *, CANDIDATE: int, **options: object) -> None:
        tile, (kernel, _, programs, arguments) = self.launches[CANDIDATE]
        Launcher().run(kernel, tile, programs, arguments)


def _autotune(launches: dict[Tile, Launch], timer: Timer) -> dict[Tile, float]:
    if len(launches) < 2:  # Triton does not time a lone candidate
        return {tile: timer(lambda: _Replay(launches).run(CANDIDATE=0)) for tile in launches}
    configs = [triton.Config({"CANDIDATE": index}) for index in range(len(launches))]
    tuner = triton.autotune(configs, key=[], do_bench=lambda call, quantiles: [timer(call)] * 3)(
        _Replay(launches)
    )
    tuner.cache_results = False  # its cache on disk knows nothing of our problems
    tuner.run()
    return {tile: tuner.configs_timings[c][0] for tile, c in zip(launches, configs, strict=True)}


def gpu_timer(function: Callable[[], object]) -> float:
    """The median milliseconds of `function` by CUDA events, with L2 flushed before each run."""
    return triton.testing.do_bench(function, return_mode="median")
