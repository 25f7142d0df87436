"""The four commands for a GPU, rehearsed on the CPU. `make test-rehearsal` runs this."""

import json
import shutil

import pytest

from bench import publish
from bench.__main__ import main
from bench.gpu_report import suite
from seqfuse.kernels.runtime import tuning_file

pytestmark = pytest.mark.slow

FILES = {"summary.json", "results.json", "log.txt"}
QUICK_TESTS = {
    "nccl": "test_a_ring_of_sends_to_one_peer",
    "tests": "test_cuda_operators_take_our_arguments",
    "tests-zero-bubble": "test_sharded_linears",
}


def rehearse(folder, *arguments):
    status = main(["gpu_report", *arguments, "--rehearse", f"--out={folder}"])
    log = (folder / "log.txt").read_text()
    assert status == 0 and "] failed after" not in log, log
    return folder


def read(folder, name="results.json"):
    return json.loads((folder / name).read_text())


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    return rehearse(tmp_path_factory.mktemp("tune"), "tune-temporal-16")


@pytest.fixture(scope="module")
def measured(tmp_path_factory, tuned):
    options = ["--contenders", "auto", "fused", "eager", "compiled", "floor"]
    options += [f"--tuning-file={tuned / 'tuning.json'}"]
    return rehearse(tmp_path_factory.mktemp("report"), "check", "bench-temporal-16", *options)


@pytest.fixture(scope="module")
def tested(tmp_path_factory):
    """It collects the tests of every stage, and runs a few."""
    folder, keywords = tmp_path_factory.mktemp("tests"), " or ".join(QUICK_TESTS.values())
    main(["gpu_report", *suite.TESTS, "-k", keywords, "--rehearse", f"--out={folder}"])
    return folder


@pytest.fixture
def copies(tmp_path):
    table, page = (shutil.copy(path, tmp_path) for path in (publish.TABLE, publish.PAGE))
    return [f"--table={table}", f"--page={page}"]


def test_tuning_covers_inference_and_training(tuned):
    assert {path.name for path in tuned.iterdir()} == FILES | {"tuning.json"}
    winners = tuning_file.read(tuned / "tuning.json")["cpu"]
    assert {layer.training for layer in winners.backends} == {False, True}
    assert {"block_forward", "short_backward"} <= {problem.kernel for problem in winners.tiles}


def test_the_report_times_no_interpreter_and_says_that_it_ran_tuned(measured):
    assert {path.name for path in measured.iterdir()} == FILES
    results = read(measured)
    (result,) = results["results"]
    for which, entries in result["passes"].items():
        timed = {name for name, entry in entries.items() if "seconds" in entry}
        assert timed == {"auto", "eager", "compiled", "floor"}, entries
        assert result["auto"][which] == {"tuning": "tuned", "kernels": []}
    rows = [(row["what"][:9], row["ratio"] > 0, row["met"]) for row in results["targets"]]
    assert rows == [("Rehearsal", True, None)] * 4


def test_every_test_file_imports_and_the_chosen_tests_pass(tested):
    assert {path.name for path in tested.iterdir()} == FILES
    counts = {name: set(stage["counts"]) for name, stage in read(tested)["tests"].items()}
    expected = {name: {"passed"} if name in QUICK_TESTS else set() for name in suite.TESTS}
    assert counts == expected, (tested / "log.txt").read_text()


def test_a_rehearsal_is_published_only_into_copies(measured, tested, tuned, copies, tmp_path):
    command = ["publish", *map(str, (measured, tested, tuned))]
    before = publish.TABLE.read_bytes(), publish.PAGE.read_bytes()
    for options in ([], copies[:1], copies[1:]):
        assert main([*command, *options]) == 1
    assert (publish.TABLE.read_bytes(), publish.PAGE.read_bytes()) == before
    assert main([*command, *copies]) == 0
    assert (tmp_path / "performance.md").read_text().count("not a GPU's figures") == 3
    assert "cpu" in tuning_file.read(tmp_path / "tuned.json")
