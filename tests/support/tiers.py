"""Which run a test belongs to. A marker is the only way to say so, and `-m` the way to choose.

| Marker | Run by |
|---|---|
| none | `make test` |
| `more` | `make test-more`, in every CI run |
| `slow` | `make test-slow`; CI runs a sample that changes with each commit |

`more(except_for=n)` leaves a seeded choice of n of the test's cases unmarked, and so does `slow`.
A test may have both: `slow` chooses first, and `more` chooses among the cases that it left.
"""

import random
from collections import defaultdict


def settle(items):
    """Take each marker off the cases that it excepts, so that every case is in one tier."""
    for tier in ("slow", "more"):
        cases = defaultdict(list)
        for item in items:
            markers = [marker for marker in item.own_markers if marker.name == tier]
            if tier == "more" and item.get_closest_marker("slow"):
                _unmark(item, tier)
            elif len(markers) == 1 and "except_for" in markers[0].kwargs:
                cases[item.nodeid.partition("[")[0], markers[0].kwargs["except_for"]].append(item)
        for (name, count), group in cases.items():
            for item in random.Random(name).sample(group, min(count, len(group))):
                _unmark(item, tier)


def sample(items, count, seed):
    """`count` of `items`, in their order."""
    chosen = set(random.Random(seed).sample(range(len(items)), min(count, len(items))))
    return [item for index, item in enumerate(items) if index in chosen]


def _unmark(item, tier):
    item.own_markers[:] = [marker for marker in item.own_markers if marker.name != tier]
