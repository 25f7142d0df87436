"""`python -m seqfuse`, which is also installed as `seqfuse`."""

import argparse
import math
import os
import re
import sys
from collections.abc import Sequence
from typing import Any

import torch

import seqfuse
from seqfuse.comm.links import LINKS, parse_link
from seqfuse.comm.plans.geometry import Geometry
from seqfuse.core import checks
from seqfuse.layout.patterns import Pattern, Sparse, Windows
from seqfuse.ops import attention_checks, pattern_checks
from seqfuse.tools import check, planning

DTYPES = ("bfloat16", "float16", "float32")
# Far beyond any model, so that a slip of the keyboard neither exhausts the memory nor overflows.
LARGEST_TUNED = {"--dim": 2**15, "--batch x --grid x --dim": 2**35}
LARGEST_PLANNED = {"--dim": 2**20, "--batch x --grid x --dim": 2**48}


def integers(text: str) -> tuple[int, ...]:
    return tuple(int(entry) for entry in text.split(","))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="seqfuse", description=seqfuse.__doc__)
    parser.add_argument("--version", action="version", version=seqfuse.__version__)
    commands = parser.add_subparsers(required=True, metavar="command")

    summary = "compare every usable backend with float64; under torchrun, over all ranks"
    command = commands.add_parser("check", help=summary, description=summary)
    command.add_argument("--dtype", choices=DTYPES, default="bfloat16")
    command.set_defaults(run=_check)

    summary = "time tiles and backends for one layer on this GPU, and save the winners"
    command = _layer_command(commands, "tune", summary)
    command.add_argument("--plain", action="store_true", help="without QK norm and RoPE")
    command.add_argument("--inference", action="store_true", help="tune forward alone")
    command.set_defaults(run=_tune)

    summary = "model what each strategy would send and take for one layer; needs no ranks"
    command = _layer_command(commands, "plan", summary)
    command.add_argument("--ranks", type=int, default=8, help="in the group")
    command.add_argument("--axis", type=int, default=1, help="the sharded grid axis, from 1")
    command.add_argument("--shard-sizes", type=integers, help="none cuts as torch.chunk does")
    command.add_argument("--shift", type=integers, help="of the windows")
    command.add_argument("--pattern", help="in place of --window, as in 'Neighborhood((3,7,7))'")
    command.add_argument("--causal", action="store_true", help="with a causal mask")
    command.add_argument("--key-heads", type=int, help="plan `attention` on q, k and v instead")
    command.add_argument("--chunks", type=int, help="depth of the pipeline; none chooses")
    command.add_argument(
        "--link",
        default=os.environ.get("SEQFUSE_LINK") or "nvlink",
        help=f"one of {', '.join(LINKS)}, and figures that replace its own, as in "
        "infiniband,bandwidth=25,latency=30,tflops=400 (GB/s, µs, TFLOP/s)",
    )
    command.set_defaults(run=_plan)
    return parser


def _layer_command(commands: Any, name: str, summary: str) -> argparse.ArgumentParser:
    command: argparse.ArgumentParser = commands.add_parser(
        name,
        help=summary,
        description=summary,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    command.add_argument("--grid", type=integers, default="12,45,80", help="tokens along each axis")
    command.add_argument("--window", type=integers, help="as in -1,8,8; none is dense")
    command.add_argument("--batch", type=int, default=1, help="samples")
    command.add_argument("--dim", type=int, default=1152, help="width of the layer")
    command.add_argument("--heads", type=int, default=16, help="number of heads")
    command.add_argument("--dtype", choices=DTYPES, default="bfloat16", help="of the layer")
    return command


def _check_sizes(args: argparse.Namespace, largest: dict[str, int]) -> None:
    if min(args.batch, *args.grid) < 1:
        raise ValueError(f"--batch and --grid must be positive, got {args.batch} and {args.grid}")
    sizes = args.dim, args.batch * math.prod(args.grid) * args.dim
    for (name, limit), size in zip(largest.items(), sizes, strict=True):
        if size > limit:
            raise ValueError(f"{name} may be up to {limit:,}, got {size:,}")
    checks.head_size("--dim", args.dim, args.heads)
    attention_checks.window(args.window, getattr(args, "shift", None), len(args.grid))


def _plan(args: argparse.Namespace) -> int:
    _check_sizes(args, LARGEST_PLANNED)
    head_dim = args.dim // args.heads
    for name in ("ranks", "key_heads", "chunks"):
        if getattr(args, name) is not None:
            checks.positive_int("--" + name.replace("_", "-"), getattr(args, name))
    if args.heads % (args.key_heads or 1):
        raise ValueError(f"--key-heads must divide the {args.heads} heads, got {args.key_heads}")
    grid = planning.sharded_grid(args.grid, args.axis, args.ranks, args.shard_sizes)
    pattern: Pattern = Windows(args.window, args.shift, args.causal)
    if args.pattern is not None:
        rule = planning.pattern_of(args.pattern)
        pattern_checks.of_module(rule, args.window, args.causal)
        pattern_checks.pattern(rule, len(args.grid), torch.empty(0), args.heads)
        pattern = Sparse(rule)
    geometry = Geometry(
        grid, grid, args.heads, args.key_heads or args.heads, head_dim, pattern,
        samples=args.batch, itemsize=getattr(torch, args.dtype).itemsize,
        widths=None if args.key_heads else (args.dim, args.dim),
    )  # fmt: skip
    print(planning.report(geometry, args.chunks, parse_link(args.link, "nvlink")))
    return 0


def _check(args: argparse.Namespace) -> int:
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"  # nothing has imported Triton yet
    return 0 if check.run(getattr(torch, args.dtype)) else 1


def _tune(args: argparse.Namespace) -> int:
    _check_sizes(args, LARGEST_TUNED)
    if not torch.cuda.is_available():
        print("seqfuse: tuning needs a GPU, and there is none. Nothing was saved.", file=sys.stderr)
        return 1
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    layer = seqfuse.nn.SelfAttention(
        args.dim, args.heads, window=args.window, qk_norm=not args.plain
    )
    layer.to(device, getattr(torch, args.dtype))
    x = layer.proj.weight.new_zeros(args.batch, *args.grid, args.dim)
    angles = torch.rand(*args.grid, 1, layer.head_dim // 2, device=device)
    rope = None if args.plain else seqfuse.Rope.from_angles(angles)
    with torch.set_grad_enabled(not args.inference):
        seqfuse.tune(lambda: layer(x, rope=rope))
    return 0


def _join_negative_lists(words: Sequence[str]) -> list[str]:
    """argparse takes `-1,8,8` for an option, unless `=` joins it to the option before it."""
    joined: list[str] = []
    for word in words:
        if joined and re.fullmatch(r"--[a-z-]+", joined[-1]) and re.match(r"-\d+,", word):
            word = f"{joined.pop()}={word}"
        joined.append(word)
    return joined


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(_join_negative_lists(sys.argv[1:] if argv is None else argv))
    try:
        return args.run(args)
    except (ValueError, torch.OutOfMemoryError) as error:
        parser.exit(2, f"seqfuse: error: {error}\n")


if __name__ == "__main__":
    sys.exit(main())
