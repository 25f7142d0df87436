"""`python -m bench calls`: the time of a tiny call of our drop-ins, over that of torch's own."""

import argparse
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import seqfuse
from bench import arguments, measure, record
from bench.record import Json

Forward = Callable[[], Tensor]
# The most that each ratio should be, in inference and with backward.
LIMITS = {"MultiheadAttention": (2.5, 1.5), "scaled_dot_product_attention": (8.0, 3.0)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_common(parser, "results/calls.json")


def main(args: argparse.Namespace) -> int:
    """Returns 1 if a target is missed."""
    torch.set_num_threads(args.threads)
    run: Json = record.new_record(args.device) | {"rows": []}
    print(record.headline(run), flush=True)
    for row in _rows(args.device, args.repeats or 31):
        run["rows"].append(row)
        print(
            f"{row['what']}: {row['ratio']:.2f}x torch's ({row['quartiles'][0]:.2f} to "
            f"{row['quartiles'][1]:.2f}), {row['seconds'] * 1e6:.0f} µs; at most {row['limit']}x: "
            + ("met" if row["met"] else "MISSED"),
            flush=True,
        )
    record.save(run, args.out)
    return int(not all(row["met"] for row in run["rows"]))


def _multihead(library: Any, device: torch.device, training: bool) -> Forward:
    layer = library.nn.MultiheadAttention(32, 4, batch_first=True, device=device).train(training)
    x = torch.randn(1, 8, 32, device=device, requires_grad=training)
    return lambda: layer(x, x, x, need_weights=False)[0]


def _sdpa(library: Any, device: torch.device, training: bool) -> Forward:
    functions = torch.nn.functional if library is torch else library
    q, k, v = (torch.randn(1, 4, 8, 8, device=device, requires_grad=training) for _ in range(3))
    return lambda: functions.scaled_dot_product_attention(q, k, v)


def _step(forward: Forward, training: bool) -> measure.Step:
    cotangent = torch.randn_like(forward())
    return (lambda: forward().backward(cotangent)) if training else forward


def _rows(device: torch.device, repeats: int) -> Iterator[Json]:
    for (name, limits), make in zip(LIMITS.items(), (_multihead, _sdpa), strict=True):
        for training, limit in zip((False, True), limits, strict=True):
            with torch.set_grad_enabled(training):
                steps = {
                    lib: _step(make(lib, device, training), training) for lib in (torch, seqfuse)
                }
                rounds = list(measure.interleaved(steps, device, max(repeats, 2)))
            low, ratio, high = statistics.quantiles(
                times[seqfuse] / times[torch] for times in rounds
            )
            yield {
                "what": f"{name}, {'with backward' if training else 'inference'}",
                "ratio": ratio,
                "quartiles": [low, high],
                "seconds": statistics.median(times[seqfuse] for times in rounds),
                "limit": limit,
                "met": ratio <= limit,
            }
