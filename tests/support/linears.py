"""A column-row pair of sharded linears, and its comparison with `nn.Linear`."""

import copy
import random
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from seqfuse.layout.shards import chunk_sizes
from seqfuse.nn import ColumnParallelLinear, RowParallelLinear
from seqfuse.tensor_parallel import collective_matmul


def own(x, dim, sizes=None):
    if dim is None:
        return x
    return x.split(sizes or chunk_sizes(x.shape[dim], dist.get_world_size()), dim)[dist.get_rank()]


class Pair(nn.Module):
    def __init__(self, dense, whole=False, ring=False, **options):
        super().__init__()
        dense = copy.deepcopy(dense)
        self.column = ColumnParallelLinear.from_linear(dense[0], gather_output=whole, **options)
        self.row = RowParallelLinear.from_linear(dense[2], split_input=whole, **options)
        self.column.ring = self.row.ring = ring

    def forward(self, x, sizes=None):
        return self.row(self.column(x, shard_sizes=sizes).tanh(), shard_sizes=sizes)


def mlp(bias=True, dtype=torch.float64):
    return nn.Sequential(nn.Linear(5, 12, bias), nn.Tanh(), nn.Linear(12, 7, bias)).to(dtype)


def check(dense, pair, shape, dim, sizes=None, call=None, input_grad=True, **tolerances):
    dense.zero_grad(), pair.zero_grad()
    x = torch.randn(*shape, 5).to(dense[0].weight).requires_grad_()
    expected = dense(x)
    dy = torch.randn_like(expected)
    expected.backward(dy)
    shard = own(x, dim, sizes).detach().requires_grad_(input_grad)
    y = (pair if call is None else call)(shard, sizes)
    assert y.is_contiguous() and (y._base is None or dist.get_world_size() == 1)
    y.backward(own(dy, dim, sizes))
    got, wanted = [y], [own(expected, dim, sizes)]
    if input_grad:
        got.append(shard.grad), wanted.append(own(x.grad, dim, sizes))
    axes = [0, 0, 1, None] if dense[0].bias is not None else [0, 1]
    for ours, theirs, axis in zip(pair.parameters(), dense.parameters(), axes, strict=True):
        if ours.requires_grad:
            got.append(ours.grad), wanted.append(own(theirs.grad, axis))
    assert_close(got, wanted, **tolerances)


def random_cases(count):
    draw, ranks = random.Random(0), dist.get_world_size()
    for _ in range(count):
        shape = [draw.choice([0, 1, 2, 3, 5, 7, 7]) for _ in range(draw.randint(1, 3))]
        dim = draw.choice([None, *range(len(shape)), -2])
        sizes = None
        if dim is not None and draw.random() < 0.4:
            sizes = [draw.randrange(4) for _ in range(ranks)]
            shape[dim % (len(shape) + 1)] = sum(sizes)
        dense, chunks = mlp(draw.random() < 0.7), draw.choice([None, 1, 2, 5])
        pair = Pair(
            dense, draw.random() < 0.3, draw.random() < 0.3, sequence_dim=dim, chunks=chunks
        )
        for parameter in list(pair.parameters())[:-1]:
            parameter.requires_grad_(draw.random() < 0.8)
        with mock.patch.object(collective_matmul, "LONG_RUN", draw.choice([2, 256])):
            check(dense, pair, shape, dim, sizes, None, draw.random() < 0.8, rtol=0, atol=1e-12)
