"""`python -m seqfuse`, which is also installed as `seqfuse`."""

import argparse
import json
import math
import os
import re
import sys
from collections.abc import Sequence
from typing import Any

import torch

import seqfuse
from seqfuse.core import checks
from seqfuse.ops import attention_checks
from seqfuse.tools import check, plan_arguments, plan_text, planning
from seqfuse.tools.plan_arguments import Given, integers

DTYPES = ("bfloat16", "float16", "float32")
# Far beyond any model, so that a slip of the keyboard neither exhausts the memory nor overflows.
LARGEST_TUNED = {"--dim": 2**15, "--batch x --grid x --dim": 2**35}
LARGEST_PLANNED = {"--dim": 2**20, "--batch x --grid x --dim": 2**48}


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

    summary = "model what each strategy would send, take and hold for one layer; needs no ranks"
    command = _layer_command(commands, "plan", summary)
    plan_arguments.add_to(command)
    command.set_defaults(run=_plan)
    return parser


def _layer_command(commands: Any, name: str, summary: str) -> argparse.ArgumentParser:
    command: argparse.ArgumentParser = commands.add_parser(
        name,
        help=summary,
        description=summary,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    command.set_defaults(given=())
    command.add_argument(
        "--grid", action=Given, type=integers, default="12,45,80", help="tokens along each axis"
    )
    command.add_argument("--window", type=integers, help="as in -1,8,8; none is dense")
    command.add_argument("--batch", type=int, default=1, help="samples")
    command.add_argument("--dim", action=Given, type=int, default=1152, help="width of the layer")
    command.add_argument("--heads", action=Given, type=int, default=16, help="number of heads")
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
    model = plan_arguments.apply_model(args)
    _check_sizes(args, LARGEST_PLANNED)
    setup = plan_arguments.setup_of(args, model)
    if args.json:
        print(json.dumps(planning.figures(setup), indent=2))
    elif args.memory or args.ranks_per_node or model:
        print(plan_text.full(planning.figures(setup)))
    else:
        print(planning.report(setup.geometry, setup.chunks, setup.link))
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
