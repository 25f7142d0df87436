"""`python -m bench plot`: a row of bar charts for each workload that `attention` saved."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from bench.contenders import OURS
from bench.record import Json, headline

# The key in the results, the axis label, and the factor between them.
QUANTITIES = (("seconds", "ms", 1e3), ("peak_bytes", "peak MiB", 2**-20))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    default = Path("results/attention.json")
    parser.add_argument(
        "files", nargs="*", type=Path, default=[default], help=f"default: {default}"
    )
    parser.add_argument("--out", type=Path, help="default: the first file, as .png")


def main(args: argparse.Namespace) -> int:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        print("plot needs matplotlib: install seqfuse[bench]", file=sys.stderr)
        return 1
    titles, results = [], []
    for path in args.files:
        try:
            record = json.loads(path.read_text())
            titles.append(headline(record))
            results += record["results"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            print(f"{path} holds no results of `bench attention`: {error!r}", file=sys.stderr)
            return 1
    if len(set(titles)) > 1:
        print("the files come from different hardware or versions: plot each", file=sys.stderr)
        return 1

    figure = Figure(figsize=(14, 0.8 + 2.6 * len(results)), layout="constrained")
    figure.suptitle(f"{titles[0]}\nShorter is better. Blue: seqfuse. Hatched: not the same layer.")
    rows = figure.subplots(len(results), 4, squeeze=False)
    for result, row in zip(results, rows, strict=True):
        panels = [(which, quantity) for quantity in QUANTITIES for which in result["passes"]]
        for axes, (which, (key, unit, factor)) in zip(row, panels, strict=True):
            _bars(axes, result["passes"][which], key, factor)
            axes.set_xlabel(f"{which}, {unit}")
        row[0].set_title(f"{result['workload']['name']}, {result['dtype']}", loc="left")
    out = args.out or args.files[0].with_suffix(".png")
    out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(out, dpi=110)
    print(f"Saved {out}")
    return 0


def _bars(axes: Any, entries: Json, key: str, factor: float) -> None:
    for name, entry in entries.items():
        if entry["status"] != "unavailable":
            value = entry.get(key, 0) * factor
            color = "tab:blue" if name in OURS else "darkgray"
            bar = axes.barh(name, value, color=color, hatch="//" if "differs" in entry else None)
            label = f"{value:.{0 if value >= 100 else 2}f}" if key in entry else entry["status"]
            axes.bar_label(bar, [label], padding=2)
    axes.invert_yaxis()
    axes.margins(x=0.2)
    axes.spines[["top", "right"]].set_visible(False)
