"""The speed targets of `auto`, as ratios of times within one run."""

import statistics
from collections.abc import Iterator, Sequence

from bench.contenders import PEERS
from bench.problem import PASSES
from bench.record import Json
from bench.workloads import CPU_TARGET

SHORT_GROUPS = ("temporal-16", "opensora-720p-windowed", "opensora-360p-windowed")
LONG_DENSE = ("opensora-720p-spatial", "wan-dense")
MODELS = ("wan-dense", "flux")


def speedup(entries: Json, over: Sequence[str], name: str = "auto") -> float | None:
    """How many times faster `name` is than the best of `over` that computes the same layer."""
    timed = {n: e["seconds"] for n, e in entries.items() if "seconds" in e}
    rivals = [timed[n] for n in over if n in timed and "differs" not in entries[n]]
    return min(rivals) / timed[name] if rivals and name in timed else None


def of_workload(name: str) -> list[tuple[str, list[str], float]]:
    """Its targets on a GPU: what the rivals are called, who they are, and the least speed-up."""
    if name in SHORT_GROUPS:
        return [("eager", ["eager"], 3), ("compiled", ["compiled"], 1.3)]
    found = [("the best peer", list(PEERS), 0.95)] if name in LONG_DENSE else []
    if name in MODELS:
        found += [
            ("diffusers", ["diffusers"], 1.1),
            ("compiled diffusers", ["diffusers-compiled"], 1),
        ]
    return found


def evaluate(record: Json) -> list[Json]:
    """A row for each target that this run bears on. A `target` of None is only reported."""
    if record.get("rehearsal"):  # the GPU's rows, but nothing is met or missed
        rows = _on_gpu(record, "Rehearsal on a CPU")
        return [_row(row["what"], row["ratio"], None) for row in rows]
    if record["hardware"]["device"] == "cpu":
        return list(_on_cpu(record))
    return list(_on_gpu(record, record["hardware"]["name"])) if record["size"] == "full" else []


def describe(row: Json) -> str:
    if row["ratio"] is None:
        return f"{row['what']}: not measured"
    line = f"{row['what']}: {row['ratio']:.2f}x"
    if row["target"] is None:
        return line
    return f"{line} (target {row['target']}x): {'met' if row['met'] else 'MISSED'}"


def _row(what: str, ratio: float | None, target: float | None) -> Json:
    met = None if ratio is None or target is None else ratio >= target
    return {"what": what, "ratio": ratio, "target": target, "met": met}


def _on_cpu(record: Json) -> Iterator[Json]:
    results = [r for r in record["results"] if r["workload"]["name"] in CPU_TARGET]
    for dtype in dict.fromkeys(result["dtype"] for result in results):
        target = 1.15 if dtype == "float32" and record["hardware"]["threads"] == 1 else None
        for which in PASSES:
            found = [speedup(r["passes"][which], ["eager"]) for r in results if r["dtype"] == dtype]
            ratios = [ratio for ratio in found if ratio is not None]
            mean = statistics.geometric_mean(ratios) if len(ratios) == len(CPU_TARGET) else None
            yield _row(f"CPU, {dtype}, {which}, geometric mean of auto over eager", mean, target)


def _on_gpu(record: Json, gpu: str) -> Iterator[Json]:
    for result in record["results"]:
        name = result["workload"]["name"]
        if result["dtype"] == "float32":
            continue
        for which, entries in result["passes"].items():
            what = f"{gpu}, {name}, {result['dtype']}, {which}, auto over"
            for label, rivals, target in of_workload(name):
                yield _row(f"{what} {label}", speedup(entries, rivals), target)
