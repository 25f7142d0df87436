"""Compile the kernels of many calls side by side, into Triton's cache on disk. No GPU is needed.

The calls run once on meta tensors, which only lists their launches. Forked workers then compile
each distinct launch. A later launch on a GPU, with arguments of the same types and alignments,
finds its kernel in the cache.
"""

import multiprocessing
import signal
import time
from collections.abc import Hashable, Mapping
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, NamedTuple

import torch
from triton.runtime.cache import triton_key

from bench.launches import Call, real_ops_on_meta
from seqfuse.kernels.runtime.launch import Launch
from seqfuse.kernels.runtime.offline import Binary, Compiler, compiling
from seqfuse.kernels.runtime.specialisation import signature
from seqfuse.kernels.runtime.tiles import Tile


class Precompiled(NamedTuple):
    binaries: dict[str, list[Binary]]  # the distinct ones of each call, in the order of launch
    unfinished: int  # distinct launches that the deadline cut off


class _Listing(Compiler):
    """Keeps one launch of each specialisation, and compiles nothing."""

    def __init__(self, arch: int) -> None:
        super().__init__(arch)
        self.distinct: dict[Hashable, Launch] = {}

    def run(self, kernel: Any, tile: Tile, programs: int, arguments: tuple[Any, ...]) -> None:
        key = signature(kernel, tile, arguments)
        self.distinct.setdefault(key, Launch(kernel, tile, programs, arguments))


def precompile(
    calls: Mapping[str, Call],
    arch: int,
    dtype: torch.dtype,
    workers: int,
    deadline: float | None = None,
) -> Precompiled:
    """Compile what `calls` launch in `dtype` for `arch` (90 is an H100), earlier calls first.

    A tile that does not fit gives way to a smaller one, as on a GPU. A kernel that does not compile
    raises. At `deadline`, a value of `time.monotonic()`, the workers stop and what they have
    finished is returned.
    """
    launches: dict[Hashable, Launch] = {}
    keys: dict[str, list[Hashable]] = {}
    for name, call in calls.items():
        listing = _Listing(arch)
        with compiling(listing), real_ops_on_meta():
            call(dtype)
        keys[name] = list(listing.distinct)
        launches |= listing.distinct

    triton_key()  # hashes all of Triton: once here, and not in each worker
    compiled: dict[Hashable, Binary] = {}
    # Forked, since kernels and the alignment of meta tensors do not survive pickling.
    fork = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(workers, fork, _start_worker, (list(launches.values()), deadline))
    try:
        futures = [pool.submit(_compile, index, arch, deadline) for index in range(len(launches))]
        for key, future in zip(launches, futures, strict=True):
            if not (isinstance(future.exception(), BrokenProcessPool) and _passed(deadline)):
                compiled[key] = future.result()
    except BrokenProcessPool:
        if not _passed(deadline):
            raise
    finally:
        pool.shutdown(cancel_futures=True)
    binaries = {
        name: list(dict.fromkeys(compiled[key] for key in keys[name] if key in compiled))
        for name in calls
    }
    return Precompiled(binaries, len(launches) - len(compiled))


def _passed(deadline: float | None) -> bool:
    return deadline is not None and time.monotonic() >= deadline


_worker_launches: list[Launch] = []


def _start_worker(launches: list[Launch], deadline: float | None) -> None:
    _worker_launches[:] = launches
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    _exit_at(deadline)


def _exit_at(deadline: float | None, at_least: float = 1e-6) -> None:
    """An alarm ends the worker even inside LLVM, or after its parent was killed.

    Triton publishes a cache entry by renaming, so none is left half written.
    """
    if deadline is not None:
        signal.setitimer(signal.ITIMER_REAL, max(deadline - time.monotonic(), at_least))


def _compile(index: int, arch: int, deadline: float | None) -> Binary:
    launch = _worker_launches[index]
    _exit_at(deadline)
    try:
        with compiling(Compiler(arch)) as binaries:
            launch.run()
        return binaries[0]
    except Exception as error:  # not all of Triton's errors can be unpickled
        raise RuntimeError(f"{launch.kernel.__name__} with {launch.tile}: {error}") from error
    finally:
        # The pool would wait for ever for the rest of a result that was cut off.
        _exit_at(deadline, at_least=2)
