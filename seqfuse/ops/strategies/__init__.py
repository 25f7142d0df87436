"""Strategies: where attention is computed, and what travels for it."""

from seqfuse.ops.call import Call
from seqfuse.ops.strategies.base import Strategy
from seqfuse.ops.strategies.heads import Heads
from seqfuse.ops.strategies.local import Local


def of(call: Call) -> Strategy:
    return Local(call) if call.options.group is None else Heads(call)
