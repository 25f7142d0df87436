"""Compile what the launchers would launch, for a GPU that need not be there."""

import contextlib
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.errors import OutOfResources

from seqfuse.kernels.device.language import INTERPRETED
from seqfuse.kernels.runtime.launch import Launcher, using
from seqfuse.kernels.runtime.specialisation import compile_for
from seqfuse.kernels.runtime.tiles import Tile, shared_bytes

TENSOR_MEMORY_COLUMNS = 512  # of sm_100, which keeps its accumulators there


@dataclass(frozen=True)
class Binary:
    """What the compiler made of one launch."""

    kernel: str
    tile: Tile
    shared_bytes: int
    cubin: bytes = field(repr=False)


@dataclass(frozen=True)
class MachineCode:
    binary: Binary
    registers: int
    spilled_bytes: int
    instructions: Counter[str]  # opcodes with their modifiers, such as LDG.E.128
    listing: str = field(default="", repr=False)  # as nvdisasm prints it


class Compiler(Launcher):
    """Compiles each launch on meta tensors, alignment hints included, and runs nothing."""

    def __init__(self, arch: int) -> None:
        self._arch = arch
        self.launches: list[Binary] = []

    def arch(self, device: torch.device) -> int:
        return self._arch

    def run(self, kernel: Any, tile: Tile, programs: int, arguments: tuple[Any, ...]) -> None:
        compiled = compile_for(kernel, tile, arguments)
        for needed, limit, name in (
            (compiled.metadata.shared, shared_bytes(self._arch), "shared memory"),
            (compiled.metadata.tmem_size or 0, TENSOR_MEMORY_COLUMNS, "tensor memory"),
        ):
            if needed > limit:
                raise OutOfResources(needed, limit, name)
        shared = compiled.metadata.shared
        self.launches.append(Binary(compiled.name, tile, shared, compiled.asm["cubin"]))

    # What Triton asks of a driver in order to compile. It keeps its kernels by device.

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self._arch, 32)

    def get_current_device(self) -> str:
        return f"sm_{self._arch}"

    def get_current_stream(self, device: object = None) -> int:
        return 0


@contextlib.contextmanager
def compiling(compiler: Compiler) -> Iterator[list[Binary]]:
    """Within the block, launches are compiled and listed. Pass meta tensors to the launchers."""
    if INTERPRETED:
        raise RuntimeError("kernels cannot be compiled under TRITON_INTERPRET=1: unset it")
    triton.runtime.driver.set_active(compiler)
    try:
        with using(compiler):
            yield compiler.launches
    finally:
        triton.runtime.driver.set_active(None)  # the real driver is then looked up on demand


def disassemble(binary: Binary) -> MachineCode:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.cubin)
        file.flush()
        resources = _output(triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name)
        # Without its own analysis and alignment of columns, nvdisasm takes half the time.
        options = "--print-code", "--print-raw", "--no-dataflow"
        listing = _output(triton.knobs.nvidia.nvdisasm.path, *options, file.name)
    usage = {name: int(value) for name, value in re.findall(r"\b(REG|STACK):(\d+)", resources)}
    opcodes = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]*)", listing)
    return MachineCode(binary, usage["REG"], usage["STACK"], Counter(opcodes), listing)


def _output(*command: str) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout
