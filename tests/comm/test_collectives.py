import copy
import dataclasses

import pytest
import torch
import torch.distributed as dist

import seqfuse
from tests.support import DEVICE
from tests.support.ranks import on_ranks


def round_trip(length, dim, sizes):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    x = torch.randn(2, length, 3).movedim(1, dim).to(DEVICE).requires_grad_()
    cut = sizes or [len(piece) for piece in torch.empty(length).chunk(ranks)] + [0] * ranks
    own = dim, sum(cut[:rank]), cut[rank]
    shard = seqfuse.split(x, dim, sizes=sizes)
    assert torch.equal(shard, x.narrow(*own))
    shard.retain_grad()
    whole = seqfuse.gather(shard, dim, sizes=sizes)
    assert torch.equal(whole, x)

    weights = torch.randn(ranks, *x.shape).to(DEVICE)  # each rank has a loss of its own
    whole.mul_(weights[rank]).sum().backward()
    torch.testing.assert_close(shard.grad, weights.sum(0).narrow(*own))
    torch.testing.assert_close(x.grad, weights.mean(0))


@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize(("length", "sizes"), [(8, None), (5, None), (1, None), (6, (0, 4, 0, 2))])
def test_split_and_gather(length, dim, sizes):
    on_ranks(4, round_trip, length, dim, sizes)


def refusals():
    x, rank = torch.ones(4, 3, device=DEVICE), dist.get_rank()
    for name, call in [
        ("sizes", lambda: seqfuse.split(x, 0, sizes=(1, 2))),
        ("sizes", lambda: seqfuse.split(x, 0, sizes=(4,))),
        ("sizes", lambda: seqfuse.gather(x, 0, sizes=(3, 3))),
        ("dim", lambda: seqfuse.split(x, 2)),
        ("dim", lambda: seqfuse.gather(x, 2 * rank)),
        ("disagree on dim", lambda: seqfuse.gather(x, rank)),
        ("disagree on the shape", lambda: seqfuse.gather(x[:, rank:], 0)),
        ("disagree on the dtype", lambda: seqfuse.gather(x.double() if rank else x, 0)),
    ]:
        with pytest.raises(ValueError, match=name):
            call()


def test_refusals():
    on_ranks(2, refusals)


def copies():
    parallel = seqfuse.SequenceParallel(dist.group.WORLD)
    layer = seqfuse.nn.SelfAttention(8, 2, parallel=parallel, device=DEVICE)
    x = torch.randn(1, 3, 8).to(DEVICE)
    assert torch.equal(copy.deepcopy(layer)(x), layer(x))
    with pytest.raises(dataclasses.FrozenInstanceError):
        parallel.dim = 2


def test_sequence_parallel_is_immutable_and_survives_deepcopy():
    on_ranks(2, copies)
