"""Counts what a rank sends."""

import contextlib
from unittest import mock

import torch.distributed as dist


@contextlib.contextmanager
def exchanges(note):
    """Calls `note(group, counts)` for each exchange, with the elements that go to each rank."""
    all_to_all, batch = dist.all_to_all_single, dist.batch_isend_irecv

    def to_all(receive, send, receive_counts, send_counts, group, **options):
        note(group, list(send_counts))
        return all_to_all(receive, send, receive_counts, send_counts, group, **options)

    def to_peers(operations):
        group = operations[0].group
        sent = {
            each.group_peer: each.tensor.numel() for each in operations if each.op is dist.isend
        }
        note(group, [sent.get(rank, 0) for rank in range(group.size())])
        return batch(operations)

    with mock.patch.multiple(dist, all_to_all_single=to_all, batch_isend_irecv=to_peers):
        yield


@contextlib.contextmanager
def traffic():
    """Yields a list that gets, for each exchange, the elements that go to other ranks."""
    sent = []
    with exchanges(lambda group, counts: sent.append(sum(counts) - counts[group.rank()])):
        yield sent
