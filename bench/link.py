"""Starts the ranks of a benchmark, and times them over the link that joins them.

With a GPU for each rank that is NCCL. Otherwise it is gloo, one thread per rank, over a loopback
whose rate the benchmark sets:

    def measure(link):  # at module level; every rank calls it
        free = link.seconds(step)
        rate = link.bytes_sent(step) / (free / 2)
        return link.in_turn({"free": (step, None), "slow": (step, rate)}, repeats=5)

    samples = run(measure, ranks=2)[0]
"""

import contextlib
import datetime
import math
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import start_processes

from bench import measure
from bench.loopback import LinkError, Loopback, isolating_prefix, namespace
from bench.measure import Step

K = TypeVar("K")
T = TypeVar("T")

TIMEOUT = datetime.timedelta(minutes=10)
LATEST_ACKNOWLEDGEMENT = 0.25  # seconds; Linux holds one back for up to 0.2
COUNTS = 5  # of bytes, at most


@dataclass(frozen=True)
class Link:
    """One rank's end of the link. Every rank must call the methods, and gets the same answer."""

    rank: int
    ranks: int
    device: torch.device
    loopback: Loopback | None  # None on NCCL, where there is no rate to set and no counter
    store: Any  # in a file, so that using it sends nothing

    def barrier(self) -> None:
        self.largest(0.0)

    def largest(self, value: float) -> float:
        """Of the ranks' values."""
        values = torch.tensor(value, dtype=torch.float64, device=self.device)
        dist.all_reduce(values, dist.ReduceOp.MAX)
        return values.item()

    @contextlib.contextmanager
    def limited(self, rate: float | None) -> Iterator[None]:
        """Within this, all ranks together send `rate` bytes per second. None sets no limit."""
        if rate is None:
            yield
            return
        if not 1 <= rate < math.inf:
            raise ValueError(f"rate must be at least 1 byte per second and finite, got {rate}")
        loopback = self._emulated("set a rate")
        self.barrier()
        if self.rank == 0:
            loopback.set_rate(rate)
        try:
            self.barrier()
            yield
            self.barrier()
        finally:
            if self.rank == 0:
                loopback.set_rate(None)
        self.barrier()

    def bytes_sent(self, step: Step) -> int:
        """By all ranks together during `step`, with TCP's headers and acknowledgements.

        On a busy machine TCP repeats a segment that a sleeping rank has not acknowledged. Such a
        count is taken again.
        """
        loopback = self._emulated("count bytes")
        for _ in range(COUNTS):
            self._meet_silently()
            time.sleep(LATEST_ACKNOWLEDGEMENT)
            before = loopback.sent(), loopback.repeated()
            self._meet_silently()
            step()
            self._meet_silently()
            sent, repeated = loopback.sent() - before[0], loopback.repeated() - before[1]
            self._meet_silently()
            if not self.largest(repeated):
                break
        return round(self.largest(sent))

    def seconds(self, step: Step, calls: int = 1) -> float:
        """Wall time per call, from a common start until the slowest rank is done."""
        self.barrier()
        return self.largest(measure.seconds(step, self.device, calls))

    def in_turn(
        self, contenders: Mapping[K, tuple[Step, float | None]], repeats: int, warm: bool = False
    ) -> dict[K, list[float]]:
        """`repeats` times of each `(step, rate)`. On a CPU, `warm` saves the call that warms up.

        Sample i of every contender comes from round i. The order turns, so that drift falls on
        all of them alike.
        """
        order, calls = list(contenders), {step: 1 for step, _ in contenders.values()}
        for step in calls:
            if self.device.type == "cuda":  # the first call builds kernels and communicators
                step()
            if self.device.type == "cuda" or not warm:
                calls[step] = math.ceil(measure.SAMPLE_SECONDS / self.seconds(step))
        samples: dict[K, list[float]] = {key: [] for key in order}
        for _ in range(repeats):
            for key in order:
                step, rate = contenders[key]
                with self.limited(rate):
                    samples[key].append(self.seconds(step, calls[step]))
            order = order[1:] + order[:1]
        return samples

    def _meet_silently(self) -> None:
        everyone = math.ceil(self.store.add("arrivals", 1) / self.ranks) * self.ranks
        while self.store.add("arrivals", 0) < everyone:
            time.sleep(0.02)

    def _emulated(self, purpose: str) -> Loopback:
        if self.loopback is None:
            raise LinkError(f"cannot {purpose} on NCCL: only the emulated link can")
        return self.loopback


def on_gpus(ranks: int) -> bool:
    """Whether `run` would use NCCL."""
    return torch.cuda.device_count() >= max(2, ranks)


def run(
    function: Callable[..., T], ranks: int, *arguments: object, emulate: bool = False
) -> list[T]:
    """Call the module-level `function(link, *arguments)` on new ranks; returns each one's result.

    The ranks are equally seeded, and form the default process group. `emulate` takes the CPU and
    the loopback even where there are GPUs. Raises `LinkError`.
    """
    emulate = emulate or not on_gpus(ranks)
    command = [sys.executable, "-c", "from bench.link import _supervise; _supervise()"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    if emulate:
        command = isolating_prefix() + command
        environment |= {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        job = function, ranks, arguments, namespace() if emulate else None
        (folder / "job").write_bytes(pickle.dumps(job))
        if status := subprocess.run([*command, name], env=environment).returncode:
            raise LinkError(f"the ranks ended with status {status}; their error is above")
        return [pickle.loads((folder / str(rank)).read_bytes()) for rank in range(ranks)]


def _supervise() -> None:
    """The ranks' parent, which holds the namespace. When one rank fails, it ends the others."""
    folder = Path(sys.argv[1])
    function, ranks, arguments, outer = pickle.loads((folder / "job").read_bytes())
    loopback = None if outer is None else Loopback.claim(outer)
    job = folder, ranks, loopback, function, arguments
    start_processes(_rank, job, ranks, start_method="fork" if loopback else "spawn")


def _rank(
    rank: int,
    folder: Path,
    ranks: int,
    loopback: Loopback | None,
    function: Callable[..., Any],
    arguments: tuple[object, ...],
) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    device = torch.device("cpu") if loopback else torch.device("cuda", rank)
    if not loopback:
        torch.cuda.set_device(device)
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)}
    backend = "gloo" if loopback else "nccl"
    store = dist.FileStore(f"{folder}/store", ranks)  # type: ignore[attr-defined]
    os.environ.setdefault("TORCH_NCCL_HIGH_PRIORITY", "1")  # or exchanges queue behind compute
    dist.init_process_group(backend, None, TIMEOUT, ranks, rank, store)
    link = Link(rank, ranks, device, loopback, store)
    (folder / str(rank)).write_bytes(pickle.dumps(function(link, *arguments)))
    link.barrier()
    dist.destroy_process_group()
