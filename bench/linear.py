"""`python -m bench linear`: a column-row pair on a slow link, and the two halves of backward."""

import argparse
import copy
import functools
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import seqfuse
from bench import link, measure, record
from bench.arguments import positive
from bench.loopback import LinkError
from bench.overlap.layers import dtype_on
from bench.overlap.rows import AS_SET, describe, legend, row
from bench.overlap.timing import COMPUTE, TRANSFER_OVER_COMPUTE
from bench.overlap.transports import without_transfer
from bench.problem import TOLERANCE
from bench.record import Json
from seqfuse.zero_bubble.passes import backward_b, backward_w

OURS, SERIAL, PYTORCH = "seqfuse", "chunks=1", "PyTorch"
TARGETS = {SERIAL: 1.2, PYTORCH: 1.4}
PARTS = ("pair", "split")
SIZES = {"cpu": (4096, 1024), "cuda": (32768, 4096)}  # tokens and width of the pair
EXPANSION, HEADS = 4, 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=PARTS, help="default: both")
    add("--repeats", type=positive, help="timed rounds (default: 5 on a CPU, 15 on GPUs)")
    add("--ranks", type=positive, help="of the pair (default: one per GPU, or 2)")
    add("--size", type=positive, nargs=2, metavar=("TOKENS", "WIDTH"), help=f"default: {SIZES}")
    add("--split-width", type=positive, default=4096, help="of B and W's layers (default: 4096)")
    add("--emulate", action="store_true", help="use CPU ranks even where there are GPUs")
    add("--out", type=Path, default=Path("results/linear.json"), help="default: %(default)s")


def main(args: argparse.Namespace) -> int:
    """Returns 1 if a target is missed or a contender is wrong, and 2 if it cannot run."""
    torch.set_num_threads(1)
    ranks = args.ranks or max(2, 0 if args.emulate else torch.cuda.device_count())
    device = torch.device("cuda" if torch.cuda.is_available() and not args.emulate else "cpu")
    kind = "cuda" if link.on_gpus(ranks) and not args.emulate else "cpu"
    tokens, width = args.size or SIZES[kind]
    if ranks < 2 or tokens % ranks or EXPANSION * width % ranks or args.split_width % HEADS:
        print(
            f"--ranks ({ranks}) must be at least 2 and divide the {tokens} tokens and {EXPANSION} "
            f"times the width {width}; {HEADS} must divide --split-width ({args.split_width})",
            file=sys.stderr,
        )
        return 2
    repeats = args.repeats or (15 if device.type == "cuda" else 5)
    run: Json = record.new_record(device) | {"rows": []}
    print(f"{record.headline(run)}\n{legend(repeats)}", flush=True)

    def rows() -> Iterator[Json]:
        if "pair" in args.parts:
            wire = "NCCL" if kind == "cuda" else "gloo, on an emulated link"
            run["setting"] = (
                f"{ranks} {kind.upper()} ranks over {wire}; {tokens:,} tokens, widths {width}, "
                f"{EXPANSION * width} and {width}; forward and backward"
            )
            print(f"Pair: {run['setting']}", flush=True)
            run["race"] = link.run(race, ranks, tokens, width, repeats, emulate=args.emulate)[0]
            yield from pair_rows(run["race"])
        if "split" in args.parts:
            yield from split_rows(args.split_width, device, repeats)

    try:
        for found in rows():
            run["rows"].append(found)
            record.save(run, args.out)
            print(describe(found), flush=True)
    except LinkError as error:
        print(error, file=sys.stderr)
        return 2
    print(f"Saved {args.out}")
    return int(any(found["met"] is False for found in run["rows"]))


class Pair(nn.Module):
    """Our two layers on equal shards of the sequence."""

    def __init__(self, dense: nn.Sequential, ranks: int, chunks: int | None) -> None:
        super().__init__()
        first, second = copy.deepcopy(dense)
        assert isinstance(first, nn.Linear) and isinstance(second, nn.Linear)
        self.ranks, options = ranks, {"sequence_dim": 1, "chunks": chunks}
        self.column = seqfuse.nn.ColumnParallelLinear.from_linear(first, **options)
        self.row = seqfuse.nn.RowParallelLinear.from_linear(second, **options)

    def forward(self, x: Tensor) -> Tensor:
        return self.row(self.column(x, shard_sizes=(x.shape[1],) * self.ranks))


def race(end: link.Link, tokens: int, width: int, repeats: int) -> Json:
    """On the ranks. The emulated link is set so that our bytes take half as long as compute."""
    device, dtype = end.device, dtype_on(end.device)
    hidden = EXPANSION * width
    dense = nn.Sequential(nn.Linear(width, hidden), nn.Linear(hidden, width)).to(device, dtype)
    x, dy = torch.randn(2, 1, tokens, width).chunk(end.ranks, 2)[end.rank].to(device, dtype)
    styles = {
        "0": ColwiseParallel(input_layouts=Shard(1)),
        "1": RowwiseParallel(output_layouts=Shard(1)),
    }
    mesh = init_device_mesh(device.type, (end.ranks,))
    models = {
        OURS: Pair(dense, end.ranks, None),
        SERIAL: Pair(dense, end.ranks, 1),
        PYTORCH: parallelize_module(copy.deepcopy(dense), mesh, styles),
    }

    def step(model: nn.Module) -> list[Tensor]:
        leaf = x.detach().requires_grad_()
        y = model(leaf)
        dx, *grads = torch.autograd.grad(y, [leaf, *model.parameters()], dy)
        # The copies wait for PyTorch's results, which may still be on their way.
        shards = (grad.to_local() if isinstance(grad, DTensor) else grad for grad in grads)
        return [y.detach().clone(), dx.clone(), *shards]

    steps = {name: functools.partial(step, model) for name, model in models.items()}
    expected, found = steps[OURS](), dict[str, Json]()
    for name, results in [
        ("the unsharded layers", step(dense)[:2]),
        *((n, steps[n]()) for n in TARGETS),
    ]:
        pairs = zip(results, expected, strict=False)
        error = max(((a - b).float().norm() / b.float().norm()).item() for a, b in pairs)
        if not end.largest(error) <= TOLERANCE[dtype]:
            return {"wrong": f"our result is not that of {name}"}

    compute, rate = functools.partial(without_transfer, steps[OURS]), None
    if end.loopback:
        found["bytes"] = {name: end.bytes_sent(call) for name, call in steps.items()}
        seconds = sorted(end.seconds(compute) for _ in range(3))[1]
        rate = found["bytes"][OURS] / (TRANSFER_OVER_COMPUTE * seconds)
    entries: dict[str, tuple[measure.Step, float | None]] = {COMPUTE: (compute, None)}
    entries |= {name: (call, rate) for name, call in steps.items()}
    return {**found, "rate": rate, "seconds": end.in_turn(entries, repeats, warm=True)}


def pair_rows(result: Json) -> Iterator[Json]:
    if "wrong" in result:
        yield {"what": "pair", "reason": result["wrong"], "met": False}
        return
    seconds, rate = result["seconds"], result["rate"]
    for name, samples in seconds.items():
        yield row(f"pair, {name}, time", samples, "seconds")
    if rate:
        shares = [result["bytes"][OURS] / rate / sample for sample in seconds[COMPUTE]]
        what = (
            f"pair, our bytes at {8e-6 * rate:.0f} Mbit/s, as a share of the time with no transfer"
        )
        yield row(what, shares, "share", *AS_SET)
    for name, target in TARGETS.items():
        what = f"pair, speed of {OURS} over {name}"
        if rate and name == PYTORCH:
            what += f", which sends {result['bytes'][name] / result['bytes'][OURS]:.2f}x the bytes"
        ratios = [other / ours for ours, other in zip(seconds[OURS], seconds[name], strict=True)]
        yield row(what, ratios, "ratio", target if rate else None)  # the targets assume that rate


def split_rows(width: int, device: torch.device, repeats: int) -> Iterator[Json]:
    """B and W on one device, beside one ordinary backward."""
    tokens = max(1, width // 16)
    layers: dict[str, tuple[nn.Module, tuple[int, ...]]] = {
        f"linear {width}x{width} on {width} rows": (nn.Linear(width, width), (width, width)),
        f"attention of width {width} on {tokens} tokens": (
            seqfuse.nn.SelfAttention(width, HEADS),
            (1, tokens, width),
        ),
    }
    for title, (layer, shape) in layers.items():
        model, x = (
            layer.to(device, dtype_on(device)),
            torch.randn(shape).to(device, dtype_on(device)),
        )
        if device.type == "cuda":
            _halves(model, x)  # builds the kernels
        rounds = [_halves(model, x) for _ in range(repeats)]
        for name in rounds[0]:
            yield row(f"{title}, {name}", [times[name] for times in rounds], "seconds")
        ratios = [(times["B"] + times["W"]) / times["one backward"] for times in rounds]
        yield row(f"{title}, B plus W over one backward", ratios, "ratio")


def _halves(model: nn.Module, x: Tensor) -> dict[str, float]:
    leaf, times = x.detach().requires_grad_(), {}
    y = model(leaf)
    loss = (y * x).sum()
    passes: dict[str, measure.Step] = {
        "one backward": lambda: loss.backward(retain_graph=True),
        "B": lambda: backward_b(loss, leaf, model),
        "W": lambda: backward_w(loss, model),
    }
    for name, call in passes.items():
        model.zero_grad()
        leaf.grad = None
        times[name] = measure.seconds(call, x.device)
    return times
