"""`python -m seqfuse`, which is also installed as `seqfuse`."""

import argparse
import os
import sys
from collections.abc import Sequence

import torch

import seqfuse
from seqfuse.tools import check

DTYPES = ("bfloat16", "float16", "float32")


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
    command = commands.add_parser(
        "tune",
        help=summary,
        description=summary,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    command.add_argument("--grid", type=integers, default="12,45,80", help="tokens along each axis")
    command.add_argument("--window", type=integers, help="as in --window=-1,8,8; none is dense")
    command.add_argument("--batch", type=int, default=1, help="samples")
    command.add_argument("--dim", type=int, default=1152, help="width of the layer")
    command.add_argument("--heads", type=int, default=16, help="number of heads")
    command.add_argument("--dtype", choices=DTYPES, default="bfloat16", help="of the layer")
    command.add_argument("--plain", action="store_true", help="without QK norm and RoPE")
    command.add_argument("--inference", action="store_true", help="tune forward alone")
    command.set_defaults(run=_tune)
    return parser


def _check(args: argparse.Namespace) -> int:
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"  # nothing has imported Triton yet
    return 0 if check.run(getattr(torch, args.dtype)) else 1


def _tune(args: argparse.Namespace) -> int:
    if min(args.batch, *args.grid) < 1:
        raise ValueError(f"--batch and --grid must be positive, got {args.batch} and {args.grid}")
    layer = seqfuse.nn.SelfAttention(
        args.dim, args.heads, window=args.window, qk_norm=not args.plain
    )
    if not torch.cuda.is_available():
        print("seqfuse: tuning needs a GPU, and there is none. Nothing was saved.", file=sys.stderr)
        return 1
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    layer.to(device, getattr(torch, args.dtype))
    x = layer.proj.weight.new_zeros(args.batch, *args.grid, args.dim)
    angles = torch.rand(*args.grid, 1, layer.head_dim // 2, device=device)
    rope = None if args.plain else seqfuse.Rope.from_angles(angles)
    with torch.set_grad_enabled(not args.inference):
        seqfuse.tune(lambda: layer(x, rope=rope))
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        return args.run(args)
    except ValueError as error:
        parser.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
