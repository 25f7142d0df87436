"""Turns measurements into the rows that are printed, each beside its target."""

import statistics
from collections.abc import Iterator, Sequence

from bench.overlap.timing import COMPUTE, TRANSFER_OVER_COMPUTE, hidden_shares
from bench.record import Json

# Outside this the machine's speed changed after the link was set, and the other rows mean little.
AS_SET = 0.9 * TRANSFER_OVER_COMPUTE, 1.1 * TRANSFER_OVER_COMPUTE
# The share of the transfer that `heads` should hide, by layer and pass.
HIDDEN = {"dense": {"forward": 0.85, "forward+backward": 0.80}}
HIDDEN |= {layer: {"forward": 0.95, "forward+backward": 0.90} for layer in ("wan", "joint")}
COMPILED_MARGIN, OVER_DEEPSPEED, OVER_FORMULA, BUSIEST = 0.10, 1.3, 1.1, 1.1
WINDOW_BYTES = {"T": 0.55, "H": 0.25, "W": 0.25}
ROUNDS_FOR_QUARTILES = 7
FORMATS = {"share": "{:.0%}", "ratio": "{:.2f}x", "seconds": "{:.3g} s", "": "{:,.0f}"}


def row(
    what: str,
    samples: Sequence[float],
    unit: str,
    least: float | None = None,
    most: float | None = None,
) -> Json:
    """Its value is the median. `met` is None where there is no target."""
    value = statistics.median(samples)
    met = None
    if least is not None or most is not None:
        met = (least is None or value >= least) and (most is None or value <= most)
    found = {"what": what, "value": value, "samples": list(samples), "unit": unit}
    return found | {"least": least, "most": most, "met": met}


def spread(samples: Sequence[float]) -> tuple[float, float]:
    """The quartiles of `samples`, or their extremes if they are too few to have quartiles."""
    if len(samples) < ROUNDS_FOR_QUARTILES:
        return min(samples), max(samples)
    low, _, high = statistics.quantiles(samples)
    return low, high


def legend(rounds: int) -> str:
    """The sentence that says what `describe` shows of so many rounds."""
    kind = "ranges" if rounds < ROUNDS_FOR_QUARTILES else "quartiles"
    return f"Medians [and {kind}] of the rounds."


def describe(found: Json) -> str:
    if "reason" in found:
        return f"{found['what']}: not measured: {found['reason']}"
    show, samples = FORMATS[found["unit"]].format, found["samples"]
    line = f"{found['what']}: {show(found['value'])}"
    if len(samples) > 1:
        low, high = spread(samples)
        line += f" [{show(low)} to {show(high)}]"
    if found["met"] is None:
        return line
    bounds = [f"at {b} {show(found[b])}" for b in ("least", "most") if found[b] is not None]
    return f"{line} ({', '.join(bounds)}): {'met' if found['met'] else 'MISSED'}"


def of_link(title: str, race: Json) -> Iterator[Json]:
    """The layer's compute, and whether the link was as slow beside it as it was set to be."""
    compute = race["contenders"][COMPUTE]["free"]
    yield row(f"{title}, time with no transfer", compute, "seconds")
    if race["rate"]:
        shares = [race["formula_bytes"] / race["rate"] / seconds for seconds in compute]
        link = f"the formula's bytes at {8e-6 * race['rate']:.0f} Mbit/s"
        yield row(f"{title}, {link}, as a share of that", shares, "share", *AS_SET)


def of_times(title: str, race: Json) -> Iterator[Json]:
    for name, found in race["contenders"].items():
        if "reason" in found:
            met = False if "wrong" in found else None
            yield {"what": f"{title}, {name}", "reason": found["reason"], "met": met}
        elif "slow" in found:
            yield row(f"{title}, {name}, time", found["slow"], "seconds")


def speeds(ours: Sequence[float], other: Sequence[float]) -> list[float]:
    """From the times of each round."""
    return [b / a for a, b in zip(ours, other, strict=True)]


def of_race(pattern: str, which: str, race: Json) -> Iterator[Json]:
    title, contenders = f"{pattern}, {which}", race["contenders"]
    yield from of_link(title, race)
    yield from of_times(title, race)

    least = {"heads": HIDDEN[pattern][which]} if pattern in HIDDEN else {}
    for name, found in contenders.items():
        if "transfer" in found and found["bytes"]:
            hidden = row(f"{title}, {name}, hidden", hidden_shares(found), "share", least.get(name))
            if name == "heads":
                least["compiled"] = hidden["value"] - COMPILED_MARGIN
            yield hidden

    timed = {name: found["slow"] for name, found in contenders.items() if "slow" in found}
    timed[COMPUTE] = contenders[COMPUTE]["free"]
    for ours, other, target in (
        ("heads", COMPUTE, None),
        ("heads", "chunks=1", None),
        ("heads", "one stream", None),
        ("heads", "deepspeed", OVER_DEEPSPEED),
        ("auto", "deepspeed", OVER_DEEPSPEED),
    ):
        if ours in timed and other in timed:
            ratios = speeds(timed[ours], timed[other])
            yield row(f"{title}, speed of {ours} over {other}", ratios, "ratio", target)


def of_heads(forward: Json, both: Json) -> Iterator[Json]:
    formula = forward["formula_bytes"]
    for which, sent in (
        ("forward", forward["bytes"]),
        ("backward", both["bytes"] - forward["bytes"]),
    ):
        what = f"dense, heads, {which}: {sent:,} bytes, over the formula"
        yield row(what, [sent / formula], "ratio", most=OVER_FORMULA)


def of_temporal(title: str, axis: str, found: Json) -> Json:
    return row(f"{title}, temporal, auto, sharded on {axis}, bytes", [found["bytes"]], "", most=0)


def of_windows(title: str, axis: str, found: Json, heads: Json) -> Iterator[Json]:
    title = f"{title}, window (-1, 8, 8), auto, sharded on {axis}"
    share = found["bytes"] / heads["bytes"]
    yield row(f"{title}, bytes over those of heads", [share], "ratio", most=WINDOW_BYTES[axis])
    busiest = max(found["flops"]) / statistics.mean(found["flops"])
    yield row(f"{title}, most FLOPs of a rank over the mean", [busiest], "ratio", most=BUSIEST)
