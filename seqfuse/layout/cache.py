"""One process-wide cache for tables and plans, bounded in bytes."""

import functools
import os
import threading
import warnings
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
T = TypeVar("T")

# Charged to every entry, so that entries without tensors are bounded too.
ENTRY_BYTES = 4096
DEFAULT_MIB = 256
# An entry that is built again after it was dropped so often shows that the cache is too small.
THRASHING = 2
REMEMBERED_DROPS = 10_000


def capturing() -> bool:
    """Whether a CUDA graph is being recorded."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def version(tensor: Tensor) -> int:
    """Grows whenever `tensor` is changed in place."""
    return 0 if tensor.is_inference() else tensor._version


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


class Cache:
    """Keeps the most recently used values whose `nbytes` fit into `limit`."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.nbytes = 0
        self.builds = 0
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._captured: dict[Hashable, Any] = {}  # a CUDA graph may read these for ever
        self._drops: Counter[int] = Counter()  # by the key's hash: a key may hold a whole plan
        self._warned = False
        self._lock = threading.RLock()  # backward runs on the autograd engine's threads

    def get(self, key: Hashable, build: Callable[[], T]) -> T:
        """The value stored under `key`, from `build()` if there is none."""
        value: T
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                value = self._entries[key][0]
                if capturing():
                    self._captured[key, id(value)] = value
                return value
            self._warn_if_thrashing(key)
            # A tensor made under inference_mode could not be saved by a later training step.
            with torch.inference_mode(False), torch.no_grad():
                value = build()
            size = ENTRY_BYTES + getattr(value, "nbytes", 0)
            self._entries[key] = (value, size)
            self.nbytes += size
            self.builds += 1
            while self.nbytes > self.limit and len(self._entries) > 1:
                dropped, (_, size) = self._entries.popitem(last=False)
                self.nbytes -= size
                if len(self._drops) >= REMEMBERED_DROPS:
                    self._drops.clear()
                self._drops[hash(dropped)] += 1
            return value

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
