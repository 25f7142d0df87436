import random

import pytest
import torch

from seqfuse.comm.plan import heads_on_rank, plan_heads
from seqfuse.comm.wire import Route, Wire


@pytest.mark.parametrize("seed", range(40))
def test_every_head_has_one_owner_and_sends_match_receives(seed):
    rng = random.Random(seed)
    heads, ranks, depth = rng.randint(1, 48), rng.choice([2, 3, 8, 64]), rng.randint(1, 9)
    chunks = plan_heads(heads, ranks, depth)
    assert len(chunks) == min(depth, -(-heads // ranks))
    owned = [[range(heads)[chunk.heads_of(r)] for r in range(ranks)] for chunk in chunks]
    assert [head for chunk in owned for share in chunk for head in share] == list(range(heads))

    tokens = tuple(rng.choice([0, 1, 5, 2**30]) for _ in range(ranks))  # counts pass 2³¹
    wires = []
    for rank in range(ranks):
        own = heads_on_rank(heads, rank, ranks)
        assert own == sum(len(chunk[rank]) for chunk in owned)
        storage = torch.empty(sum(tokens) * 2 * 3 * own * 8, device="meta")
        wires.append(Wire(Route(chunks, rank, 2, tokens), 3, 8, storage))
    for chunk in range(len(chunks)):
        assert len(chunks[chunk].blocks) <= 2
        exchanges = [wire.to_heads(chunk) for wire in wires]
        for rank, exchange in enumerate(exchanges):
            assert exchange.receive_counts == [other.send_counts[rank] for other in exchanges]
            assert sum(exchange.send_counts) == exchange.send.numel()
            assert sum(exchange.receive_counts) == exchange.receive.numel()
