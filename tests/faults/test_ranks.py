"""Faults of sequence parallelism, on real process groups and against one device in float64."""

import copy
import datetime
import itertools
import os
import re
from dataclasses import replace
from functools import partial
from multiprocessing.connection import wait
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import seqfuse
from seqfuse.comm.executor import Runtime
from seqfuse.tools.accuracy import worst_error
from tests.faults.reach import everywhere, run
from tests.support import DEVICE, ON_GPU, ranks, reference
from tests.support.cases import LARGE_SCORES, Case, check_attention, check_block, with_large_scores
from tests.support.compare import assert_accurate, cotangent, evaluate
from tests.support.guards import dots_in_order
from tests.support.sharded import _Replicated, sharded

SMALL = Case((7,), heads=3, head_dim=8, norm=True)


def both_ops(setting, case, layout=None, more=None):
    """`layout` goes to `sharded`. The interpreted `fused` runs only one of the two."""
    case, layout, more = setting.case(case), layout or {}, more or {}
    if case.key_grid is None:
        check_block(case, setting.backend, setting.whole(seqfuse.attention_block, **layout), **more)
    if setting.backend != "fused" or case.key_grid is not None:
        check_attention(case, setting.backend, setting.whole(seqfuse.attention, **layout), **more)


@everywhere(2, 4)
def test_exchange_scrambles_the_batch(setting):
    for window in (None, (3,)):
        run(setting, both_ops, replace(SMALL, grid=(8,), samples=3, heads=4, window=window))


def text_of_another_sample(setting):
    case = setting.case(SMALL)
    layer = seqfuse.nn.CrossAttention(24, 3, device=DEVICE, dtype=case.dtype)
    x, lengths = seqfuse.split(case.random(2, 5, 24), 1), [2, 7]
    q, packed, padded = case.qkv()["q"], case.random(1, 9, 24), case.random(2, 7, 24)

    def outputs():
        text = padded.unflatten(2, (3, 8))  # on shards too, where it has to travel
        travelled = setting.attention(q=q[:, :5], k=text, v=text, key_lengths=lengths)
        return layer(x, packed, lengths), layer(x, padded, lengths), travelled

    before = outputs()
    packed[0, 2:], padded[1], padded[0, 2:] = case.random(7, 24), case.random(7, 24), 9
    for old, new in zip(before, outputs(), strict=True):
        assert torch.equal(old[0], new[0])
        assert not torch.equal(old[1], new[1])


@everywhere(2)
def test_text_of_another_sample(setting):
    run(setting, text_of_another_sample)


def one_nan_query(setting):
    tensors = setting.case(replace(SMALL, grid=(24,), samples=1)).qkv()
    tensors["q"][0, 5, 1, 0] = torch.nan
    assert torch.equal(setting.attention(**tensors).isnan(), reference.attention(**tensors).isnan())


@everywhere(2)
def test_a_nan_query_gives_nan_for_that_query_alone(setting):
    run(setting, one_nan_query)


@everywhere(2, 4)
@pytest.mark.parametrize("dim", [1, 2, 3])
def test_wrong_shard_axis(setting, dim):
    case = replace(SMALL, grid=(4, 6, 5), samples=1, heads=2, causal=True, rope="adjacent")
    # A ring launches kernels for each size of window, and interpreting them is slow.
    for window in (None, (3, 4, 2)) if setting.backend == "torch" else [(-1, 3, -1)]:
        run(setting, both_ops, replace(case, window=window), {"dim": dim})


@everywhere(2, 4)
@pytest.mark.parametrize("heads", [5, 2])
def test_heads_do_not_divide(setting, heads):
    run(setting, both_ops, replace(SMALL, heads=heads, lse=True))


@everywhere(4)
@pytest.mark.parametrize("tokens", [7, 5, 1, 0])
def test_uneven_and_empty_shards(setting, tokens):
    run(setting, both_ops, replace(SMALL, grid=(tokens,), lse=True))


@everywhere(2)
@pytest.mark.parametrize("sizes", [(1, 0), (0, 1)])
def test_uneven_and_empty_shards_of_one_frame(setting, sizes):
    case = replace(SMALL, grid=(1, 3, 4), window=(-1, 2, 3), rope="halves")
    run(setting, both_ops, case, {"sizes": sizes, "tell": True})


@everywhere(2)
@pytest.mark.parametrize("window", [None, (-1, 1), (1, -1)])
def test_positions_restart_per_rank(setting, window):
    """The tables are over the frames alone, so a rank must find its own rows of them."""
    case = Case((5, 3), 2, 3, 8, window=window, rope="adjacent", rope_shape=(5, 1, 1, 8))
    run(setting, both_ops, case)


@everywhere(4)
@pytest.mark.parametrize("replicated", [(3, 0), (0, 3)])
def test_joint_text_and_video(setting, replicated):
    mask = torch.ones(2, 1, 1, 13, dtype=torch.bool, device=DEVICE)
    text = mask[..., :3] if replicated[0] else mask[..., -3:]
    text[0, ..., 1:], text[1, ..., 2:] = False, False
    case, more = replace(SMALL, grid=(13,), rope="adjacent"), {"bias": mask}
    if setting.backend == "flash":  # which takes no bias
        case, more = replace(case, key_lengths=(11, 12)), None
    run(setting, both_ops, case, {"replicated": replicated}, more)


@everywhere(2, 4)
def test_per_sample_key_mask(setting):
    run(setting, both_ops, replace(SMALL, grid=(11,), samples=3, key_lengths=(2, 11, 0), lse=True))
    if setting.backend != "flash":
        mask = torch.arange(11, device=DEVICE) < torch.tensor([[2], [9]], device=DEVICE)
        run(setting, both_ops, replace(SMALL, grid=(11,)), None, {"bias": mask[:, None, None]})


@everywhere(2, 4)
@pytest.mark.parametrize(("queries", "keys"), [(2, 5), (5, 2)])
def test_causal_alignment(setting, queries, keys):
    run(setting, both_ops, replace(SMALL, grid=(queries,), key_grid=(keys,), causal=True))


@everywhere(2, 4)
def test_nothing_to_do(setting):
    for change in ({"samples": 0}, {"grid": (0,), "key_grid": (4,)}, {"key_grid": (0,)}):
        run(setting, both_ops, replace(SMALL, lse=True, **change))


@everywhere(2, 4, flash=False)
@pytest.mark.parametrize("learned", [False, True])
def test_fully_masked_row(setting, learned):
    """Row 3 is masked on all ranks but one."""
    bias = SMALL.random(7, 7)
    bias[2], bias[3, :-1] = -torch.inf, -torch.inf
    more = {"bias": bias if learned else bias.isfinite()}
    run(setting, both_ops, replace(SMALL, lse=True), None, more)


@everywhere(2, quick=False)
@pytest.mark.parametrize("layout", ["transposed", "stepped", "offset"])
def test_odd_strides(setting, layout):
    run(setting, odd_strides, layout)


def odd_strides(setting, layout):
    """`split` would copy the shards, so here they are views."""
    with mock.patch.object(seqfuse, "split", view_of_shard):
        both_ops(setting, replace(SMALL, grid=(4, 3), layout=layout, window=(3, 2)), {"dim": 2})


def view_of_shard(x, dim, group, sizes):
    return _Replicated.apply(x, group).chunk(dist.get_world_size(), dim)[dist.get_rank()]


def large_scores(setting, dtype):
    for kind in LARGE_SCORES:
        case = Case((20,), samples=1, dtype=dtype, causal=kind == "far apart, causal")
        tensors = with_large_scores(case, kind)
        with dots_in_order():
            check_attention(case, setting.backend, setting.attention, **tensors)


@everywhere(2, 4)
def test_large_scores(setting):
    run(setting, large_scores, torch.float16)
    if setting.backend != "flash" and not ON_GPU:  # see the limits in docs/attention.md
        run(setting, large_scores, torch.float32)


@everywhere(3, only=["ring"])
@pytest.mark.parametrize("causal", [False, True])
def test_ring_gradients(setting, causal):
    run(setting, both_ops, replace(SMALL, grid=(17,), causal=causal, rope="adjacent"))


def ring_error(setting, size):
    """As a share of the rule's limit, in rings of `size` ranks."""
    group = dist.new_subgroups(size)[0]
    op = sharded(seqfuse.attention, seqfuse.SequenceParallel(group, strategy="ring"))
    tensors = Case((256,), samples=1, heads=1, dtype=torch.float16).qkv()
    tensors["v"] += 3  # sums that grow along the ring, so that rounding them would show
    got, plain = evaluate(op, tensors), evaluate(reference.attention, tensors)
    truth = evaluate(reference.attention, tensors, torch.float64)
    return worst_error(got, plain, truth, torch.float16).share, {
        name: (got[name] - truth[name]).square().mean().sqrt().item() for name in truth
    }


@everywhere(8, only=["ring"], quick=False)
def test_ring_precision(setting):
    (_, short), (share, long) = (run(setting, ring_error, size)[0] for size in (2, 8))
    assert share <= 1
    for name, error in long.items():  # rounding at every step would double it
        assert error < 1.1 * short[name], name


def ring_dropout(setting, causal):
    dtype, step, tolerance = (torch.float32, 1e-2, 1e-2)
    if setting.backend == "torch":
        dtype, step, tolerance = torch.float64, 1e-6, 1e-7
    tensors = replace(SMALL, grid=(11,), dtype=dtype).qkv()

    def attention(**given):
        torch.manual_seed(dist.get_rank())  # the ranks' seeds may differ
        return setting.attention(**given, dropout_p=0.4, causal=causal)

    results = evaluate(attention, tensors)
    for name, tensor in tensors.items():
        direction = results[f"gradient of {name}"]
        direction = direction / direction.norm()
        ends = [attention(**tensors | {name: tensor + s * direction}) for s in (step, -step)]
        slope = ((ends[0] - ends[1]) * cotangent(ends[0])).sum() / (2 * step)
        assert slope.item() == pytest.approx(
            results[f"gradient of {name}"].norm().item(), tolerance
        )


@everywhere(3, flash=False, only=["ring"])
@pytest.mark.parametrize("causal", [False, True])
def test_ring_dropout(setting, causal):
    run(setting, ring_dropout, causal)


def replicated_parameters(setting):
    """Summed over the ranks, and by nothing else, each gradient is complete."""
    single = seqfuse.nn.SelfAttention(40, 5, window=(3,), qk_norm=True, device=DEVICE)
    layer, x = copy.deepcopy(single), SMALL.random(2, 7, 40)
    layer.parallel = setting.parallel()
    layer(seqfuse.split(x, 1)).square().sum().backward()
    single(x).square().sum().backward()
    for ours, theirs in zip(layer.parameters(), single.parameters(), strict=True):
        dist.all_reduce(ours.grad)
        torch.testing.assert_close(ours.grad, theirs.grad)


@everywhere(4, flash=False)
def test_replicated_parameters(setting):
    run(setting, replicated_parameters)


class AcrossHeads(torch.nn.RMSNorm):
    def forward(self, q):
        return super().forward(q.flatten(-2)).view(q.shape)


def norm_across_heads(setting):
    layer = seqfuse.nn.SelfAttention(24, 3, parallel=setting.parallel(), device=DEVICE)
    layer.q_norm, x = AcrossHeads(24, 1e-6, device=DEVICE), SMALL.random(2, 7, 24)

    def by_hand(op, x):
        q, k, v = copy.deepcopy(layer.qkv).to(x.dtype)(x).unflatten(-1, (3, 3, 8)).unbind(-3)
        q = reference.rms_norm(q.flatten(-2), torch.ones(24).to(x), 1e-6).view(q.shape)
        return copy.deepcopy(layer.proj).to(x.dtype)(op(q=q, k=k, v=v).flatten(-2))

    expected = partial(by_hand, reference.attention)
    assert_accurate(partial(by_hand, setting.attention), expected, {"x": x})
    assert_accurate(lambda x: seqfuse.gather(layer(seqfuse.split(x, 1)), 1), expected, {"x": x})
    wide = {"q_norm_weight": torch.ones(16).to(x), "num_heads": 3, "parallel": layer.parallel}
    with pytest.raises(ValueError, match=r"q_norm_weight.*8"):
        seqfuse.attention_block(**SMALL.block() | wide)


@everywhere(2, flash=False)
def test_norm_across_heads(setting):
    run(setting, norm_across_heads)


def lose_a_rank(strategy, backward):
    """Rank 1 exits as it is about to start an exchange. The others return what they raised."""
    group = dist.new_group()
    parallel = seqfuse.SequenceParallel(group, strategy=strategy, chunks=2)
    layer = seqfuse.nn.SelfAttention(24, 6, window=(-1, 1), parallel=parallel, device=DEVICE)
    x = SMALL.random(1, 2, 6, 24)
    y = layer(x)
    dist.barrier()
    group.set_timeout(datetime.timedelta(seconds=2))
    calls, start = itertools.count(), Runtime.start

    def dying(runtime, exchange):
        if dist.get_rank() == 1 and next(calls) == 1:
            os._exit(1)
        return start(runtime, exchange)

    with mock.patch.object(Runtime, "start", dying), pytest.raises(RuntimeError) as raised:
        y.sum().backward() if backward else layer(x)
    return str(raised.value)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("strategy", ["heads", "windows", "ring"])
def test_a_rank_dies(strategy, backward):
    pool = ranks.Pool(3)
    try:
        for pipe in pool.pipes:
            pipe.send((lose_a_rank, (strategy, backward)))
        for pipe in pool.pipes[::2]:
            assert wait([pipe], 300), "a rank hangs"
            failure, message = pipe.recv()
            assert failure is None, failure
            assert re.search("by peer|Timed out|pipe|timeout", message), message
        pool.processes[1].join(60)
        assert pool.processes[1].exitcode == 1
    finally:
        pool.close()
