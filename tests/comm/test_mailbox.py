"""The size exchange through a store, on a real TCPStore as under torchrun."""

import datetime
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch.distributed as dist

from seqfuse.comm.agreement import exchange_sizes
from seqfuse.comm.mailbox import Mailbox
from tests.support.ranks import on_ranks


@pytest.fixture
def server():
    with mock.patch.object(dist, "get_global_rank", lambda group, rank: group.members[rank]):
        yield dist.TCPStore("127.0.0.1", 0, is_master=True)


def mailbox(server, members, rank, seconds=60):
    """Every group has the name "0". Also returns the store, which counts its calls."""
    client = dist.TCPStore("127.0.0.1", server.port, timeout=datetime.timedelta(seconds=seconds))
    store = mock.Mock(wraps=dist.PrefixStore("0/", client))
    group = SimpleNamespace(members=members, rank=lambda: rank, size=lambda: len(members))
    group.get_group_store = lambda: store
    return Mailbox(group), store


def test_groups_that_share_a_name_and_groups_that_are_made_anew(server):
    def live(members, rank):
        for life, rounds in enumerate((1, 1, 20)):
            box, store = mailbox(server, members, rank)
            for number in range(rounds):
                texts = box.exchange(f"{life} {number} {members[rank]}")
                assert texts == [f"{life} {number} {other}".encode() for other in members]
        return len(store.method_calls)

    before = server.num_keys()
    jobs = [(members, rank) for members in ((0, 2, 4), (1, 3, 5)) for rank in range(3)]
    with ThreadPoolExecutor(len(jobs)) as threads:
        assert list(threads.map(live, *zip(*jobs, strict=True))) == [3 * 20] * 6
    assert server.num_keys() - before == 6 * (1 + 3)  # a rank's count, and a last key per life


def test_a_missing_rank_is_a_timeout(server):
    with pytest.raises(dist.DistStoreError, match="timeout"):
        mailbox(server, (0, 1), 0, seconds=0.3)[0].exchange("alone")


def in_subgroups():
    rank = dist.get_rank()
    with (
        mock.patch.object(dist, "get_backend_config", lambda group: "cuda:nccl"),
        mock.patch.object(dist, "all_to_all_single", side_effect=AssertionError),
    ):
        for step in range(2):
            own = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])[0]
            sizes = exchange_sizes(own.group_name, [rank, step], {})
            assert sizes == [(rank % 2, rank % 2 + 2), (step, step)]
            assert exchange_sizes("", [rank], {}) == [(0, 1, 2, 3)]
            dist.destroy_process_group(own)


def test_subgroups_beside_the_world():
    on_ranks(4, in_subgroups)
