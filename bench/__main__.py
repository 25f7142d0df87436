"""`python -m bench <command>`. Each command is the module of that name in this package."""

import argparse
import importlib
import sys
from collections.abc import Sequence

# A module has `add_arguments(parser)` and `main(args) -> int`. Only the one that is asked for is
# imported, so it may set up the environment before torch and Triton read it.
COMMANDS = {
    "attention": "time and peak memory of a whole layer, beside its peers",
    "calls": "the time of tiny calls of the drop-in replacements, over torch's",
    "compile": "compile the kernels for a GPU architecture, and audit the machine code",
    "counters": "what each kernel costs, counted on the emulator; no GPU needed",
    "gpu_report": "measure, test or tune on one GPU, in under nine minutes",
    "linear": "tensor-parallel linears on a slow link, and the two halves of backward",
    "overlap": "how much of the transfer between ranks is hidden, and how many bytes it is",
    "patterns": "sliding and sparse attention, beside dense attention, FlexAttention and NATTEN",
    "plot": "draw the results of `attention`",
    "publish": "turn the results of `gpu_report` into the shipped table and the docs' figures",
    "tune": "tune the workloads on this GPU, and time them tuned and with the defaults",
    "scaling": "saved bytes, growth with tokens and windows, and Python overhead",
}


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if argv and argv[0] == name:
            module = importlib.import_module(f"bench.{name}")
            module.add_arguments(command)
    args = parser.parse_args(argv)
    return module.main(args)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
