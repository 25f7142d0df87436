"""Compiling side by side, and the scans for miscompiles on what the real compiler made."""

import json
import re
from collections import Counter

import pytest

from bench import compile as audit
from seqfuse.kernels.runtime.offline import MachineCode
from tests.support.environment import python


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        return json.loads(python("-m", "tests.kernels.precompile_cases"))


@pytest.mark.more
def test_each_distinct_kernel_is_compiled_once(seen):
    assert seen["unfinished"] == 0
    assert seen["stages"]["repeated"] == seen["stages"]["repeated, deeper"] == [3]
    assert seen["compilations"] == 4  # one of them for the tile that does not fit


def test_a_tile_that_does_not_fit_gives_way(seen):
    assert seen["stages"]["too large"] == [3]


def test_later_launches_find_their_kernels_on_disk(seen):
    assert seen["later compilations"] == 0
    assert seen["same binaries"]


def test_the_deadline_stops_the_workers(seen):
    assert seen["late"] == [[], 3]
    assert seen["workers left"] == 0


def test_a_kernel_that_does_not_compile_is_named(seen):
    assert re.search(r"product with Tile.*power of 2", seen["error"], re.DOTALL)


def scans_failed(listing):
    code = MachineCode(None, 0, 0, Counter(re.findall("HGMMA", listing)), listing)
    return [finding.partition(" (")[0] for finding in audit.wrong_code(code)]


def test_a_real_kernel_passes_the_scans(seen):
    assert "HGMMA" in seen["listings"]["attention"]
    assert scans_failed(seen["listings"]["attention"]) == []


def test_a_real_kernel_fails_without_the_writes_to_a_descriptor(seen):
    listing = seen["listings"]["attention"]
    high = int(re.search(r"gdesc\[UR(\d+)", listing)[1]) + 3
    planted = re.sub(rf"\b(U\S+|[RS]2UR) UR{high},", r"\1 URZ,", listing)
    planted = re.sub(rf"(\.64|\.WIDE\S*) UR{high - 1},", r"\1 URZ,", planted)
    assert scans_failed(planted) == ["unwritten descriptor"]


def test_a_real_kernel_fails_when_it_waits_for_too_little(seen):
    planted = seen["listings"]["attention"].replace("gsb0, 0x0", "gsb0, 0x1", 1)
    assert scans_failed(planted) == ["overwritten operand"]


def test_a_real_miscompile_is_caught(seen):
    fixed = tuple(map(int, seen["ptxas"].split("."))) >= (13, 3)
    assert scans_failed(seen["listings"]["repeated"]) == ([] if fixed else ["overwritten operand"])
