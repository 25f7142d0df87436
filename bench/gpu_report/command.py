"""The command line. It imports nothing slow, so that the deadline covers importing torch."""

import argparse
import math
import os
import time
from pathlib import Path

SECONDS = 510  # winding up takes at most 10 more


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "stages",
        nargs="*",
        metavar="STAGE",
        help="the sets headline (the default), all-tests and all-tuning, or single stages such as "
        "check, tests, sanitizer, bench-wan-dense and tune-wan-dense",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=os.environ.get("OUT") or None,
        help="default: $OUT, or results/gpu-report (results/rehearsal for a rehearsal)",
    )
    parser.add_argument(
        "--seconds", type=_seconds, default=SECONDS, help="for all stages (default: %(default)s)"
    )
    parser.add_argument(
        "--tuning-file",
        type=Path,
        help="for the bench stages (default: $SEQFUSE_TUNING_FILE, or else the tuning.json that "
        "tune stages left in --out)",
    )
    parser.add_argument(
        "--contenders", nargs="+", metavar="NAME", help="for the bench stages (default: all)"
    )
    parser.add_argument(
        "-k", dest="keywords", metavar="EXPRESSION", help="for the test stages, as in pytest"
    )
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="run the same steps on the CPU at tiny sizes; the figures say nothing of a GPU",
    )


def main(args: argparse.Namespace) -> int:
    """Returns 0 if every stage passed, and 2 if the arguments are wrong."""
    deadline = time.monotonic() + args.seconds
    from bench.gpu_report import report

    return report.run(args, deadline)


def _seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a positive number, got {text!r}")
    return float(text)
