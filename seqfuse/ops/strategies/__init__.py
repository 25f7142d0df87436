"""Strategies: where attention is computed, and what travels for it. Each runs one kind of plan."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor

from seqfuse.comm.in_step import in_step
from seqfuse.comm.joining import require_all
from seqfuse.comm.plans.halo import HaloPlan
from seqfuse.comm.plans.heads import HeadsPlan
from seqfuse.comm.plans.plan import Plan
from seqfuse.comm.plans.ring import RingPlan
from seqfuse.comm.plans.windows import WindowsPlan
from seqfuse.core.profiling import profiler_range
from seqfuse.core.torch_internals import is_profiling
from seqfuse.layout.spec import Spec
from seqfuse.ops import explanation
from seqfuse.ops.call import Call
from seqfuse.ops.kv_cache import cache_behind
from seqfuse.ops.options import Options
from seqfuse.ops.strategies.base import Strategy
from seqfuse.ops.strategies.cached import Cached
from seqfuse.ops.strategies.halo import Halo
from seqfuse.ops.strategies.heads import Heads
from seqfuse.ops.strategies.local import Local
from seqfuse.ops.strategies.ring import Ring
from seqfuse.ops.strategies.windows import windows_or_local

FOR_PLAN: dict[type[Plan], Callable[[Call, Spec, Any], Strategy]] = {
    HaloPlan: Halo,
    HeadsPlan: Heads,
    RingPlan: Ring,
    WindowsPlan: windows_or_local,
}

Observer = Callable[[Tensor, Call, Options], None]
_observers: list[Observer] = []


@contextlib.contextmanager
def observed(observer: Observer) -> Iterator[None]:
    """Show `observer` each forward call within the block, in compiled code too."""
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)


def running(
    call: Call, like: Tensor, options: Options, backward: bool = False
) -> contextlib.AbstractContextManager[Strategy]:
    """The strategy of a call on which the ranks have agreed, for a block that runs it."""
    if not backward:
        explanation.report(call.record)
        for observer in _observers:
            observer(like, call, options)
    if call.plan is None and options.cache is None and not is_profiling():
        return contextlib.nullcontext(Local(call, call.spec(options)))
    return _guarded(call, options, backward)


@contextlib.contextmanager
def _guarded(call: Call, options: Options, backward: bool) -> Iterator[Strategy]:
    """As a range of the profile, and with a failure that leaves this rank out of step noted."""
    with in_step(options.group, shared=(ValueError,)):
        if options.cache is None:
            strategy = _strategy(call, call.spec(options))
        else:
            cache = None if backward else cache_behind(options.cache)
            strategy = Cached(call, call.spec(options), partial(_strategy, call), cache)
    if backward and call.sizes is not None and not isinstance(strategy, Local):
        require_all(call.sizes.joins)
    name = f"seqfuse: {'backward' if backward else 'forward'} on {call.record.backend}"
    with in_step(options.group), profiler_range(name):
        yield strategy


def _strategy(call: Call, spec: Spec) -> Strategy:
    if call.plan is None:
        return Local(call, spec)
    return FOR_PLAN[type(call.plan)](call, spec, call.plan)
