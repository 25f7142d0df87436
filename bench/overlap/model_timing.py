"""On the ranks: a whole model under `parallelize` and under diffusers' own Ulysses.

The link is the one of `timing`: it is set against one self-attention layer, not against the model.
"""

import functools
import statistics
from collections.abc import Sequence

from torch import Tensor

from bench.link import Link
from bench.measure import Step
from bench.overlap.layers import Shard
from bench.overlap.models import Model
from bench.overlap.timing import COMPUTE, TRANSFER_OVER_COMPUTE, in_rounds
from bench.overlap.transports import watched, without_transfer
from bench.problem import TOLERANCE
from bench.record import Json
from bench.saved import saved_in_blocks
from bench.workloads import Workload
from seqfuse.integrations.diffusers import convert, parallelize

OURS, THEIRS = "seqfuse", "diffusers"
CALIBRATIONS = 6


def measure(link: Link, layer: Workload, passes: Sequence[str], repeats: int) -> Json:
    """The `races` by pass, as from `timing.race`, and the bytes `saved` inside the blocks."""
    stock = Model.around(layer, link.ranks, link.device)
    models = {OURS: stock.copy(), THEIRS: stock.copy()}
    parallelize(models[OURS].module)
    models[THEIRS].enable_ulysses(link.ranks)
    expected, shard = stock.run("forward"), Shard(layer, link)
    races = {which: _race(link, shard, models, expected, which, repeats) for which in passes}
    saved = {
        "rank": round(link.largest(saved_in_blocks(models[OURS].module, stock.inputs))),
        "stock": saved_in_blocks(stock.module, stock.inputs),
        "converted": saved_in_blocks(convert(stock.module), stock.inputs),
    }
    return {"races": races, "saved": saved}


def _race(
    link: Link, shard: Shard, models: dict[str, Model], expected: Tensor, which: str, repeats: int
) -> Json:
    steps: dict[str, Step] = {}
    alone: dict[str, Step] = {}
    found: dict[str, Json] = {}
    for name, model in models.items():
        steps[name] = step = functools.partial(model.run, which)
        output, sent, alone[name] = watched(step, link)
        error = (output - expected).float().norm() / expected.float().norm()
        found[name] = {"bytes": sent, "error": link.largest(error.nan_to_num(1.0).item())}
        if found[name]["error"] > TOLERANCE[shard.dtype]:
            found[name] = {"reason": "its output is not that of one device", "wrong": True}

    layer = functools.partial(shard.run, shard.ours("heads"), which)
    compute, rate = functools.partial(without_transfer, layer), None
    if link.loopback:
        # In turn with the models, as in the rounds, so that a short spell of speed cannot set it.
        turns = {name: (step, None) for name, step in steps.items()} | {COMPUTE: (compute, None)}
        seconds = statistics.median(link.in_turn(turns, CALIBRATIONS, warm=True)[COMPUTE])
        rate = shard.formula_bytes(which) / (TRANSFER_OVER_COMPUTE * seconds)
    # On a real link, "free" takes out the executor's exchanges, and diffusers has none of those.
    wanted = {OURS: ("free", "slow"), THEIRS: ("free", "slow") if rate else ("slow",)}
    in_rounds(link, found, wanted, steps, alone, compute, rate, repeats)
    return {"rate": rate, "formula_bytes": shard.formula_bytes(which), "contenders": found}
