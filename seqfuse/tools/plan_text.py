"""The figures of `seqfuse plan` as text. It reads only what `--json` prints."""

from collections.abc import Sequence
from typing import Any

from seqfuse.comm.links import Link

Json = dict[str, Any]
COLUMNS = (
    "strategy",
    "chunks",
    "MB/rank, mean",
    "MB/rank, most",
    "work, most/mean",
    "ms",
    "speed-up",
)


def short(plan: Json) -> str:
    """The times, and what `auto` picks."""
    return "\n".join([*_times(plan), "", _picks(plan)])


def full(plan: Json) -> str:
    """The model, the times, the memory, and how to run the fastest strategy."""
    return "\n".join([*_model(plan), *_times(plan), "", *_memory(plan), "", *_advice(plan)])


def _model(plan: Json) -> list[str]:
    model, layer = plan["model"], plan["layer"]
    if model is None:
        return []
    size, grid = ("x".join(map(str, each)) for each in (model["size"], layer["grid"]))
    heads = f"{layer['heads']} heads of {layer['head_dim']}"
    return [f"{model['name']} at {size}: {grid} tokens, {model['layers']} layers with {heads}"]


def _times(plan: Json) -> list[str]:
    sizes, text, far = plan["shard_sizes"], plan["layer"]["text_tokens"], plan["inter_node_link"]
    shards = f"{min(sizes)} to {max(sizes)} each"
    if not plan.get("model"):
        shards += f" of axis {plan['axis']}"
    elif text:
        shards += f", and {text:,} of text on every rank"
    links = str(Link(**plan["link"]))
    if far:
        links += f" in nodes of {plan['ranks_per_node']} ranks,\n"
        links += f"and {far['bandwidth']:g} GB/s, {far['latency']:g} µs between them"
    rows = [[*COLUMNS, *(["MB off node"] if far else [])]]
    rows += [
        [
            row["strategy"],
            str(row["chunks"]),
            _mb(row["sent_mean"]),
            _mb(row["sent_most"]),
            f"{row['imbalance']:.2f}",
            f"{row['seconds'] * 1e3:.3f}",
            f"{row['speed_up']:.2f}",
            *([_mb(row["sent_off_node_most"])] if far else []),
        ]
        for row in plan["strategies"]
    ]
    what = "One forward pass" + " of one attention layer" * bool(plan.get("model"))
    return [
        f"{plan['layer']['tokens']:,} tokens on {plan['ranks']} ranks, {shards}",
        f"{what}, modelled for {links}; speed-up is over one device",
        "",
        *_table(rows),
    ]


def _memory(plan: Json) -> list[str]:
    model = plan["model"]
    rows = [["strategy", "saved, MB", "buffers, MB"]]
    rows[0] += ["inference, GB", "training, GB"] if model else []
    for row in plan["strategies"]:
        held = row["memory"]
        totals = [f"{held[total] / 1e9:.2f}" for total in ("inference", "training") if model]
        rows.append([row["strategy"], _mb(held["saved"]), _mb(held["buffers"]), *totals])
    lines = [
        "Memory per rank, modelled: what one layer saves for backward, and its exchange buffers",
        "",
        *_table(rows),
    ]
    if model is None:
        return lines
    copies = f"{model['transformers']} x " * (model["transformers"] > 1)
    return [
        *lines,
        "",
        f"The totals are lower bounds. Both have {model['weights'] / 1e9:.2f} GB of weights "
        f"({copies}{model['parameters'] / 1e9:.1f} billion), not sharded.",
        f"Inference adds one attention layer or one feed-forward "
        f"({_mb(model['feed_forward_hidden'])} MB), whichever is larger.",
        f"Training adds {model['layers']} of each, without checkpointing, and has no gradients or "
        "optimiser state.",
    ]


def _picks(plan: Json) -> str:
    auto = plan["auto"]
    return f"auto picks {auto['strategy']} (it considers {', '.join(auto['considers'])})"


def _advice(plan: Json) -> list[str]:
    auto, fastest = plan["auto"], plan["fastest"]
    lines = [f"With SEQFUSE_LINK={plan['SEQFUSE_LINK']}, {_picks(plan)}"]
    if plan["inter_node_link"]:
        lines.append("  It knows no nodes, and prices every pair of ranks at that link")
    if auto["without_link"] != auto["strategy"]:
        lines.append(f"  Without SEQFUSE_LINK, it picks {auto['without_link']} on NCCL")
    if auto["without_projections"] != auto["strategy"]:
        lines.append(f"  If the caller projects q, k and v, it picks {auto['without_projections']}")
    if fastest["strategy"] == auto["strategy"]:
        return [*lines, f"The fastest as modelled is {auto['strategy']} too"]
    seconds = {row["strategy"]: row["seconds"] for row in plan["strategies"]}
    gain = seconds[auto["strategy"]] / seconds[fastest["strategy"]]
    defaults = ("dim", 1), ("chunks", None)
    given = (f"{key}={value!r}" for key, value in fastest.items() if (key, value) not in defaults)
    return [
        *lines,
        f"The fastest as modelled is {fastest['strategy']}, {gain:.2f} times as fast as "
        f"{auto['strategy']}",
        f"  To run it, set that SEQFUSE_LINK and pass SequenceParallel({', '.join(given)})",
    ]


def _mb(count: float) -> str:
    return f"{count / 1e6:.1f}"


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, figures, widths[1:])])
        for name, *figures in rows
    ]
