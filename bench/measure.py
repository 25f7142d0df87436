"""Time and peak memory of a call, on a CPU or a GPU."""

import itertools
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import torch

K = TypeVar("K")
Step = Callable[[], object]

# Quicker calls are repeated to fill a sample, so that a GPU's queue stays full as in a model.
SAMPLE_SECONDS = 0.03


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def seconds(step: Step, device: torch.device, calls: int = 1) -> float:
    """Wall time per call."""
    wait_for(device)
    start = time.perf_counter()
    for _ in range(calls):
        step()
    wait_for(device)
    return (time.perf_counter() - start) / calls


def interleaved(
    steps: Mapping[K, Step],
    device: torch.device,
    repeats: int,
    before: Callable[[K], object] = lambda key: None,
) -> Iterator[dict[K, float]]:
    """Rounds of one sample each. The order turns, so that drift falls on all steps alike."""

    def sample(key: K, calls: int) -> float:
        before(key)
        return seconds(steps[key], device, calls)

    calls = {key: math.ceil(SAMPLE_SECONDS / sample(key, 1)) for key in steps}
    order = list(steps)
    for _ in range(repeats):
        yield {key: sample(key, calls[key]) for key in order}
        order = order[1:] + order[:1]


def peak_bytes(step: Step, device: torch.device) -> int:
    """The most that torch's allocator holds during `step`, above what it held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    # The CPU allocator keeps no statistics, but reports each allocation and release to a profiler.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs every start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))
