"""ColossalAI's 1D linears and `WeightGradStore`."""

import copy
import itertools
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from seqfuse.compat.colossalai import (
    LazyInitContext,
    Linear1D_Col,
    Linear1D_Row,
    LinearWithGradAccum,
    WeightGradStore,
    is_distributed_tensor,
)
from seqfuse.zero_bubble.layer_gradients import weight_gradient
from tests.support.linears import own
from tests.support.ranks import on_ranks


def converted(kind, features, lazy, *group, **options):
    dense = nn.Linear(*features)
    with LazyInitContext() if lazy else nullcontext():
        native = nn.Linear(*features)
    layer = kind.from_native_module(native, *group, **options)
    assert layer.weight is native.weight and layer.bias is native.bias
    layer.load_state_dict(dense.state_dict())
    dense.load_state_dict(layer.state_dict())
    return dense, layer


def compare(pairs, input_dim, output_dim, zbv):
    """`pairs` are (dense layer, ours, the sharded axis of the weight)."""
    dense, ours, axes = zip(*pairs, strict=True)
    x = torch.rand(2, 4, 32, requires_grad=True)
    shard = own(x, input_dim).detach().requires_grad_()
    expected, y = nn.Sequential(*dense)(x), nn.Sequential(*ours)(shard)
    assert_close(y, own(expected, output_dim))
    expected.sum().backward(), y.sum().backward()
    assert all((layer.weight.grad is None) == zbv for layer in ours)
    assert_close(shard.grad, own(x.grad, input_dim))
    for theirs, layer, axis in pairs:
        assert_close(layer.bias.grad, own(theirs.bias.grad, 0 if axis == 0 else None))
    WeightGradStore.flush(0), WeightGradStore.pop(0)
    for theirs, layer, axis in zip(dense, ours, axes, strict=True):
        assert_close(layer.weight.grad, own(theirs.weight.grad, axis))


def acceptance(mode, dim):
    for lazy, zbv in itertools.product([False, True], repeat=2):
        options = {"seq_parallel_mode": mode, "seq_parallel_dim": dim, "use_zbv": zbv}
        sharded = dim if mode in ("split_gather", "ring") else None
        column = converted(
            Linear1D_Col, (32, 128), lazy, None, gather_output=True, overlap=True, **options
        )
        row = converted(Linear1D_Row, (32, 128), lazy, [None], parallel_input=False, **options)
        parameters = [*column[1].parameters(), *row[1].parameters()]
        assert [p.shape for p in parameters] == [(64, 32), (64,), (128, 16), (128,)]
        assert [is_distributed_tensor(p) for p in parameters] == [True, True, True, False]
        compare([(*column, 0)], sharded, None, zbv)
        compare([(*row, 1)], None, sharded, zbv)
        column = converted(Linear1D_Col, (32, 128), lazy, dist.group.WORLD, **options)
        row = converted(Linear1D_Row, (128, 32), lazy, None, stream_chunk_num=2, **options)
        compare([(*column, 0), (*row, 1)], sharded, sharded, zbv)
        whole = converted(LinearWithGradAccum, (32, 128), lazy, use_zbv=zbv, parallel_input=False)
        compare([(*whole, None)], None, None, zbv)
    return torch.get_rng_state().tolist()


@pytest.mark.parametrize(
    ("mode", "dim"), [(None, 1), ("split_gather", 1), ("ring", 1), ("ring", 0), ("all_to_all", 1)]
)
def test_acceptance(mode, dim):
    first, second = on_ranks(2, acceptance, mode, dim)
    assert first == second


def returned_bias():
    x = torch.rand(2, 4, 32)
    for mode in (None, "split_gather"):
        options, dim = {"skip_bias_add": True, "seq_parallel_mode": mode}, mode and 1
        dense, column = converted(Linear1D_Col, (32, 6), False, None, **options)
        y, bias = column(own(x, dim))
        assert bias is column.bias
        assert_close(y + bias, own(dense(x), 2))
        dense, row = converted(Linear1D_Row, (32, 6), True, None, **options)
        dense(x).square().sum().backward()
        for layer in (copy.deepcopy(row), row):
            for _ in range(2):
                y, bias = layer(own(x, 2))
                (y + bias).square().sum().backward()
            assert bias is layer.bias
            assert_close(bias.grad, 2 * dense.bias.grad)
        row.skip_bias_add, row.bias.grad = False, None
        row(own(x, 2)).square().sum().backward()
        assert_close(row.bias.grad, dense.bias.grad)


def test_a_returned_bias_gets_its_whole_gradient():
    on_ranks(2, returned_bias)


def arguments():
    def fill(tensor, fan_in, fan_out=0):
        tensor.fill_(fan_in + fan_out)

    layer = Linear1D_Row(4, 6, True, torch.float64, weight_initializer=fill, bias_initializer=fill)
    assert layer.weight.unique().tolist() == [10] and layer.bias.unique().tolist() == [4]
    assert layer.weight.dtype == torch.float64 and layer.process_group is dist.group.WORLD
    narrow, dense, odd = nn.Linear(4, 1), nn.Linear(4, 6), nn.Linear(3, 3)
    assert Linear1D_Col.from_native_module(narrow, None) is narrow
    before = copy.deepcopy(dense.state_dict())
    for kind, (module, group, options, message) in itertools.product(
        (Linear1D_Col, Linear1D_Row),
        [
            (odd, None, {}, "features = 3 must be divisible"),
            (dense, [None, None], {}, "process_group"),
            (dense, None, {"fp8_communication": True}, "fp8_communication"),
            (dense, None, {"seq_parallel_mode": "spiral"}, "seq_parallel_mode"),
            (nn.Linear(4, 4, False), None, {"skip_bias_add": True}, "skip_bias_add"),
        ],
    ):
        with pytest.raises(ValueError, match=message):
            kind.from_native_module(module, group, **options)
    with pytest.raises(ValueError, match=r"bias must have shape \(6,\)"):
        Linear1D_Col(4, 6, weight=dense.weight, bias_=odd.bias)
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        Linear1D_Col.from_native_module(dense, None, device="meta")
    assert_close(dense.state_dict(), before)
    with pytest.raises(ValueError, match=r"length 3 .* not divisible"):
        Linear1D_Row(4, 4, seq_parallel_mode="ring")(torch.ones(1, 3, 2))
    with LazyInitContext():
        lazy = Linear1D_Row(4, 4)
    with pytest.raises(RuntimeError, match="materialize first"):
        lazy(torch.ones(1, 2))


def test_arguments():
    on_ranks(2, arguments)
    dense = nn.Linear(4, 4)
    with pytest.raises(ValueError, match="no process group"):
        Linear1D_Col.from_native_module(dense, None)
    assert dense.weight.shape == (4, 4)


def test_the_store_keeps_a_queue_per_chunk_and_adds():
    weight, x = nn.Parameter(torch.zeros(1, 1)), torch.ones(2, 1, 1)
    for chunk, value in ((0, 1), (1, 10), (0, 100)):
        WeightGradStore.put(x, x * value, weight, weight_gradient)
        WeightGradStore.flush(chunk)
    WeightGradStore.flush(1)
    for chunk, total in ((0, 2), (1, 22), (1, 22), (0, 222)):
        WeightGradStore.pop(chunk)
        assert weight.grad.item() == total
    with pytest.raises(RuntimeError, match="chunk 0 is empty"):
        WeightGradStore.pop()
    with pytest.raises(ValueError, match=r"weight \(1, 1\)"):
        WeightGradStore.put(x, torch.ones(2, 3), weight, weight_gradient)
    WeightGradStore.put(x, x, weight, weight_gradient)
    WeightGradStore.flush(), x.zero_()
    with pytest.raises(RuntimeError, match="changed in place"):
        WeightGradStore.pop()
    WeightGradStore.put(x + 1, x + 1, weight, weight_gradient)
    WeightGradStore.clear(), WeightGradStore.flush(), WeightGradStore.pop()
    assert weight.grad.item() == 222


@pytest.mark.parametrize("how", ["autocast", "compile"])
def test_deferred_gradients_under(how):
    dense, layer = converted(LinearWithGradAccum, (8, 8), False, use_zbv=True)
    call = torch.compile(layer, backend="aot_eager") if how == "compile" else layer
    for _ in range(2):
        x = torch.randn(3, 8)
        with torch.autocast("cpu", torch.bfloat16, enabled=how == "autocast"):
            losses = [dense(x).sum(), call(x).sum()]
        torch.autograd.backward(losses)
    assert layer.weight.grad is None
    WeightGradStore.flush(), WeightGradStore.pop()
    assert_close(layer.weight.grad, dense.weight.grad)
