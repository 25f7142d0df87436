"""`bench publish` on made-up results of a GPU."""

import json
import shutil

import pytest

from bench import publish
from bench.__main__ import main
from bench.problem import PASSES
from seqfuse.kernels.runtime import tuning_file
from seqfuse.kernels.runtime.tiles import Problem, Tile

WINNERS = tuning_file.Tuned(
    {Problem("short_forward", 90, 2, 72, 16, True, 0, False, False): Tile(128, 8)}
)
ENTRIES = {
    "auto": {"status": "ok", "seconds": 1e-3, "samples": [1e-3] * 15},
    "flash": {"status": "unavailable"},
    "eager": {"status": "ok", "seconds": 3.5e-3},
    "compiled": {"status": "ok", "seconds": 1.2e-3},
    "flex": {"status": "failed"},
    "floor": {"status": "ok", "seconds": 5e-4, "differs": "the projections alone"},
}
TIMED = {
    "workload": {"name": "temporal-16"},
    "dtype": "bfloat16",
    "passes": dict.fromkeys(PASSES, ENTRIES),
    "auto": dict.fromkeys(PASSES, {"tuning": "untuned"}),  # noqa: RUF024
}
TUNED = {"temporal-16": {"forward": {"backend": "fused", "default": 2e-3, "tuned": 1e-3}}}


@pytest.fixture
def run(tmp_path):
    """Publishes made-up results into copies. Returns the status, the page and the table."""
    page, table, folder = tmp_path / "page.md", tmp_path / "table.json", tmp_path / "out"
    shutil.copy(publish.PAGE, page)
    folder.mkdir()
    tuning_file.write(table, {"An older GPU": WINNERS})
    tuning_file.write(folder / "tuning.json", {"A GPU": WINNERS, "cpu": WINNERS})
    (folder / "summary.json").write_text("{}")

    def publishing(destinations=(f"--page={page}", f"--table={table}"), **results):
        about = {"hardware": {"device": "cuda", "name": "A GPU"}, "versions": {"torch": "2.11"}}
        about |= {"rehearsal": False, "date": "2001-02-03T04:05", "tests": {}}
        about |= {"results": [], "tuning": {}}
        (folder / "results.json").write_text(json.dumps(about | results))
        status = main(["publish", str(folder), *destinations])
        return status, page.read_text().replace("\N{MULTIPLICATION SIGN}", "x"), table

    return publishing


def test_each_folder_fills_its_own_sections(run):
    assert run(results=[TIMED])[0] == 0
    status, page, table = run(tuning=TUNED)
    assert status == 0 and run(tuning=TUNED)[1] == page
    for line in [
        "Measured on a GPU, on 2001-02-03: A GPU; torch 2.11.",
        "| `temporal-16` | eager | 3.50x | 3.50x |",
        "| `temporal-16` | compiled | 1.20x | 1.20x |",
        "| Layer | Pass | `auto` ran | auto | eager | compiled | flex | floor |",
        "| `temporal-16` | forward | untuned | 1.000 | 3.500 | 1.200 | failed | (0.500) |",
        "| `temporal-16` | forward | `fused` | 2.000 | 1.000 | 2.00x |",
        "## Overlap, measured on CPU",
    ]:
        assert line in page.splitlines()
    assert tuning_file.read(table) == {"An older GPU": WINNERS, "A GPU": WINNERS}


@pytest.mark.parametrize(
    ("results", "message"),
    [
        ({}, "no finished stage"),
        ({"hardware": None}, "holds no results"),
        (
            {"tuning": {"vit-b": {"forward": {"reason": "off by 2"}}}, "results": [TIMED]},
            "off by 2",
        ),
        ({"tuning": TUNED, "hardware": {"device": "cuda", "name": "B"}}, "no entries for B"),
    ],
)
def test_a_refusal_changes_nothing(results, message, run, capsys):
    status, page, table = run(**results)
    assert status == 1 and message in capsys.readouterr().err
    assert "2001-02-03" not in page and list(tuning_file.read(table)) == ["An older GPU"]


@pytest.mark.parametrize(
    "sign", [{"rehearsal": True}, {"hardware": {"device": "cpu", "name": "A CPU", "threads": 1}}]
)
def test_a_cpus_figures_stay_out_of_the_package_and_the_docs(sign, run, tmp_path, monkeypatch):
    real = {
        "TABLE": tmp_path / "seqfuse/kernels/runtime/tuned.json",
        "PAGE": tmp_path / "docs/page.md",
    }
    for name, path in real.items():
        path.parent.mkdir(parents=True)
        shutil.copy(getattr(publish, name), path)
        monkeypatch.setattr(publish, name, path)
    before = [path.read_bytes() for path in real.values()]
    for destinations in ([], [f"--page={tmp_path}/page.md"], [f"--table={tmp_path}/table.json"]):
        assert run(destinations, results=[TIMED], tuning=TUNED, **sign)[0] == 1
    assert [path.read_bytes() for path in real.values()] == before
    assert run([], results=[TIMED])[0] == 0
