"""Command-line options that the measuring commands share."""

import argparse
from pathlib import Path

import torch


def add_common(parser: argparse.ArgumentParser, out: str) -> None:
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=_device, default=default, help="cpu or cuda")
    parser.add_argument("--threads", type=positive, default=1, help="of the CPU (default: 1)")
    parser.add_argument(
        "--repeats", type=positive, help="timed rounds (default: 5 on a CPU, 15 on a GPU)"
    )
    parser.add_argument("--out", type=Path, default=Path(out), help=f"default: {out}")


def repeats(args: argparse.Namespace) -> int:
    return args.repeats or (15 if args.device.type == "cuda" else 5)


def _device(text: str) -> torch.device:
    if text not in ("cpu", "cuda"):
        raise argparse.ArgumentTypeError(f"must be cpu or cuda, got {text!r}")
    if text == "cuda" and not torch.cuda.is_available():
        raise argparse.ArgumentTypeError("torch finds no GPU")
    return torch.device("cuda:0" if text == "cuda" else "cpu")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)
