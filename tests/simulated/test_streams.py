"""The real `CudaRuntime` on simulated streams and NCCL: right numbers, and no race."""

import copy
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import seqfuse
from seqfuse.comm import executor
from seqfuse.compat.colossalai import backward_b, backward_w
from seqfuse.layout.groups import equal_groups
from seqfuse.layout.patterns import Walk
from seqfuse.layout.spec import Spec
from seqfuse.ops.backends import triton_backends
from seqfuse.ops.backends.base import new_attended
from tests.support import linears, multihead
from tests.support.cases import Case, check_attention, check_block
from tests.support.gpu_stand_in import simulated_gpu, without_gpu
from tests.support.ranks import on_ranks
from tests.support.schedules import REAL_RUN
from tests.support.sharded import sharded

pytestmark = without_gpu
DENSE = Case((5, 2), heads=4, head_dim=8, dtype=torch.float16, norm=True, rope="adjacent")
WINDOWS = replace(DENSE, grid=(12, 2), samples=1, heads=1, window=(2, 1))
# Ranks, shard sizes and pattern. Some windows are at home on each rank, and some cross.
LAYOUTS = {
    "heads": (2, (3, 2), DENSE),
    "windows": (2, (7, 5), WINDOWS),
    "ring": (4, (4, 0, 3, 2), replace(DENSE, grid=(9, 3), samples=1, heads=1)),
    "heads2xring2": (4, (3, 2, 2, 2), replace(DENSE, grid=(9, 3), samples=1, causal=True)),
}


def on_shards(op, strategy):
    return sharded(op, seqfuse.SequenceParallel(None, 1, strategy, 2), LAYOUTS[strategy][1])


def both_ops(strategy, backend):
    case = LAYOUTS[strategy][2]
    with simulated_gpu() as gpu:
        check_block(case, backend, on_shards(seqfuse.attention_block, strategy))
        if backend != "fused":
            check_attention(
                replace(case, lse=True), backend, on_shards(seqfuse.attention, strategy)
            )
    return set(gpu.ran), len(gpu.used)


@pytest.mark.slow(except_for=8)
@pytest.mark.more(except_for=3)
@pytest.mark.parametrize(
    ("strategy", "backend"),
    [
        *((strategy, backend) for strategy in LAYOUTS for backend in ("torch", "auto")),
        ("heads", "fused"),
        ("windows", "fused"),
    ],
)
def test_every_strategy(strategy, backend):
    ran, streams = on_ranks(LAYOUTS[strategy][0], both_ops, strategy, backend)[0]
    assert ran and ("cudnn" in ran) == (backend == "torch")
    assert streams == (1 if strategy == "ring" else 2)


def with_masks(strategy, backend):
    """Both streams add to the gradient of the bias, and the text is on every rank."""
    case = Case((9,), heads=4, head_dim=8, key_lengths=(9, 4))
    parallel = seqfuse.SequenceParallel(strategy=strategy, chunks=2)
    with simulated_gpu():
        op = sharded(seqfuse.attention_block, parallel, replicated=(2, 1))
        check_block(case, backend, op, bias=case.random(9, 9))


@pytest.mark.parametrize(("strategy", "backend"), [("heads", "auto"), ("ring", "torch")])
def test_masks_and_replicated_tokens(strategy, backend):
    on_ranks(2, with_masks, strategy, backend)


def multihead_attention():
    with simulated_gpu() as gpu:
        for need_weights in (False, True):
            call = multihead.Call(queries=6, keys=4, sharing="kv", need_weights=need_weights)
            multihead.check(call, seqfuse.SequenceParallel(chunks=2))
        multihead.check(multihead.Call(queries=7), seqfuse.SequenceParallel(chunks=2))
    return set(gpu.ran)


def test_multihead_attention():
    assert all(on_ranks(2, multihead_attention))


def tensor_parallel_linears():
    with simulated_gpu() as gpu:
        linears.random_cases(12)
        pair = linears.Pair(dense := linears.mlp(), ring=True, sequence_dim=1)
        linears.check(dense, pair, (2, 7), 1)
    return [stream.name for stream in gpu.all]


def test_tensor_parallel_linears():
    assert "NCCL's stream" in on_ranks(3, tensor_parallel_linears)[0]


def zero_bubble(strategy):
    """W runs after another microbatch, whose buffers could have taken over its memory."""
    parallel = seqfuse.SequenceParallel(strategy=strategy, chunks=2)
    with simulated_gpu() as gpu, seqfuse.use_backend("torch"):
        model = torch.nn.Sequential(
            seqfuse.nn.SelfAttention(32, 4, window=(2,), qk_norm=True, parallel=parallel),
            seqfuse.nn.ColumnParallelLinear(32, 8, sequence_dim=1, chunks=2),
            seqfuse.nn.RowParallelLinear(8, 32, sequence_dim=1, chunks=2),
        )
        whole, shape = copy.deepcopy(model), (1, 7 - 2 * dist.get_rank(), 32)
        inputs = [torch.randn(shape, requires_grad=True) for _ in range(2)]
        losses = [model(x).square().sum() for x in inputs]
        for x, loss in zip(inputs, losses, strict=True):
            backward_b(loss, x, model)
            whole(x.detach()).square().sum().backward()
        for loss in losses:
            backward_w(loss, model)
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, whole)))
    return len(gpu.used)


@pytest.mark.parametrize("strategy", ["heads", "windows"])
def test_zero_bubble(strategy):
    assert on_ranks(2, zero_bubble, strategy)[1] == 2  # rank 1 owns the window that crosses


def with_a_fault(fault, message):
    def without(name):
        def run(steps, runtime):
            REAL_RUN([step for step in steps if step.name != name], runtime)

        return mock.patch.object(executor, "run", run)

    def scratch_from_stream_0(backend, inputs, result, spec):
        """Ordered before its use, but freed as soon as the launch is issued."""
        stream = gpu.current
        with gpu.on(gpu.caller):
            gpu.caller.wait_stream(stream)
            copies = tuple(tensor.clone() for tensor in inputs)
        stream.wait_stream(gpu.caller)
        attend(backend, copies, result, spec)

    attend = triton_backends.TritonBackend._attend
    faults = {
        "join": without("join"),
        "fork": without("fork"),
        "free": mock.patch.object(triton_backends.TritonBackend, "_attend", scratch_from_stream_0),
    }
    op = on_shards(seqfuse.attention_block, "heads")
    with pytest.raises(AssertionError, match=message), simulated_gpu() as gpu, faults[fault]:
        op(**DENSE.block(), num_heads=DENSE.heads)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("join", "on the caller's stream reads memory that the second stream may still use"),
        ("fork", "on the second stream .* memory that the caller's stream may still use"),
        ("free", "^the caller's stream frees memory that the second stream may use$"),
    ],
)
def test_a_planted_fault_shows(fault, message):
    on_ranks(2, with_a_fault, fault, message)


def test_a_launch_reads_its_inputs_and_writes_its_outputs():
    q, groups = DENSE.random(1, 5, 2, 8), equal_groups(1, 5)
    result, spec = new_attended(q, q.shape), Spec(Walk(groups, groups), 1.0, frozenset())
    with pytest.raises(AssertionError) as raised, simulated_gpu() as gpu:
        side = torch.cuda.Stream()
        side.wait_stream(gpu.caller)
        with torch.cuda.stream(side):
            triton_backends.TritonBackend().attend((q, q, q), result, spec)
        q.sum(), result.out.mean(), q.zero_()
        gpu.caller.wait_stream(side)
    assert [race.partition(".")[0] for race in str(raised.value).splitlines()] == ["mean", "zero_"]
