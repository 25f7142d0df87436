"""On the ranks: one layer and one pass, with each contender on the free and on the slow link.

The emulated link is set so that the bytes of the `heads` formula take half as long as compute. A
real link is as slow as it is, and "free" then means that the exchanges are taken out.
"""

import functools
from collections.abc import Collection, Mapping

import torch.distributed as dist

from bench.contenders import Unavailable
from bench.link import Link
from bench.measure import Step
from bench.overlap import timeline
from bench.overlap.layers import Shard
from bench.overlap.transports import on_one_stream, watched, without_transfer
from bench.problem import OUTPUTS, TOLERANCE
from bench.record import Json
from bench.workloads import Workload

TRANSFER_OVER_COMPUTE = 0.5
COMPUTE = "no transfer"
DRAWN = ("chunks=1", "heads")


def race(
    link: Link,
    workload: Workload,
    which: str,
    wanted: Mapping[str, Collection[str]],
    repeats: int,
    draw: bool,
) -> Json:
    """`wanted` gives each contender's links, of "free" and "slow".

    In the result a contender has its `bytes`, and times by link. With both links it also has the
    seconds of its `transfer` alone. One that did not run has a `reason`, and may be `wrong`.
    """
    shard = Shard(workload, link)
    steps: dict[str, Step] = {}
    alone: dict[str, Step] = {}
    found: dict[str, Json] = {}
    for name in dict.fromkeys(["heads", *wanted, *(DRAWN if draw else ())]):
        try:
            steps[name] = step = _step(shard, name, which)
        except Unavailable as error:
            found[name] = {"reason": str(error)}
            continue
        results, sent, alone[name] = watched(step, link)
        found[name] = {"bytes": sent}
        if name == "heads":
            shard.expected = results
        if not agrees(link, shard, results):
            found[name] = {"reason": "its result is not that of `heads`", "wrong": True}

    compute = functools.partial(without_transfer, steps["heads"])
    rate = None
    if link.loopback:
        rate = shard.formula_bytes(which) / (TRANSFER_OVER_COMPUTE * link.seconds(compute))

    in_rounds(link, found, wanted, steps, alone, compute, rate, repeats)

    result = {"rate": rate, "formula_bytes": shard.formula_bytes(which), "contenders": found}
    if draw:
        with link.limited(rate):
            return result | {"timelines": {n: timeline.record(steps[n], link) for n in DRAWN}}
    return result


def in_rounds(
    link: Link,
    found: dict[str, Json],
    wanted: Mapping[str, Collection[str]],
    steps: Mapping[str, Step],
    alone: Mapping[str, Step],
    compute: Step,
    rate: float | None,
    repeats: int,
) -> None:
    """Add the times of `compute` and of the `wanted` steps, which have run before, to `found`."""
    found[COMPUTE] = {}
    entries: dict[tuple[str, str], tuple[Step, float | None]] = {(COMPUTE, "free"): (compute, None)}
    for name, links in wanted.items():
        if "reason" in found[name]:
            continue
        if "free" in links and rate:
            entries[name, "free"] = steps[name], None
            found[name]["transfer"] = [found[name]["bytes"] / rate] * repeats
        elif "free" in links:
            entries[name, "free"] = functools.partial(without_transfer, steps[name]), None
            entries[name, "transfer"] = alone[name], None
        entries[name, "slow"] = steps[name], rate
    for (name, kind), samples in link.in_turn(entries, repeats, warm=True).items():
        found[name][kind] = samples


def _step(shard: Shard, name: str, which: str) -> functools.partial[Json]:
    if name != "one stream":
        return functools.partial(shard.run, shard.contender(name), which)
    if shard.device.type != "cuda":
        raise Unavailable("this row is optional, and needs GPUs: a CPU has no streams")
    return functools.partial(on_one_stream, _step(shard, "heads", which))


def agrees(link: Link, shard: Shard, results: Json) -> bool:
    """Strategies share out a parameter's gradient differently, so only its sum is compared."""
    for name, value in results.items():
        if value is not None and name not in (*OUTPUTS, "the gradient of x"):
            dist.all_reduce(value)
    return link.largest(shard.worst_error(results)[0]) <= TOLERANCE[shard.dtype]


def hidden_shares(contender: Json) -> list[float]:
    """1 - (time on the slow link - time on the free link) / transfer, for each round."""
    rounds = zip(contender["slow"], contender["free"], contender["transfer"], strict=True)
    return [1 - (slow - free) / transfer for slow, free, transfer in rounds]
