"""Ranks that disagree, or fall out of step, raise. They neither hang nor give wrong numbers."""

import contextlib
import datetime
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from diffusers.models.attention_processor import Attention

import seqfuse
from seqfuse import SequenceParallel, nn
from seqfuse.comm import agreement
from seqfuse.comm.executor import Runtime
from seqfuse.compat import opensora
from seqfuse.ops.strategies.heads import Heads
from tests.support import DEVICE
from tests.support.ranks import on_ranks
from tests.support.traffic import traffic

SIZES = (3, 3)


def self_attention(group=None, given=None, causal=False, **plan):
    layer = nn.SelfAttention(8, 2, causal=causal, parallel=SequenceParallel(group, **plan))
    return layer, lambda x: layer(x, shard_sizes=given)


def multihead(group=None, dropout=0.0, weights=False, **plan):
    parallel = SequenceParallel(group, **plan)
    layer = nn.MultiheadAttention(8, 2, dropout, batch_first=True, parallel=parallel)
    return layer, lambda x: layer(x, x, x, need_weights=weights)[0]


def open_sora(group=None):
    opensora.set_sequence_parallel_group(group or dist.group.WORLD)
    layer = opensora.SeqParallelAttention(8, 2)
    return layer, layer


def column(group=None, given=None, sequence_dim=1, chunks=None):
    layer = nn.ColumnParallelLinear(8, 8, group=group, sequence_dim=sequence_dim, chunks=chunks)
    return layer, lambda x: layer(x, shard_sizes=given)


def row(group=None, given=None, sequence_dim=1, chunks=None):
    layer = nn.RowParallelLinear(16, 8, group=group, sequence_dim=sequence_dim, chunks=chunks)
    return layer, lambda x: layer(torch.cat([x, x], 1), shard_sizes=given)


def by_heads(chunks=None):
    layer = nn.TensorParallelAttention(Attention(8, heads=2, dim_head=4), chunks=chunks)
    return layer, layer


def gather(group=None, given=None):
    return torch.nn.Identity(), lambda x: seqfuse.gather(x, 1, group, given)


def built(build, **options):
    layer, call = build(**options)
    layer.to(DEVICE)
    return call


def shard():
    return torch.randn(2, 3, 8).to(DEVICE).requires_grad_()


def assert_usable():
    whole = seqfuse.gather(torch.tensor([float(dist.get_rank())], device=DEVICE), 0)
    assert whole.tolist() == list(range(dist.get_world_size()))


def differing(build, name, values, options):
    call = built(build, **options, **{name: values[dist.get_rank()]})
    with pytest.raises(ValueError, match=f"ranks disagree on {name}"):
        call(shard())
    assert_usable()


@pytest.mark.parametrize(
    ("build", "name", "values", "options"),
    [
        (multihead, "strategy", ("heads", "ring"), {}),
        (multihead, "chunks", (1, 2), {}),
        (multihead, "dropout", (0.1, 0.2), {}),
        (multihead, "dropout", (0.1, 0.2), {"weights": True}),
        (column, "chunks", (1, 2), {}),
        (column, "chunks", (1, 2), {"sequence_dim": None}),
        (row, "chunks", (1, 2), {}),
        (row, "chunks", (1, 2), {"sequence_dim": None}),
        (row, "sequence_dim", (1, None), {}),
        (by_heads, "chunks", (1, 2), {}),
    ],
)
def test_every_module_compares_its_settings(build, name, values, options):
    on_ranks(2, differing, build, name, values, options)


def differing_links(build):
    call, link = built(build), ("nvlink", "pcie")[dist.get_rank()]
    with (
        mock.patch.object(agreement, "link_setting", return_value=link),
        pytest.raises(ValueError, match="ranks disagree on SEQFUSE_LINK"),
    ):
        call(shard())


@pytest.mark.parametrize("build", [self_attention, multihead, open_sora, column, row, by_heads])
def test_every_module_compares_the_link(build):
    on_ranks(2, differing_links, build)


def exchanges_of_two_calls():
    call, counts = built(row, chunks=1), []
    for _ in range(2):
        with traffic() as sent:
            call(shard())
        counts.append(len(sent))
    return counts


def test_a_layer_without_a_size_exchange_compares_only_once():
    assert on_ranks(2, exchanges_of_two_calls) == [[2, 1]] * 2


def debugging(build, mistake):
    rank = dist.get_rank()
    options = {"causal": rank == 1} if mistake == "causal" else {}
    call = built(build, given=SIZES, **options)
    with mock.patch.object(agreement, "DEBUG", True):
        x, casting = shard(), contextlib.nullcontext()
        if mistake is None:
            call(x).sum().backward()
            return
        if mistake == "dtype":
            dtype = (torch.float16, torch.bfloat16)[rank]
            x, casting = x.to(dtype), torch.autocast(DEVICE.type, dtype)
        elif mistake == "sizes":
            x = x[:, rank:]
        with casting, pytest.raises(ValueError, match=mistake):
            call(x)
    assert_usable()


@pytest.mark.parametrize(
    ("build", "mistake"),
    [
        (self_attention, "causal"),
        *itertools.product([self_attention, column, row, gather], [None, "dtype", "sizes"]),
    ],
)
def test_debugging_compares_calls_that_were_given_their_sizes(build, mistake):
    on_ranks(2, debugging, build, mistake)


def one_rank_stays_out(build, options, how, compiled=False):
    layer, call = build(**options)
    layer.to(DEVICE)
    x, absent = shard(), dist.get_rank() == 1
    expected = call(x).detach()
    if compiled:
        torch.compiler.reset()
        call = torch.compile(call, fullgraph=True, backend="aot_eager")
    if absent and how == "frozen":
        layer.requires_grad_(False)
        x = x.detach()
    with torch.set_grad_enabled(not absent or how == "frozen"):
        y = call(x)
    torch.testing.assert_close(y, expected)
    if not absent:
        with pytest.raises(RuntimeError, match="rank 1 will not join"):
            y.sum().backward()
    assert_usable()


@pytest.mark.parametrize("how", ["no_grad", "frozen"])
@pytest.mark.parametrize(
    ("build", "options"),
    [
        (self_attention, {}),
        (self_attention, {"strategy": "ring"}),
        (multihead, {}),
        (multihead, {"weights": True}),
        (open_sora, {}),
        (column, {}),
        (gather, {}),
    ],
)
def test_backward_names_the_rank_that_will_not_join(build, options, how):
    on_ranks(2, one_rank_stays_out, build, options, how)


def test_compiled_backward_names_it_too():
    on_ranks(2, one_rank_stays_out, self_attention, {}, "no_grad", True)


def backward_on_one_rank_without_exchanges():
    layer = nn.SelfAttention(8, 2, window=(1,), parallel=SequenceParallel(), device=DEVICE)
    x = shard()
    with torch.set_grad_enabled(dist.get_rank() == 0):
        y = layer(x)
    if y.requires_grad:
        y.sum().backward()
    return x.grad is not None


def test_a_backward_that_sends_nothing_needs_no_other_rank():
    assert on_ranks(2, backward_on_one_rank_without_exchanges) == [True, False]


def run_out_of_memory(build, where, backward):
    """Rank 1 catches the error and goes on to its next batch. Rank 0 waits for it in vain."""
    group = dist.new_group()
    call = built(build, group=group)
    y = call(shard())
    dist.barrier()
    group.set_timeout(datetime.timedelta(seconds=1))

    def step():
        return y.sum().backward() if backward else call(shard())

    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match=r"Timed out|timeout"):
            step()
    else:
        error = torch.OutOfMemoryError("no memory")
        with mock.patch.object(*where, side_effect=error), pytest.raises(torch.OutOfMemoryError):
            step()
    cause = "OutOfMemoryError: no memory" if dist.get_rank() else "failed halfway"
    for later in (call, built(gather, group=group), built(gather, group=group, given=SIZES)):
        with traffic() as sent, pytest.raises(RuntimeError, match=f"out of step.*{cause}"):
            later(shard())
        assert not sent
    assert_usable()  # another group


@pytest.mark.parametrize(
    ("build", "where", "backward"),
    [
        (self_attention, (Runtime, "start"), False),
        (self_attention, (Runtime, "start"), True),
        (self_attention, (Heads, "block"), False),  # after the sizes, and before any tensor moves
        (column, (Runtime, "start"), False),
        (row, (Runtime, "start"), True),
    ],
)
def test_a_rank_that_failed_halfway_refuses_further_calls(build, where, backward):
    on_ranks(2, run_out_of_memory, build, where, backward)


def too_large_on_one_rank(name, good, bad):
    q = torch.randn(1, 3, 2, 4, device=DEVICE)
    options = {"window": (2,)} if name == "shift" else {}
    options[name] = bad if dist.get_rank() else good
    with pytest.raises(ValueError, match=f"{name} must"):
        seqfuse.attention(q, q, q, parallel=SequenceParallel(), **options)
    assert_usable()


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("window", (2,), (2**64,)),
        ("shift", (1,), (-(2**64),)),
        ("key_lengths", [2], [2**64]),
        ("scale", 1, 10**400),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_value_that_no_op_can_hold(name, good, bad):
    on_ranks(2, too_large_on_one_rank, name, good, bad)


def on_the_wrong_axis():
    x = seqfuse.split(torch.randn(1, 4, 6, 8, device=DEVICE), 2)
    rope = seqfuse.Rope.from_angles(torch.rand(4, 6, 1, 2, device=DEVICE))
    with pytest.raises(ValueError, match="if the shards are of dim 1"):
        nn.SelfAttention(8, 2, parallel=SequenceParallel(), device=DEVICE)(x, rope=rope)
    assert_usable()


def test_a_rope_shows_that_another_axis_was_split():
    on_ranks(2, on_the_wrong_axis)
