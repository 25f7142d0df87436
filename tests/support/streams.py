"""CUDA streams as vector clocks: finds accesses that nothing orders, whatever the timing.

Work still runs at once, on the calling thread. Each byte remembers when each stream last read and
wrote it. The allocator hands a stream's freed memory straight to that stream's next tensor, so
allocating and freeing both count as writes by the stream that allocated.
"""

import contextlib
import ctypes
import weakref
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only


@dataclass(eq=False)
class Stream:
    name: str
    device: torch.device | None = None
    clock: Counter = field(default_factory=Counter)  # of each stream, how much work it follows

    def wait_stream(self, other):
        self.clock |= other.clock


@dataclass
class Memory:
    """One storage. A use is a stream and whether it wrote."""

    home: Stream
    born: int  # on the clock of `home`
    nbytes: int
    latest: dict = field(default_factory=dict)  # by use
    times: dict = field(default_factory=dict)  # by use, for each byte

    def use(self, stream, writing, select):
        """Note an access to the bytes `select(array)`. Returns the streams that it races with."""
        racing = {self.home.name} if self.born > stream.clock[self.home] else set()
        for (other, wrote), latest in self.latest.items():
            seen = stream.clock[other]
            if (writing or wrote) and latest > seen:
                times, index = select(self.times[other, wrote])
                racing |= {other.name} if (times[index] > seen).any() else set()
        if (stream, writing) not in self.times:
            self.times[stream, writing] = np.zeros(self.nbytes, np.int32)
        times, index = select(self.times[stream, writing])
        times[index] = self.latest[stream, writing] = stream.clock[stream]
        return racing


@dataclass
class Work:
    """An exchange in flight. As NCCL's does, it keeps its tensors until it is waited for."""

    streams: "Streams"
    done: Counter
    tensors: list

    def wait(self):
        self.streams.current.clock |= self.done
        self.tensors = []


class Streams(TorchDispatchMode):
    """While this mode is on, torch's ops run on `current`. `races` lists what went wrong."""

    def __init__(self, device=None):
        super().__init__()
        self.device, self.all, self.races = device, [], []
        self.caller = self.current = self.new("the caller's stream")
        self.caller.clock[self.caller] = 1  # its work so far, which made every existing tensor
        self._memory = weakref.WeakKeyDictionary()

    def new(self, name):
        self.all.append(Stream(name, self.device))
        return self.all[-1]

    @contextlib.contextmanager
    def on(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    def transfer(self, wire, sent, received, run):
        """A collective: `wire` waits for the current stream, and then does `run`."""
        wire.wait_stream(self.current)
        with self.on(wire):
            self.access("an exchange", sent, received)
        with _disable_current_modes():
            run()
        return Work(self, wire.clock.copy(), [*sent, *received])

    def launch(self, name, arguments, run):
        """`run(arguments)` is a kernel on CPU tensors. It may read all of each of them, and has
        written whatever has changed."""
        tensors = tensors_of(arguments)
        storages = {tensor.untyped_storage() for tensor in tensors if tensor.numel()}
        contents = {storage: _borrowed(storage) for storage in storages}
        before = {storage: content.copy() for storage, content in contents.items()}

        def alias(t):
            """Triton's interpreter keeps its arguments, which would hide when they are freed."""
            if not t.numel():
                return t
            flat = torch.frombuffer(contents[t.untyped_storage()], dtype=t.dtype)
            return flat.as_strided(t.shape, t.stride(), t.storage_offset())

        with _disable_current_modes():
            run(tree_map_only(torch.Tensor, alias, arguments))
        self.access(name, tensors, [])
        for storage, content in contents.items():
            if (changed := content != before[storage]).any():
                self._use(name, storage, True, lambda times, changed=changed: (times, changed))

    def access(self, name, reads, writes):
        self.current.clock[self.current] += 1
        for writing, tensors in ((False, reads), (True, writes)):
            for tensor in tensors:
                if tensor.numel() and self.follows(tensor):
                    self._use(name, tensor.untyped_storage(), writing, _bytes_of(tensor))

    def finish(self):
        """The caller goes on, so it must follow all work."""
        for stream in self.all:
            if stream.clock[stream] > self.caller.clock[stream]:
                self.races.append(f"work is in flight on {stream.name} when the caller goes on")

    def follows(self, tensor):
        """Whether `tensor` is on the device."""
        return True

    def compute(self, op, args, kwargs):
        return op(*args, **kwargs)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        reads = tensors_of(args, kwargs)
        if op is torch.ops.aten.lift_fresh.default:  # its tensor was just made from Python's data
            reads = []
        known = {tensor.untyped_storage() for tensor in reads}
        result = self.compute(op, args, kwargs)
        given = dict(zip([a.name for a in op._schema.arguments], args, strict=False)) | kwargs
        writes = tensors_of([given.get(a.name) for a in op._schema.arguments if a.is_write])
        # Not `op.is_view`: `contiguous`, `to` and `reshape` count as views even when they copy.
        fresh = [t for t in tensors_of(result) if t.untyped_storage() not in known]
        if "empty" in op.__name__ or op.overloadpacket is torch.ops.aten.set_:
            reads = writes = []
        elif op is torch.ops.aten.index_copy_.default:  # it touches only those rows
            target, dim, rows, source = args
            with _disable_current_modes():
                reads, writes = [rows, source], [target.select(dim, int(row)) for row in rows]
        if fresh or writes or not tensors_of(result):
            self.access(op.__name__, reads, writes)
        for tensor in fresh:  # what an op writes to its new tensors is part of their birth
            if self.follows(tensor):
                self._remember(tensor.untyped_storage(), self.current)
        return result

    def _remember(self, storage, home, born=None):
        if storage not in self._memory:
            self._memory[storage] = Memory(home, born or home.clock[home], storage.nbytes())
            weakref.finalize(storage, self._freed, self._memory[storage]).atexit = False
        return self._memory[storage]

    def _use(self, name, storage, writing, select):
        stream, verb = self.current, "writes" if writing else "reads"
        for other in self._remember(storage, self.caller, 1).use(stream, writing, select):
            self.races.append(f"{name} on {stream.name} {verb} memory that {other} may still use")

    def _freed(self, memory):
        for (stream, _), latest in memory.latest.items():
            if latest > memory.home.clock[stream]:
                self.races.append(f"{memory.home.name} frees memory that {stream.name} may use")


def tensors_of(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _borrowed(storage):
    """Its bytes, without keeping it alive."""
    memory = (ctypes.c_uint8 * storage.nbytes()).from_address(storage.data_ptr())
    return np.frombuffer(memory, np.uint8)


def _bytes_of(tensor):
    size = tensor.itemsize
    shape, steps = (*tensor.shape, size), (*(step * size for step in tensor.stride()), 1)

    def select(times):
        strides = [step * times.itemsize for step in steps]
        first = times[tensor.storage_offset() * size :]
        return np.lib.stride_tricks.as_strided(first, shape, strides), ...

    return select
