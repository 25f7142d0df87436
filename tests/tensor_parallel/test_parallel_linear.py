"""The column and row layers against `nn.Linear`, on real ranks."""

import copy
import itertools
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import seqfuse
from seqfuse.comm import executor
from seqfuse.comm.executor import Compute, Start, Wait
from seqfuse.compat.colossalai import is_distributed_tensor
from seqfuse.nn import ColumnParallelLinear, RowParallelLinear
from seqfuse.tensor_parallel import collective_matmul, linear_op
from tests.support.counting import counted
from tests.support.linears import Pair, check, mlp, own, random_cases
from tests.support.ranks import on_ranks
from tests.support.schedules import REAL_RUN, Late, running


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.slow), 2, 3, 4])
def test_random_cases(ranks):
    on_ranks(ranks, random_cases, 40)


def schedules():
    def late(steps, group):
        REAL_RUN(steps, Late(group))

    for dim, chunks, ring in [(None, 3, False), (1, 3, False), (1, 1, False), (1, None, True)]:
        dense = mlp()
        pair = Pair(dense, ring=ring, sequence_dim=dim, chunks=chunks)
        with running(late) as waits:
            check(dense, pair, (2, 9), dim)
        assert len(waits) >= 4
        for index in range(len(waits)):
            with running(late, index), pytest.raises(AssertionError, match="not close"):
                check(dense, pair, (2, 9), dim)


def test_every_wait_is_there_and_needed():
    on_ranks(3, schedules)


def overlap():
    def hidden_by(steps):
        """For each exchange, the compute between its start and its wait."""
        waits = {step.exchange: i for i, step in enumerate(steps) if isinstance(step, Wait)}
        starts = [(i, step) for i, step in enumerate(steps) if isinstance(step, Start)]
        between = [steps[i : waits[step.exchange]] for i, step in starts]
        return [{s.name for s in span if isinstance(s, Compute)} - {"copy"} for span in between]

    for dim, chunks in itertools.product([None, 1], [None, 1, 3]):
        pair, lists = Pair(mlp(), sequence_dim=dim, chunks=chunks), []

        def run(steps, runtime, lists=lists):
            lists.append(hidden_by(steps))
            REAL_RUN(steps, runtime)

        with mock.patch.object(executor, "run", run):
            pair(torch.ones(1, 6, 5, dtype=torch.float64, requires_grad=True)).sum().backward()
        assert len(lists) == (2 if dim is None else 4)
        if chunks == 1:
            assert not any(names for spans in lists for names in spans)
            continue
        assert any("meanwhile" in names for names in lists[-1])  # the weight's gradient hides dx
        if dim is not None:
            assert all("own matmul" in names for spans in lists for names in spans)
        elif chunks:
            assert "matmul" in lists[0][0]


def test_matmuls_lie_between_starts_and_waits_unless_there_is_one_chunk():
    on_ranks(2, overlap)


def traffic():
    rank, x = dist.get_rank(), torch.ones(2, 3, 5, dtype=torch.float64, requires_grad=True)
    for ring in (False, True):
        pair = Pair(mlp(), ring=ring, sequence_dim=1, chunks=2)
        with counted() as forward:
            y = pair(x, (3,) * 4)
        with counted() as backward:
            y.sum().backward()
        assert forward.totals[3] == backward.totals[3] == 3 * 6 * (5 + 7)
        assert backward.flops == 2 * forward.flops == 2 * 2 * 24 * 3 * (5 + 7)
    to_next = [[n * (other == (rank + 1) % 4) for other in range(4)] for n in (30, 42)]
    assert forward.sent == [to_next[0]] * 3 + [to_next[1]] * 3


def test_each_shard_travels_once_and_a_ring_only_to_the_next_rank():
    on_ranks(4, traffic)


def kept():
    pair, x = Pair(mlp(), sequence_dim=1), torch.ones(2, 3, 5, dtype=torch.float64)
    gather, shapes = collective_matmul.CollectiveMatmul.gather_matmul, []

    def watched(self, x, layer, rows, whole, y):
        shapes.append(None if whole is None else tuple(whole.shape))
        gather(self, x, layer, rows, whole, y)

    with mock.patch.object(collective_matmul.CollectiveMatmul, "gather_matmul", watched):
        pair(x).sum().backward()
        with torch.no_grad():
            pair(x)
        pair.requires_grad_(False)(x.requires_grad_()).sum().backward()
    assert shapes == [(2, 6, 5), (2, 6, 7), None, None, None]


def test_a_gathered_tensor_is_assembled_only_for_a_parameters_gradient():
    on_ranks(2, kept)


def compiled(backend, dim):
    dense = mlp(dtype=torch.float32)
    torch.compiler.reset()
    pair, counter = (
        Pair(dense, dim is None, sequence_dim=dim, chunks=2),
        CompileCounterWithBackend(backend),
    )
    call = torch.compile(pair, fullgraph=True, dynamic=True, backend=counter)
    for length in (8, 16, 22):
        check(dense, pair, (3, length), dim, call=call)
    assert counter.frame_count == 1
    if dim is not None:
        check(dense, pair, (3, 9), dim, (3, 6), call)
        with pytest.raises(ValueError, match="uneven shards need shard_sizes"):
            call(torch.ones(3, 4 + 4 * dist.get_rank(), 5, requires_grad=True))


@pytest.mark.more
def test_compiled():
    on_ranks(2, compiled, "aot_eager", 1)


@pytest.mark.slow
@pytest.mark.parametrize("dim", [None, 1])
def test_inductor(dim):
    on_ranks(2, compiled, "inductor", dim)


def ops():
    x, weight, bias = (torch.randn(s, requires_grad=True) for s in [(3, 4, 5), (6, 5), (6,)])
    for collective in linear_op.ADJOINT:
        sizes = {"gather": (4, 4), "scatter": (3, 1)}.get(collective)
        plan = linear_op.LinearPlan(collective, dim=1, sizes=sizes)
        checks = "test_schema", "test_faketensor", "test_autograd_registration"
        strided = x.detach().transpose(0, 1).contiguous().transpose(0, 1).requires_grad_()
        op = torch.ops.seqfuse.parallel_linear.default
        torch.library.opcheck(op, (strided, weight, bias, *plan), test_utils=checks)
        y, whole = (t.detach() for t in op(x, weight, bias, *plan))
        saved = whole if collective == "gather" else x.detach(), weight.detach()
        for wanted in ([True] * 3, [False, True, False]):
            op, arguments = torch.ops.seqfuse.parallel_linear_backward.default, (y, *saved, wanted)
            torch.library.opcheck(op, (*arguments, *plan.reversed()), test_utils=checks)


def test_opcheck():
    on_ranks(2, ops)


def with_pytorch():
    dense = mlp(dtype=torch.float32)
    for dim in (None, 1):
        pair = Pair(dense, sequence_dim=dim, group=dist.new_group([0, 1]))
        for reentrant in (False, True):
            call = lambda x, _: checkpoint(pair, x, use_reentrant=reentrant)  # noqa: B023, E731
            check(dense, pair, (2, 5), dim, call=call)
        with torch.autocast("cpu", torch.bfloat16):
            check(dense, pair, (2, 5), dim, rtol=0.02, atol=0.05)
        for twin in (copy.deepcopy(pair), pickle.loads(pickle.dumps(pair))):
            assert list(map(is_distributed_tensor, twin.parameters())) == [True] * 3 + [False]
            check(dense, twin, (2, 5), dim)
        with torch.inference_mode():
            x = torch.randn(2, 5, 5)
            assert_close(pair(own(x, dim)), own(dense(x), dim))
        x = torch.randn(2, 4, 5, requires_grad=True)
        loss = pair(x).relu_().sum()
        first, second = (torch.autograd.grad(loss, x, retain_graph=True) for _ in range(2))
        assert torch.equal(first[0], second[0]) and first[0] is not second[0]


def test_checkpointing_autocast_copies_and_inference():
    on_ranks(2, with_pytorch)


def state():
    mesh = dist.device_mesh.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    for kind in (ColumnParallelLinear, RowParallelLinear):
        layer, dense = kind(6, 8, group=mesh["tp"], device="meta"), nn.Linear(6, 8)
        layer.to_empty(device="cpu").load_state_dict(dense.state_dict())
        assert layer.weight.untyped_storage().nbytes() == 6 * 8 * 4 // 2
        assert_close(layer.state_dict(), dense.state_dict(), rtol=0, atol=0)
        layer.load_state_dict(layer.state_dict(keep_vars=True))
        layer.load_state_dict(dense.double().state_dict(), assign=True)
        assert is_distributed_tensor(layer.weight) and layer.weight.dtype == torch.float64
        with pytest.raises(RuntimeError, match=r"size mismatch for bias.*\(8,\), got \(4,\)"):
            layer.load_state_dict({"weight": torch.zeros(8, 6), "bias": torch.zeros(4)})
        assert_close(layer.state_dict(), dense.state_dict(), rtol=0, atol=0)


def test_checkpoints_are_whole():
    on_ranks(4, state)


def with_data_parallelism(engine, folder):
    mesh = dist.device_mesh.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    sample, shard = mesh.get_coordinate()

    def wrapped(dense):
        pair = Pair(dense, sequence_dim=1, group=mesh["tp"])
        if engine == "fsdp":
            return fully_shard(pair, mesh=mesh["dp"])
        return nn.parallel.DistributedDataParallel(pair, process_group=mesh.get_group("dp"))

    dense, x = mlp(), torch.randn(2, 4, 5, dtype=torch.float64)
    model, own_x = wrapped(dense), x[sample, None].chunk(2, 1)[shard]
    (dense(x).square().sum() / 2).backward()
    model(own_x).square().sum().backward()
    for each in (dense, model):
        torch.optim.SGD(each.parameters(), lr=0.1).step()
    state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    assert_close(list(state.values()), list(dense.state_dict().values()))

    dcp.save(get_model_state_dict(model), checkpoint_id=folder)
    other = wrapped(mlp())
    state = get_model_state_dict(other)
    dcp.load(state, checkpoint_id=folder)
    set_model_state_dict(other, state)
    assert_close(other(own_x), dense(x)[sample, None].chunk(2, 1)[shard])


@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_a_step_and_a_checkpoint_with_data_parallelism(engine, tmp_path):
    on_ranks(4, with_data_parallelism, engine, tmp_path)


def fresh(seed_by_rank):
    torch.manual_seed(dist.get_rank() * seed_by_rank)
    with seqfuse.nn.LazyInitContext():
        lazy = RowParallelLinear(64, 64)
    layers = ColumnParallelLinear(64, 64), RowParallelLinear(64, 64), lazy
    seqfuse.nn.LazyInitContext.materialize(lazy)
    return [[p.tolist() for p in layer.parameters()] for layer in layers], torch.rand(1).item()


@pytest.mark.parametrize("seed_by_rank", [False, True])
def test_fresh_parameters(seed_by_rank):
    (first, after), (second, also_after) = on_ranks(2, fresh, seed_by_rank)
    assert (after == also_after) != seed_by_rank
    for index, (ours, theirs) in enumerate(zip(first, second, strict=True)):
        assert ours[0] != theirs[0] and (ours[1] == theirs[1]) == (index > 0)
        assert all(0.09 < torch.tensor(values).abs().max() <= 1 / 8 for values in ours)


def conversion():
    embedding, head, other = nn.Linear(4, 6), nn.Linear(4, 6).eval(), nn.Linear(4, 6)
    head.weight = other.weight = embedding.weight
    whole, earlier = embedding.weight.detach().clone(), embedding(torch.ones(4)).sum()
    earlier.backward()
    first, second = (ColumnParallelLinear.from_linear(linear) for linear in (embedding, head))
    assert first.weight is second.weight is embedding.weight and not second.training
    assert torch.equal(first.weight, own(whole, 0))
    first(torch.ones(4)).sum().backward()
    assert torch.equal(first.weight.grad, torch.full((3, 4), 2.0))
    with pytest.raises(ValueError, match="weight is already sharded in another way"):
        RowParallelLinear.from_linear(other)


def test_conversion_keeps_ties_and_gradients():
    on_ranks(2, conversion)


def errors():
    dense, hooked = nn.Linear(5, 7), nn.Linear(4, 4)
    hooked.register_forward_hook(print)
    before = copy.deepcopy(dense.state_dict())
    for kind, linear, options, message in [
        (ColumnParallelLinear, dense, {}, "out_features = 7 must be divisible by the 2 ranks"),
        (RowParallelLinear, dense, {}, "in_features = 5 must be divisible"),
        (RowParallelLinear, dense, {"chunks": 0}, "chunks"),
        (RowParallelLinear, dense, {"gather_output": True}, "gather_output"),
        (RowParallelLinear, dense, {"sequence_dim": -1}, "sequence_dim"),
        (RowParallelLinear, dense, {"group": 3}, "group"),
        (RowParallelLinear, hooked, {}, "hooks"),
        (RowParallelLinear, nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), {}, "weight"),
        (RowParallelLinear, nn.Conv1d(4, 4, 1), {}, "Conv1d"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            kind.from_linear(linear, **options)
    assert_close(dense.state_dict(), before)
    column, row = (
        ColumnParallelLinear(4, 4, sequence_dim=1),
        RowParallelLinear(4, 4, sequence_dim=1),
    )
    rank = dist.get_rank()
    for layer, x, sizes, message in [
        (column, torch.ones(2, 3, 4 + rank), None, r"x must be \[..., 4\]"),
        (column, torch.ones(2 + rank, 3, 4), None, "ranks disagree on the shape of x"),
        (column, torch.ones(3, 4), None, "sequence_dim"),
        (column, torch.ones(2, 3, 4), (2, 2), "shard_sizes"),
        (column, torch.ones(2, 3, 4).double(), None, "dtype"),
        (row, torch.ones(2, 3, 4), None, r"x must be \[..., 2\]"),
        (row, torch.ones(2, 3, 2), (2, 2), "add up to 3"),
        (RowParallelLinear(4, 4), torch.ones(2, 3, 2), (2, 1), "needs a layer with a sequence_dim"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            layer(x, shard_sizes=sizes)


def test_errors():
    on_ranks(2, errors)
    with pytest.raises(ValueError, match="no process group"):
        ColumnParallelLinear(4, 4)
