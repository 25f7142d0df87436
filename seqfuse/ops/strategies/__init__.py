"""Strategies: where attention is computed, and what travels for it."""

import contextlib
from collections.abc import Iterator

from torch import Tensor

from seqfuse.comm.heads_plan import HeadsPlan
from seqfuse.comm.in_step import in_step
from seqfuse.comm.joining import require_all
from seqfuse.ops.call import Call, Shapes, Sizes, prepare
from seqfuse.ops.options import Extras, Options
from seqfuse.ops.strategies.base import Strategy
from seqfuse.ops.strategies.heads import Heads
from seqfuse.ops.strategies.local import Local
from seqfuse.ops.strategies.replicated import Replicated
from seqfuse.ops.strategies.windows import Windows, at_home


@contextlib.contextmanager
def running(
    like: Tensor,
    shapes: Shapes,
    extras: Extras,
    options: Options,
    sizes: Sizes | None,
    backward: bool = False,
) -> Iterator[Strategy]:
    """The strategy of a call on which the ranks have agreed, for a block that runs it."""
    with in_step(options.group, shared=(ValueError,)):
        strategy = of(prepare(like, shapes, extras, options, sizes))
    if backward and sizes is not None and not isinstance(strategy, Local):
        require_all(sizes.joins)
    with in_step(options.group):
        yield strategy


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
