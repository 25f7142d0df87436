"""`python -m bench gpu_report`: all that needs a GPU, for a machine that can install nothing."""

from bench.gpu_report.command import add_arguments, main

__all__ = ["add_arguments", "main"]
