"""How the executor moves a ring's step. gloo carries the messages that NCCL would get."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import seqfuse
from seqfuse.comm.executor import Exchange, Runtime
from tests.support.cases import Case
from tests.support.ranks import on_ranks

as_nccl = mock.patch.object(dist, "get_backend_config", lambda group: "cuda:nccl")


@as_nccl
def ring_steps(strategy, team):
    rank, sizes = dist.get_rank(), (3, 0, 2, 4)
    q = Case(()).random(1, sizes[rank], 2, 8).cpu().requires_grad_()
    parallel = seqfuse.SequenceParallel(strategy=strategy)
    with (
        mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as batch,
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as to_all,
    ):
        seqfuse.attention(q, q, q, parallel=parallel, shard_sizes=sizes).sum().backward()
    assert to_all.call_count == (0 if team == 1 else 8)  # q, k, v and the output, both ways
    assert batch.call_count == 3 * (4 // team - 1)  # keys twice, and their gradients
    for call in batch.call_args_list:
        send, receive = call.args[0]
        assert (send.op, receive.op) == (dist.isend, dist.irecv)
        assert (send.peer + receive.peer - 2 * rank) % 4 == 0 == (send.peer - rank) % team


@pytest.mark.parametrize(("strategy", "team"), [("ring", 1), ("heads2xring2", 2)])
def test_a_step_of_a_ring_has_one_peer_each_way(strategy, team):
    on_ranks(4, ring_steps, strategy, team)


@as_nccl
def shifts_in_a_subgroup(members):
    group = dist.new_group(members)
    if dist.get_rank() in members:
        rank, ranks = group.rank(), group.size()
        shifts = []
        for by in (1, -1, 1):  # all in flight at once; rank r sends r elements, so one sends none
            send = torch.full((rank,), 10.0 * len(shifts) + rank)
            shifts.append(Exchange.shift(send, torch.empty((rank - by) % ranks), rank, ranks, by))
        for pending in [Runtime(group).start(shift) for shift in shifts]:
            pending.wait()
        for number, shift in enumerate(shifts):
            source = len(shift.receive)
            assert shift.receive.tolist() == [10 * number + source] * source
    dist.barrier()


@pytest.mark.parametrize("members", [[1, 3], [0, 2, 3]], ids=["one peer", "two peers"])
def test_peers_are_ranks_of_the_group(members):
    on_ranks(4, shifts_in_a_subgroup, members)


@pytest.mark.parametrize(
    ("backends", "called"),
    [
        ("cpu:gloo,cuda:gloo", "all_to_all_single"),
        ("cpu:gloo,cuda:nccl", "batch_isend_irecv"),
        ("cuda:nccl", "batch_isend_irecv"),
    ],
)
def test_only_gloo_gets_a_step_as_an_all_to_all(backends, called):
    on_gpu = mock.Mock(device=torch.device("cuda", 0))
    names = dict.fromkeys(["all_to_all_single", "batch_isend_irecv", "P2POp"], mock.DEFAULT)
    with mock.patch.multiple(dist, **names, get_backend_config=lambda _: backends) as calls:
        Runtime(mock.Mock()).start(Exchange(on_gpu, on_gpu, [0, 1], [0, 1], (1, 1)))
    assert {name for name, call in calls.items() if call.called} - {"P2POp"} == {called}
