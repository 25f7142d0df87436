"""One process-wide cache for tables, plans and prepared calls, bounded in bytes."""

import functools
import os
import threading
import warnings
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
T = TypeVar("T")

# Charged to every entry, so that entries without tensors are bounded too.
ENTRY_BYTES = 4096
PREPARED_BYTES = 8192
DEFAULT_MIB = 256
# An entry that is built again after it was dropped so often shows that the cache is too small.
THRASHING = 2
REMEMBERED_DROPS = 10_000


def capturing() -> bool:
    """Whether a CUDA graph is being recorded."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def lasting(table: Tensor, device: torch.device) -> Tensor:
    """An int32 copy on `device`, fit to be cached.

    Inductor's CUDA graphs send this thread's allocations to a pool of their own, and refuse any
    that outlive the call. So the copy is made on another thread.
    """
    table = table.int().contiguous()
    if device.type != "cuda":
        return table.to(device)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(table.to, device).result()


@dataclass(eq=False)
class _Entry:
    key: Hashable
    value: Any
    nbytes: int
    holds: "tuple[_Entry, ...] | None"  # the entries that a prepared call refers to


class Cache:
    """Keeps the most recently used values whose `nbytes` fit into `limit`.

    A prepared call refers to tables and plans that are entries too. Using it counts as a later use
    of those, so it is dropped before them, and never keeps dropped memory alive.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.nbytes = 0
        self.builds = 0
        self._entries: dict[Hashable, _Entry] = {}
        self._by_age: OrderedDict[_Entry, None] = OrderedDict()  # hashing a key takes far longer
        self._used: list[_Entry] | None = None  # by the prepared call that is being built
        self._captured: set[_Entry] = set()  # a CUDA graph may read these for ever
        self._drops: Counter[int] = Counter()  # by the key's hash: a key may hold a whole plan
        self._warned = False
        self._lock = threading.RLock()  # backward runs on the autograd engine's threads

    def find(self, key: Hashable) -> Any:
        """The value stored under `key`, or None."""
        with self._lock:
            entry = self._entries.get(key)
            return None if entry is None else self._use(entry)

    def get(self, key: Hashable, build: Callable[[], T], prepared: bool = False) -> T:
        """The value stored under `key`, from `build()` if there is none.

        `prepared` says that the value is a prepared call, which refers to what `build` looks up.
        """
        with self._lock:
            if (entry := self._entries.get(key)) is not None:
                return self._use(entry)
            self._warn_if_thrashing(key)
            used: list[_Entry] | None = [] if prepared else None
            outer, self._used = self._used, used
            try:
                # A tensor made under inference_mode could not be saved by a later training step.
                with torch.inference_mode(False), torch.no_grad():
                    value = build()
            finally:
                self._used = outer
            size = PREPARED_BYTES if prepared else ENTRY_BYTES + getattr(value, "nbytes", 0)
            entry = _Entry(key, value, size, None if used is None else tuple(used))
            self.builds += 1
            if all(held in self._by_age for held in entry.holds or ()):
                self._add(entry)
            elif outer is not None:  # its tables did not fit; nor is what refers to it kept
                outer.append(entry)
            return value

    def clear(self) -> None:
        with self._lock:
            for entry in list(self._by_age):
                self._remove(entry)

    def forget_prepared_calls(self) -> None:
        """Drop them, since something that they were prepared from has changed."""
        with self._lock:
            for entry in [entry for entry in self._by_age if entry.holds is not None]:
                self._remove(entry)

    def _use(self, entry: _Entry) -> Any:
        self._by_age.move_to_end(entry)
        for held in entry.holds or ():
            self._by_age.move_to_end(held)
        if self._used is not None:
            self._used += entry, *(entry.holds or ())
        if capturing():
            self._captured.add(entry)
        return entry.value

    def _add(self, entry: _Entry) -> None:
        self._entries[entry.key], self._by_age[entry] = entry, None
        self.nbytes += entry.nbytes
        self._use(entry)
        while self.nbytes > self.limit and len(self._entries) > 1:
            oldest = next(iter(self._by_age))
            self._remove(oldest)
            if len(self._drops) >= REMEMBERED_DROPS:
                self._drops.clear()
            self._drops[hash(oldest.key)] += 1

    def _remove(self, entry: _Entry) -> None:
        del self._entries[entry.key], self._by_age[entry]
        self.nbytes -= entry.nbytes

    def _warn_if_thrashing(self, key: Hashable) -> None:
        if not self._warned and self._drops[hash(key)] >= THRASHING:
            self._warned = True
            warnings.warn(
                f"seqfuse keeps rebuilding tables that do not fit its cache of {self.limit >> 20} "
                "MiB, which costs host time on each call: set SEQFUSE_CACHE_MIB higher",
                stacklevel=2,
            )


def _configured_limit() -> int:
    setting = os.environ.get("SEQFUSE_CACHE_MIB") or str(DEFAULT_MIB)
    if not setting.isdecimal():
        raise ValueError(f"SEQFUSE_CACHE_MIB must be a whole number of MiB, got {setting!r}")
    return int(setting) << 20


TABLES = Cache(_configured_limit())


def cached(function: Callable[P, T]) -> Callable[P, T]:
    """Keep the results of a pure function of hashable arguments in `TABLES`."""

    @functools.wraps(function)
    def lookup(*args: P.args, **kwargs: P.kwargs) -> T:
        return TABLES.get((function, args, *kwargs.items()), lambda: function(*args, **kwargs))

    return lookup
