"""The kinds of plan by name, and the one that `auto` takes."""

from collections.abc import Iterable

from seqfuse.comm.group import ulysses_degree
from seqfuse.comm.links import Link
from seqfuse.comm.plans.cost import cheapest, cost
from seqfuse.comm.plans.geometry import Geometry
from seqfuse.comm.plans.halo import HaloPlan
from seqfuse.comm.plans.heads import HeadsPlan
from seqfuse.comm.plans.plan import Plan
from seqfuse.comm.plans.ring import RingPlan
from seqfuse.comm.plans.windows import WindowsPlan
from seqfuse.layout.cache import cached

# Among plans that cost the same, `auto` takes the first.
KINDS: dict[str, type[Plan]] = {
    "windows": WindowsPlan,
    "heads": HeadsPlan,
    "ring": RingPlan,
    "halo": HaloPlan,
}


def kind_of(strategy: str, ranks: int) -> type[Plan]:
    """The kind of plan for any strategy but `auto`. A hybrid with a ring of one is `heads`."""
    if strategy in KINDS:
        return KINDS[strategy]
    return HeadsPlan if ulysses_degree(strategy, ranks) == ranks else RingPlan


def certain_kind(
    strategy: str, local: bool, key_heads: int, ranks: int, features: frozenset[str]
) -> type[Plan] | None:
    """The kind of plan that a call will get whatever its lengths, or None if they decide it.

    `local` says that a query sees only keys around it.
    """
    if strategy != "auto":
        return kind_of(strategy, ranks)
    undisputed = not local and key_heads % ranks == 0 and features <= HeadsPlan.features
    return HeadsPlan if undisputed else None


def may_ring(geometry: Geometry, strategy: str) -> bool:
    """Whether the call could get a ring, or a hybrid with one."""
    if strategy == "auto":
        return bool(RingPlan.candidates(geometry))
    return kind_of(strategy, geometry.ranks) is RingPlan


def plan_for(
    geometry: Geometry,
    strategy: str,
    chunks: int | None,
    link: Link,
    features: frozenset[str] = frozenset(),
) -> Plan:
    """The plan of a call that uses `features`. Raises if the strategy lacks one of them."""
    kinds = list(KINDS.values()) if strategy == "auto" else [kind_of(strategy, geometry.ranks)]
    able = tuple(kind for kind in kinds if features <= kind.features)
    if not able:
        missing = min((features - kind.features for kind in kinds), key=len)
        raise ValueError(f"the strategy {strategy!r} does not take {', '.join(sorted(missing))}")
    return _plan(geometry, strategy, chunks, link, able)


@cached
def _plan(
    geometry: Geometry, strategy: str, chunks: int | None, link: Link, kinds: tuple[type[Plan], ...]
) -> Plan:
    name = choose(geometry, chunks, link, kinds) if strategy == "auto" else strategy
    return make_plan(geometry, name, chunks, link)


def make_plan(geometry: Geometry, strategy: str, chunks: int | None, link: Link) -> Plan:
    """A new plan. It is not cached, so one that is only weighed does not push out one that runs."""
    return kind_of(strategy, geometry.ranks).make(geometry, strategy, chunks, link)


def candidates(geometry: Geometry, kinds: Iterable[type[Plan]]) -> list[str]:
    """The strategies that `auto` weighs. If none of `kinds` offers itself, all of them."""
    offered = [name for kind in kinds for name in kind.candidates(geometry)]
    return offered or [name for name, kind in KINDS.items() if kind in kinds]


def choose(
    geometry: Geometry,
    chunks: int | None,
    link: Link,
    kinds: Iterable[type[Plan]] = KINDS.values(),
) -> str:
    """The `cheapest` of the `candidates`."""
    names = candidates(geometry, kinds)
    if len(names) == 1:
        return names[0]
    return cheapest({name: cost(make_plan(geometry, name, chunks, link), link) for name in names})
