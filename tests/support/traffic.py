"""Counts what a rank sends."""

import contextlib
from unittest import mock

import torch.distributed as dist


@contextlib.contextmanager
def traffic():
    """Yields a list that gets, for each all-to-all, the elements that go to other ranks."""
    sent, real = [], dist.all_to_all_single

    def counting(output, source, receive_counts, send_counts, group, **options):
        sent.append(sum(send_counts) - send_counts[group.rank()])
        return real(output, source, receive_counts, send_counts, group, **options)

    with mock.patch.object(dist, "all_to_all_single", counting):
        yield sent
