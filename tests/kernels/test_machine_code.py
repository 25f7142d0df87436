"""The real compiler, through the real launchers, with no GPU. `bench compile` is the full audit."""

from collections import Counter

import pytest

from bench import compile as audit
from seqfuse.kernels.runtime.offline import Binary, MachineCode
from seqfuse.kernels.runtime.tiles import KERNELS, Tile
from tests.support.environment import python


@pytest.mark.slow
def test_every_kernel_compiles_for_sm_90_at_width_1152():
    kernels = python("-m", "tests.kernels.compile_cases", "models").split()
    assert set(kernels) == set(KERNELS)


@pytest.mark.slow
def test_small_layers_with_options_compile():
    assert "block_forward" in python("-m", "tests.kernels.compile_cases", "few")


@pytest.mark.more
def test_token_counts_cause_few_compilations():
    assert int(python("-m", "tests.kernels.compile_cases", "lengths")) <= 3


@pytest.mark.parametrize("arch", [90, 86])
@pytest.mark.slow
def test_what_the_tests_interpret_also_compiles(arch):
    assert python("-m", "tests.kernels.compile_cases", "variants", str(arch))


GOOD = [
    "LDGSTS.E.BYPASS.128",
    "LDG.E.EL.U16",
    "HGMMA.64x64x16",
    "HGMMA.64x64x16",
    "WARPGROUP.DEPBAR.LE",
]


@pytest.mark.parametrize(
    ("opcodes", "faults"),
    [
        (GOOD, []),
        ([*GOOD, "STL"], ["spills"]),
        ([GOOD[0], "HMMA.16816.F32"], ["no HGMMA"]),
        ([*GOOD, GOOD[-1]], ["waits after every HGMMA"]),
        (GOOD[1:], ["loads not pipelined"]),
        ([*GOOD, "LDG.E.U16"], ["2-byte loads"]),
    ],
)
def test_the_audit_notices_each_fault(opcodes, faults):
    binary = Binary("streaming_dq", Tile(64, 4), 0, b"")
    assert audit.faults(MachineCode(binary, 99, 0, Counter(opcodes))) == faults
