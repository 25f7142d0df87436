"""`python -m bench overlap`: what sequence parallelism sends, and how much of it is hidden."""

from bench.overlap.command import add_arguments, main

__all__ = ["add_arguments", "main"]
