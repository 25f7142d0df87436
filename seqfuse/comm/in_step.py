"""Keeps a rank from communicating once it is out of step with its group.

A backend pairs messages by their order alone. A rank that left a call halfway would pair its next
messages with those that the others still send for that call, and both sides would get wrong
numbers without an error. Nothing can tell it where they are, so it must stay silent.
"""

import contextlib
import weakref
from collections.abc import Iterator

import torch.distributed as dist

from seqfuse.comm.group import by_name

_failures: weakref.WeakKeyDictionary[dist.ProcessGroup, str] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def in_step(group_name: str | None, shared: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """A block that the other ranks count on. If it fails, every later such block is refused.

    Args:
        group_name: None if there are no other ranks.
        shared: errors that every rank raises alike, at the same point.
    """
    if group_name is None:
        yield
        return
    group = by_name(group_name)
    if group in _failures:
        raise RuntimeError(
            f"rank {group.rank()} is out of step with its process group, since an earlier call "
            f"failed halfway ({_failures[group]}). Further calls would mix their messages with "
            "that call's: restart, or make a new group on all ranks"
        )
    try:
        yield
    except shared:
        raise
    except BaseException as error:  # an interrupt leaves a call halfway too
        if group.size() > 1:
            _failures.setdefault(group, f"{type(error).__name__}: {error}")
        raise
