"""Strategies: where attention is computed, and what travels for it."""

from seqfuse.comm.heads_plan import HeadsPlan
from seqfuse.ops.call import Call
from seqfuse.ops.strategies.base import Strategy
from seqfuse.ops.strategies.heads import Heads
from seqfuse.ops.strategies.local import Local
from seqfuse.ops.strategies.replicated import Replicated
from seqfuse.ops.strategies.windows import Windows, at_home


def of(call: Call) -> Strategy:
    plan, options = call.plan, call.options
    strategy: Strategy
    if plan is None:
        return Local(call)
    if isinstance(plan, HeadsPlan):
        strategy = Heads(call, plan)
    elif not plan.moves and (call.shapes.projections or options.may_stay):
        strategy = Local(at_home(call, plan))
    else:
        strategy = Windows(call, plan)
    return Replicated(call, strategy) if any(options.replicated) else strategy
