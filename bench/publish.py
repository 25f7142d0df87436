"""`python -m bench publish`: from `gpu_report`'s folders to the shipped table and the docs."""

import argparse
import json
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from bench import record, targets
from bench.contenders import CONTENDERS
from bench.gpu_report.folder import RESULTS, SUMMARY, TUNING
from bench.gpu_report.jobs import ROOT
from bench.gpu_report.suite import CHECKS, describe
from bench.record import Json
from seqfuse.kernels.runtime import tuning_file

TABLE, PAGE = ROOT / "seqfuse/kernels/runtime/tuned.json", ROOT / "docs/performance.md"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders",
        nargs="*",
        type=Path,
        default=[Path("results/gpu-report")],
        help="that `gpu_report` wrote; a later one wins (default: results/gpu-report)",
    )
    parser.add_argument("--table", type=Path, default=TABLE, help="default: the package's")
    parser.add_argument("--page", type=Path, default=PAGE, help="default: docs/performance.md")


def main(args: argparse.Namespace) -> int:
    """Changes nothing, and returns 1, unless every folder can be published."""
    try:
        page, before = args.page.read_text(encoding="utf-8"), tuning_file.read(args.table)
        table, written = before, []
        for folder in args.folders:
            results = _load(folder, [args.table, args.page])
            sections = {name: lines for name, make in SECTIONS.items() if (lines := make(results))}
            if not sections:
                raise ValueError(f"{folder} holds no finished stage")
            for name, lines in sections.items():
                page = _replace(page, name, [_origin(results), "", *lines])
            if results["tuning"]:
                table = tuning_file.merged(table, _winners(folder, results))
            written.append(f"{folder}: {', '.join(sections)}")
        if table != before:
            tuning_file.write(args.table, table)
        args.page.write_text(page, encoding="utf-8")
    except (OSError, ValueError) as error:
        print(f"Cannot publish: {error}", file=sys.stderr)
        return 1
    print(*written, f"Wrote {args.page}" + f" and {args.table}" * (table != before), sep="\n")
    return 0


def _load(folder: Path, destinations: Sequence[Path]) -> Json:
    try:
        results = json.loads((folder / RESULTS).read_text())
        results["stages"] = json.loads((folder / SUMMARY).read_text())
        on_cpu = results["rehearsal"] or results["hardware"]["device"] != "cuda"
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{folder} holds no results of `gpu_report`: {error!r}") from error
    real = (TABLE.parents[1], tuning_file.SHIPPED.resolve().parents[1], PAGE.parent)
    if on_cpu and any(p.resolve().is_relative_to(r.resolve()) for p in destinations for r in real):
        raise ValueError(
            f"{folder} is a rehearsal on a CPU, and must stay out of the package and the docs. "
            "To rehearse this step too, point --table and --page at copies elsewhere."
        )
    return results | {"rehearsal": on_cpu}


def _winners(folder: Path, results: Json) -> dict[str, tuning_file.Tuned]:
    for workload, passes in results["tuning"].items():
        for which, entry in passes.items():
            if "reason" in entry:
                raise ValueError(f"in {folder}, {workload}, {which}: {entry['reason']}")
    name = "cpu" if results["rehearsal"] else results["hardware"]["name"]
    devices = tuning_file.read(folder / TUNING)
    if name not in devices:
        raise ValueError(f"{folder / TUNING} has no entries for {name}")
    return {name: devices[name]}


def _replace(page: str, name: str, lines: Sequence[str]) -> str:
    start, end = f"<!-- gpu-{name}: written by `python -m bench publish` -->", "<!-- end -->"
    pattern = re.compile(f"{re.escape(start)}.*?{re.escape(end)}", re.DOTALL)
    page, count = pattern.subn(lambda _: "\n".join([start, "", *lines, "", end]), page)
    if count != 1:
        raise ValueError(f"the page must have one section from {start} to {end}")
    return page


def _origin(results: Json) -> str:
    how = "**Rehearsed on a CPU at tiny sizes: not a GPU's figures**"
    how = how if results["rehearsal"] else "Measured on a GPU"
    return f"{how}, on {results['date'][:10]}: {record.headline(results)}."


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return [lines[0], "|---" * len(header) + "|", *lines[1:]]


def _speed(results: Json) -> list[str]:
    if not (timed := results["results"]):
        return []
    rows = []
    for result in timed:
        name, passes = result["workload"]["name"], result["passes"]
        for label, rivals, _ in targets.of_workload(name):
            ratios = [targets.speedup(entries, rivals) for entries in passes.values()]
            rows.append([f"`{name}`", label, *map(_ratio, ratios)])
    lines = _table(["Layer", "`auto` over", "Forward", "With backward"], rows)

    entries = [(n, e) for r in timed for found in r["passes"].values() for n, e in found.items()]
    names = [name for name in CONTENDERS if any(n == name and _ran(e) for n, e in entries)]
    rounds = max((len(entry.get("samples", ())) for _, entry in entries), default=0)
    rows = [
        [
            f"`{result['workload']['name']}`",
            which,
            result["auto"].get(which, {}).get("tuning", ""),
            *(_milliseconds(found.get(name)) for name in names),
        ]
        for result in timed
        for which, found in result["passes"].items()
    ]
    method = (
        f"Milliseconds in {timed[0]['dtype']}, from `make gpu-report`: medians of {rounds} "
        "interleaved rounds by the host's clock, with the device synchronised around each sample. "
        "A time in brackets is of a different layer: the projections alone, or one without QK norm "
        "and RoPE. Every other contender was first checked against eager in float32."
    )
    return [*lines, "", method, "", *_table(["Layer", "Pass", "`auto` ran", *names], rows)]


def _ran(entry: Json | None) -> bool:
    return entry is not None and entry["status"] != "unavailable"


def _ratio(ratio: float | None) -> str:
    if ratio is None:
        return "Not measured"
    return f"{ratio:.2f}\N{MULTIPLICATION SIGN}"


def _milliseconds(entry: Json | None) -> str:
    if entry is None or "seconds" not in entry:
        return entry["status"] if entry and _ran(entry) else ""
    text = f"{entry['seconds'] * 1e3:.3f}"
    return f"({text})" if "differs" in entry else text


def _tuning(results: Json) -> list[str]:
    rows = [
        [
            f"`{workload}`",
            which,
            f"`{entry['backend']}`",
            *(f"{entry[key] * 1e3:.3f}" for key in ("default", "tuned")),
            _ratio(entry["default"] / entry["tuned"]),
        ]
        for workload, passes in results["tuning"].items()
        for which, entry in passes.items()
        if "reason" not in entry
    ]
    method = (
        "`auto` before and after `make gpu-tune`, whose winners are in the shipped table: "
        "milliseconds in bfloat16, medians of alternating rounds."
    )
    header = ["Layer", "Pass", "Winner", "Before", "After", "Gain"]
    return [method, "", *_table(header, rows)] if results["tuning"] else []


def _tests(results: Json) -> list[str]:
    """Nothing unless tests ran, so that the headline's check does not replace their table."""
    tests, stages = results["tests"], results["stages"]
    rows = [
        [f"`{name}`", stage["outcome"], describe(tests[name]) if name in tests else ""]
        for name, stage in stages.items()
        if name in tests or name in CHECKS
    ]
    return _table(["Stage of `make gpu-tests`", "Outcome", "Tests"], rows) if tests else []


SECTIONS: dict[str, Callable[[Json], list[str]]] = {
    "speed": _speed,
    "tuning": _tuning,
    "tests": _tests,
}
