"""The rows of `halo` and of `KVCache`: their bytes, and the share of the halo that is hidden."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import torch

import seqfuse
from bench import link
from bench.link import Link
from bench.measure import Step
from bench.overlap.layers import Shard, dtype_on
from bench.overlap.rows import row
from bench.overlap.timing import agrees, hidden_shares
from bench.overlap.transports import watched, without_transfer
from bench.problem import as_tuple
from bench.record import Json
from bench.workloads import Workload

GRID, DIM, PATTERN = (4, 48, 80), 3, seqfuse.Neighborhood((3, 7, 7))
TRANSFER_OVER_COMPUTE, HIDDEN = 0.25, 0.9
BYTES_RANKS, OVER_HEADS, CACHED_FRAMES, OVER_ONE_FRAME = 4, 0.17, 32, 1.05


def hidden_rows(dense: Workload, which: str, repeats: int, emulate: bool) -> Iterator[Json]:
    found = link.run(race, 2, replace(dense, grid=GRID), which, repeats, emulate=emulate)[0]
    title = f"{PATTERN.size} neighbours, {which}, halo"
    if not found["agrees"]:
        yield {"what": title, "reason": "its result is not that of `heads`", "met": False}
        return
    shares = [a / b for a, b in zip(found["transfer"], found["free"], strict=True)]
    yield row(f"{title}, transfer as a share of compute", shares, "share")
    yield row(f"{title}, hidden", hidden_shares(found), "share", HIDDEN)


def race(link: Link, workload: Workload, which: str, repeats: int) -> Json:
    """The times that `hidden_shares` takes."""
    shard = Shard(workload, link, DIM)
    shard.layer.pattern = PATTERN
    step = functools.partial(shard.run, shard.ours("halo"), which)
    shard.expected = shard.run(shard.ours("heads"), which)
    results, sent, alone = watched(step, link)
    found: Json = {"agrees": agrees(link, shard, shard.expected) and agrees(link, shard, results)}
    compute = functools.partial(without_transfer, step)
    if link.loopback is None:
        steps: dict[str, Step] = {"free": compute, "transfer": alone, "slow": step}
        return found | link.in_turn({name: (each, None) for name, each in steps.items()}, repeats)
    rate = sent / (TRANSFER_OVER_COMPUTE * link.seconds(compute))
    found |= link.in_turn({"free": (step, None), "slow": (step, rate)}, repeats, warm=True)
    return found | {"transfer": [sent / rate] * repeats}


def bytes_rows(dense: Workload, emulate: bool) -> Iterator[Json]:
    sent = link.run(count, BYTES_RANKS, dense.heads, dense.head_dim, emulate=emulate)[0]
    title = f"{BYTES_RANKS} ranks, {'x'.join(map(str, GRID))} sharded on W"
    for strategy in ("halo", "auto"):
        for which in ("forward", "forward+backward"):
            ratio = sent[f"{strategy} {which}"] / sent[f"heads {which}"]
            what = f"{title}, {PATTERN.size} neighbours, {strategy}, {which}, bytes over heads'"
            yield row(what, [ratio], "ratio", most=OVER_HEADS)
    what = f"{title}, a step's bytes with {CACHED_FRAMES} frames cached, over 1"
    yield row(
        what, [sent[f"cached {CACHED_FRAMES}"] / sent["cached 1"]], "ratio", most=OVER_ONE_FRAME
    )


def count(link: Link, heads: int, head_dim: int) -> dict[str, int]:
    """The bytes of `attention` by strategy and pass, and of a cached step by the frames kept."""
    whole = torch.randn(1, *GRID, heads, head_dim, device=link.device, dtype=dtype_on(link.device))
    q, sent = seqfuse.split(whole, DIM).requires_grad_(), {}
    sizes = (GRID[DIM - 1] // link.ranks,) * link.ranks
    attend = functools.partial(seqfuse.attention, shard_sizes=sizes)

    def step(strategy: str, which: str) -> None:
        parallel = seqfuse.SequenceParallel(None, DIM, strategy)
        (out,) = as_tuple(attend(q, q, q, pattern=PATTERN, parallel=parallel))
        if which != "forward":
            out.sum().backward()

    for strategy in ("heads", "halo", "auto"):
        for which in ("forward", "forward+backward"):
            sent[f"{strategy} {which}"] = watched(functools.partial(step, strategy, which), link)[1]

    cache, frame = seqfuse.KVCache(), q.detach()[:, :1, :2]
    parallel = seqfuse.SequenceParallel(dim=DIM)
    cached = functools.partial(attend, frame, frame, frame, cache=cache, parallel=parallel)
    while cache.frames < CACHED_FRAMES:
        cached()
        cache.commit()
        if cache.frames in (1, CACHED_FRAMES):
            sent[f"cached {cache.frames}"] = watched(cached, link)[1]
    return sent
