"""The size exchange, which also makes sure that all ranks go on, or all raise.

A rank that raised alone would leave the others waiting. So one with bad arguments still takes
part, and every rank sends a digest of its call. Only if digests differ do the texts travel.

All of it happens on the host, so it never waits for a GPU: over the group's CPU backend if it has
one, as "cpu:gloo,cuda:nccl" does, and otherwise through its store.
"""

import collections
import contextlib
import hashlib
import json
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence

import torch
import torch.distributed as dist

from seqfuse.comm.group import by_name
from seqfuse.comm.in_step import in_step
from seqfuse.comm.links import link_setting
from seqfuse.comm.mailbox import Mailbox
from seqfuse.core.torch_internals import outside_modes

SIZES = 3  # every rank sends this many, whatever it called, so that the messages match
# Whether calls that were given their sizes, and so need no exchange, are compared all the same.
DEBUG = os.environ.get("SEQFUSE_DEBUG", "") not in ("", "0")

_mailboxes: weakref.WeakKeyDictionary[dist.ProcessGroup, Mailbox] = weakref.WeakKeyDictionary()
_exchanges: collections.Counter[str] = collections.Counter()  # so far, by the group's name
_agreed: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()


def exchange_sizes(
    group_name: str, sizes: Sequence[int], call: Mapping[str, object]
) -> list[tuple[int, ...]]:
    """Return, for each of this rank's `sizes`, its value on every rank.

    Raises on every rank if one of them failed, or if an entry of `call` differs between them.
    """
    call = {**call, "SEQFUSE_LINK": link_setting()}  # it decides plans and chunks
    everyone, calls = _exchange(group_name, sizes, {k: str(v) for k, v in call.items()})
    for rank, other in enumerate(calls):
        if "failed" in other:
            kind = TypeError if other["kind"] == "TypeError" else ValueError
            raise kind(f"on rank {rank}: {other['failed']}")
    for rank, other in enumerate(calls):
        for name in (*calls[0], *other):
            if other.get(name) != calls[0].get(name):
                raise ValueError(
                    f"ranks disagree on {name}: rank 0 has {calls[0].get(name)}, "
                    f"rank {rank} has {other.get(name)}"
                )
    return [tuple(row[i] for row in everyone) for i in range(len(sizes))]


def agree_once(layer: torch.nn.Module, group_name: str, settings: Mapping[str, object]) -> None:
    """Compare a layer's `settings` among the ranks, on its first eager call.

    It is for a layer whose calls need no exchange of their own.
    """
    if torch.compiler.is_compiling() or layer in _agreed:
        return
    group = by_name(group_name)
    if group.size() > 1 and dist.get_backend(group) != "fake":
        with outside_modes():  # a tracer or a checkpoint must not record it
            exchange_sizes(group_name, (), settings)
    _agreed.add(layer)


def peers_of(group_name: str | None, sizes: object) -> str | None:
    """The group, if its ranks make an exchange in a call that was given these `sizes`."""
    return group_name if sizes is None or DEBUG else None


def raising_together(group_name: str | None) -> contextlib.AbstractContextManager[None]:
    """A block in which an error is raised on every rank. It must lead up to `exchange_sizes`.

    The failing rank takes part in the exchange that the others are waiting in, and sends the error
    in place of its sizes. Once the block has made an exchange, the others no longer wait and
    nothing more is sent. So blocks may nest, and may contain the exchange.

    Args:
        group_name: None if no exchange follows.
    """
    if group_name is None or torch.compiler.is_compiling():
        return contextlib.nullcontext()
    return _telling_the_peers(group_name)


@contextlib.contextmanager
def _telling_the_peers(group_name: str) -> Iterator[None]:
    before = _exchanges[group_name]
    try:
        yield
    except Exception as error:  # a hook or a parametrization may raise anything
        if dist.is_initialized() and _exchanges[group_name] == before:
            _exchange(group_name, (), {"failed": str(error), "kind": type(error).__name__})
        raise


def shape_around(shape: Sequence[int], dim: int) -> str:
    """A shard's shape without its own length, which may differ between ranks: `[2, *, 64]`."""
    return "[" + ", ".join("*" if axis == dim else str(n) for axis, n in enumerate(shape)) + "]"


def _exchange(
    group_name: str, sizes: Sequence[int], call: dict[str, str]
) -> tuple[list[list[int]], list[dict[str, str]]]:
    """Every rank's sizes and, if they are not all the same, every rank's call."""
    group = by_name(group_name)
    _exchanges[group_name] += 1
    ranks, text = group.size(), json.dumps(call).encode()
    digest = int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), signed=True)
    header = [*sizes, *[0] * (SIZES - len(sizes)), digest, len(text)]
    with in_step(group_name):
        flat = _from_everyone(group, header, [len(header)] * ranks)
    headers = [flat[rank * len(header) : (rank + 1) * len(header)] for rank in range(ranks)]
    if all(other[SIZES] == digest for other in headers):
        return headers, []
    lengths = [other[SIZES + 1] for other in headers]
    with in_step(group_name):
        texts = iter(_from_everyone(group, list(text), lengths))
    return headers, [json.loads(bytes(next(texts) for _ in range(n))) for n in lengths]


def _from_everyone(group: dist.ProcessGroup, values: list[int], counts: list[int]) -> list[int]:
    """Every rank's `values`, one after another. They never pass through a GPU."""
    if "cpu:" not in dist.get_backend_config(group):
        if group not in _mailboxes:
            _mailboxes[group] = Mailbox(group)
        texts = _mailboxes[group].exchange(json.dumps(values))
        return [value for text in texts for value in json.loads(text)]
    sent = torch.tensor(values * len(counts), dtype=torch.int64, device="cpu")
    received = sent.new_empty(sum(counts))
    dist.all_to_all_single(received, sent, counts, [len(values)] * len(counts), group)
    return received.tolist()
