"""An H100 with NCCL, as far as Python can tell. It runs seqfuse's CUDA-only lines on a CPU.

    with simulated_gpu() as gpu:
        layer(x).sum().backward()
    gpu.syncs  # where the host would have waited for the device

To seqfuse and the examples, every tensor is on `cuda:0` unless they made it with `device="cpu"`.
All other code sees the CPU tensors that they are. The block fails on a race between streams, on an
op that mixes devices, and on a CPU tensor in a collective. Kernels run as they would outside it:
interpreted, or within `tests.ptxrun.compiled` emulated. It says nothing about time.
"""

import contextlib
import functools
import sys
import weakref
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch._dynamo  # imported late, it would keep our stand-ins for torch's functions
import torch.distributed as dist
from torch import Tensor

from seqfuse.comm import executor
from seqfuse.kernels.runtime import tuning_file
from seqfuse.layout import cache
from seqfuse.ops.backends import selection
from tests.support import ON_GPU, sdpa_stand_in
from tests.support.streams import Streams, tensors_of

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
H100 = SimpleNamespace(name="Simulated H100", major=9, minor=0, multi_processor_count=132)
FACTORIES = ("arange", "as_tensor", "empty", "full", "ones", "rand", "randint", "tensor", "zeros")
# The host needs their result, or its size.
READ_BACK = ("_local_scalar_dense", "item", "is_nonzero", "equal", "nonzero", "masked_select")
READ_BACK += ("bincount", "unique_consecutive", "_unique2")

without_gpu = pytest.mark.skipif(ON_GPU, reason="the other tests run on the real one")


class Gpu(Streams):
    def __init__(self, cudnn_version):
        super().__init__(GPU)
        self.syncs = []
        self.ran = Counter()  # of PyTorch's attention operators and of our kernels, by name
        self.used = set()  # the streams that those ran on
        self._operators = sdpa_stand_in.OPERATORS | {
            torch.ops.aten._fused_sdp_choice.default: functools.partial(
                sdpa_stand_in.choose, cudnn_version
            )
        }
        self._host, self._wires, self._placing = weakref.WeakSet(), {}, None

    def follows(self, tensor):
        return tensor.untyped_storage() not in self._host

    def device_of(self, tensor):
        return GPU if self.follows(tensor) else CPU

    def sync(self, what):
        if place := _product_line():
            self.syncs.append(f"{what} in {place}")

    def placed(self, device, make):
        """The result of `make()`, on `device`."""
        self._placing = device
        try:
            result = make()
        finally:
            self._placing = None
        if device == CPU:
            self._host.add(result.untyped_storage())
        return result

    def wire(self, group, tensors):
        """The stream of a group that has NCCL alone."""
        if not all(map(self.follows, tensors)):
            raise RuntimeError("No backend type associated with device type cpu")
        group = group or dist.group.WORLD
        if group not in self._wires:
            self._wires[group] = self.new("NCCL's stream")
        return self._wires[group]

    def compute(self, op, args, kwargs):
        inputs, name = tensors_of(args, kwargs), op.overloadpacket.__name__
        on_device = any(map(self.follows, inputs))
        if on_device and self._placing is None:
            self._check(name, inputs)
        if op in sdpa_stand_in.OPERATORS:
            self.note(self._operators[op].__name__)
        result = self._operators.get(op, op)(*args, **kwargs)
        if self._placing == CPU or (self._placing is None and inputs and not on_device):
            self._host.update(tensor.untyped_storage() for tensor in tensors_of(result))
        return result

    def note(self, name):
        self.ran[name] += 1
        self.used.add(self.current)

    def _check(self, name, inputs):
        """Of an op with a tensor on the device."""
        indexing = name in ("index", "index_put_")
        masks = indexing and any(t.dtype == torch.bool and t.dim() for t in inputs[1:])
        mixed = any(not self.follows(tensor) and tensor.dim() for tensor in inputs)
        if mixed and not indexing and name != "copy_" and _product_line():
            raise RuntimeError(f"{name} expected all tensors to be on the same device")
        if mixed or masks or name in READ_BACK:
            self.sync(name)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "seqfuse":  # look inside
            with self:
                keys = torch.DispatchKeySet(torch.DispatchKey.CPU)
                return op.redispatch(keys, *args, **(kwargs or {}))
        if op.namespace != "aten":
            return op(*args, **(kwargs or {}))
        return super().__torch_dispatch__(op, types, args, kwargs)


@contextlib.contextmanager
def simulated_gpu(cudnn_version=91900):
    """Yields the `Gpu`."""
    gpu = Gpu(cudnn_version)
    patches = *_tensors(gpu), *_cuda(gpu), *_nccl(gpu), _launches(gpu)
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        stack.enter_context(mock.patch.object(cache, "TABLES", cache.Cache(cache.TABLES.limit)))
        _forget_devices()
        stack.callback(_forget_devices)
        with gpu:
            yield gpu
    gpu.finish()
    assert not gpu.races, "\n".join(dict.fromkeys(gpu.races))


def _forget_devices():
    """These modules cache what they have learnt about `cuda:0`."""
    from seqfuse.kernels.runtime import launch  # after TRITON_INTERPRET is set

    for module in (executor, launch, selection, tuning_file):
        for value in vars(module).values():
            if hasattr(value, "cache_info"):
                value.cache_clear()


def _is_product(frame):
    """Not `seqfuse.tools`, whose reference and accuracy rule are part of every test."""
    name = frame.f_globals.get("__name__", "")
    return name.startswith(("seqfuse.", "examples.")) and not name.startswith("seqfuse.tools.")


def _product_line():
    """The line that called torch, if it is the product's."""
    frame = sys._getframe(1)
    while frame.f_globals.get("__name__", "").startswith(("torch", __name__, Streams.__module__)):
        frame = frame.f_back
    return f"{frame.f_globals['__name__']}:{frame.f_lineno}" if _is_product(frame) else None


def _wanted(device, frame):
    """Where a caller wants a tensor; None if it does not say, or knows of no GPU."""
    if not isinstance(device, (str, torch.device)):
        return None
    if torch.device(device).type == "cuda":
        return GPU
    return CPU if torch.device(device) == CPU and _is_product(frame) else None


def _tensors(gpu):
    real = torch._C.TensorBase

    def attribute(name, of_device):
        def get(tensor):
            if real.is_cpu.__get__(tensor) and _is_product(sys._getframe(1)):
                return of_device(gpu.device_of(tensor))
            return getattr(real, name).__get__(tensor)

        return property(get)

    def factory(make):
        def stand_in(*args, **kwargs):
            device = _wanted(kwargs.get("device"), sys._getframe(1))
            if device is None:
                return make(*args, **kwargs)
            if device == GPU and make.__name__ in ("tensor", "as_tensor"):
                gpu.sync("a blocking copy")
            return gpu.placed(device, lambda: make(*args, **kwargs | {"device": CPU}))

        return stand_in

    def move(tensor, device, *args, **kwargs):
        if device == gpu.device_of(tensor):
            return real.to(tensor, CPU, *args, **kwargs)
        if not (kwargs.get("non_blocking") and device == GPU):
            gpu.sync("a blocking copy")
        return gpu.placed(device, lambda: real.to(tensor, CPU, *args, **kwargs | {"copy": True}))

    def to(tensor, *args, **kwargs):
        device = _wanted(args[0] if args else kwargs.get("device"), sys._getframe(1))
        if device is None:
            return real.to(tensor, *args, **kwargs)
        kwargs.pop("device", None)
        return move(tensor, device, *args[1:], **kwargs)

    def cpu(tensor):
        return move(tensor, CPU) if _is_product(sys._getframe(1)) else tensor

    def tolist(tensor):
        if gpu.follows(tensor):
            gpu.sync("tolist")
        return real.tolist(tensor)

    yield mock.patch.multiple(torch, **{name: factory(getattr(torch, name)) for name in FACTORIES})
    yield mock.patch.multiple(
        Tensor,
        device=attribute("device", lambda device: device),
        is_cuda=attribute("is_cuda", lambda device: device == GPU),
        is_cpu=attribute("is_cpu", lambda device: device == CPU),
        to=to,
        cpu=cpu,
        tolist=tolist,
    )


def _cuda(gpu):
    yield mock.patch.multiple(
        torch.cuda,
        current_stream=lambda device=None: gpu.current,
        Stream=lambda device=None: gpu.new("the second stream"),
        stream=gpu.on,
        device=lambda device: contextlib.nullcontext(),
        current_device=lambda: 0,
        device_count=lambda: 1,
        set_device=lambda device: None,
        manual_seed=torch.default_generator.manual_seed,  # the CPU's generator serves both
        get_rng_state=lambda device: torch.get_rng_state(),
        set_rng_state=lambda state, device: torch.set_rng_state(state),
        get_device_properties=lambda device=None: H100,
        get_device_capability=lambda device=None: (H100.major, H100.minor),
        get_device_name=lambda device=None: H100.name,
    )

    def on_cpu(function):
        return lambda kind="cpu", *args, **kwargs: function("cpu", *args, **kwargs)

    names = "autocast", "is_autocast_enabled", "get_autocast_dtype"
    yield mock.patch.multiple(torch, **{name: on_cpu(getattr(torch, name)) for name in names})
    checks = {check.__name__: check for check in sdpa_stand_in.CAN_USE.values()}
    yield mock.patch.multiple(torch.backends.cuda, **checks)


def _nccl(gpu):
    """gloo moves the data."""
    all_to_all, batch = dist.all_to_all_single, dist.batch_isend_irecv

    def all_to_all_single(receive, send, receive_counts, send_counts, group, async_op=False):
        run = functools.partial(all_to_all, receive, send, receive_counts, send_counts, group)
        work = gpu.transfer(gpu.wire(group, [send, receive]), [send], [receive], run)
        return work if async_op else work.wait()

    def batch_isend_irecv(operations):
        sent, received = (
            [each.tensor for each in operations if each.op is op] for op in (dist.isend, dist.irecv)
        )
        wire = gpu.wire(operations[0].group, sent + received)
        return [gpu.transfer(wire, sent, received, lambda: [w.wait() for w in batch(operations)])]

    yield mock.patch.multiple(
        dist,
        get_backend_config=lambda group=None: "cuda:nccl",
        all_to_all_single=all_to_all_single,
        batch_isend_irecv=batch_isend_irecv,
    )


def _launches(gpu):
    from seqfuse.kernels.runtime import launch  # after TRITON_INTERPRET is set

    launcher = type(launch._launcher)
    real = launcher.run

    def run(self, kernel, tile, programs, arguments):
        name, tensors = kernel.fn.__name__, tensors_of(arguments)
        if not all(map(gpu.follows, tensors)):
            raise ValueError(f"{name} got a CPU tensor")
        gpu.note(name)
        gpu.launch(name, arguments, functools.partial(real, self, kernel, tile, programs))

    return mock.patch.object(launcher, "run", run)
