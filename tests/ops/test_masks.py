"""Bias, key lengths and dropout, on every backend."""

import random
from dataclasses import replace
from functools import partial

import pytest
import torch

import seqfuse
from tests.support import DEVICE, reference
from tests.support.cases import DTYPES, Case, check_attention, check_block
from tests.support.compare import assert_accurate, evaluate

backends = pytest.mark.parametrize("backend", ["torch", "fused"])
short_and_long = pytest.mark.parametrize("length", [21, 135])


@pytest.mark.slow(except_for=40)
@pytest.mark.more(except_for=8)
@backends
@pytest.mark.parametrize("seed", range(32))
def test_bias_over_random_cases(seed, backend):
    """The low four bits of the seed say along which axes the bias is broadcast."""
    rng = random.Random(seed)
    queries = rng.choice([5, 32, 70, 136])
    keys = rng.choice([queries, queries, 3, 80])
    case = Case(
        (queries,), dtype=DTYPES[seed % 3], causal=rng.random() < 0.3, lse=rng.random() < 0.5
    )
    case = replace(case, key_grid=(keys,), key_heads=rng.choice([1, 2, 2]))
    if rng.random() < 0.3:
        case = replace(case, key_lengths=(rng.randint(0, keys), keys))
    shape = [1 if seed >> axis & 1 else n for axis, n in enumerate((2, 2, queries, keys))]
    bias = case.random(*shape) if seed < 16 else torch.rand(shape).to(DEVICE) < 0.7
    bias = bias.mT.contiguous().mT if rng.random() < 0.3 else bias
    check_attention(case, backend, bias=bias)
    if keys == queries:
        check_block(replace(case, norm=True), backend, bias=bias)


@pytest.mark.more(except_for=2)
@backends
@short_and_long
@pytest.mark.parametrize("value", [-1e9, torch.finfo(torch.float32).min])
def test_a_row_of_huge_finite_values_attends_evenly(value, length, backend):
    """Against the formula in float32: in float64, -1e9 would not swallow the scores."""
    tensors = Case((length,), samples=1).qkv() | {"bias": torch.zeros(length, length).to(DEVICE)}
    tensors["bias"][4], tensors["bias"][:, 0] = value, value
    with seqfuse.use_backend(backend):
        got = evaluate(seqfuse.attention, tensors)
    torch.testing.assert_close(got["output 0"][0, 4], tensors["v"][0].mean(0))
    torch.testing.assert_close(got, evaluate(reference.attention, tensors))


@backends
@short_and_long
def test_keys_beyond_their_length_may_hold_anything(length, backend):
    tensors = Case((length,), heads=1).qkv()
    with seqfuse.use_backend(backend):
        results = [evaluate(partial(seqfuse.attention, key_lengths=[5, length]), tensors)]
        tensors["k"][0, 5:] = tensors["v"][0, 5:] = torch.nan
        results.append(evaluate(partial(seqfuse.attention, key_lengths=[5, length]), tensors))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_masks_keep_short_groups_in_one_launch(launches):
    case = Case((20,), key_lengths=(7, 20), causal=True)
    options = case.options() | {"bias": case.random(2, 1, 20, 20), "dropout_p": 0.1}
    with seqfuse.use_backend("fused"):
        seqfuse.attention_block(**case.block(), **options, num_heads=2)
    assert launches == ["block_forward"]


def dropout_factors(case, p):
    """The mask of seed 11 times its scale, `[B, heads, Lq, Lk]`, read through one-hot values."""
    length = torch.Size(case.grid).numel()
    v = torch.eye(length, device=DEVICE).view(*case.grid, 1, length)
    v = v.expand(case.samples, *case.grid, case.heads, length)
    q = torch.zeros_like(v)
    torch.manual_seed(11)
    with seqfuse.use_backend("torch"):
        dropped = seqfuse.attention(q, q, v, dropout_p=p, window=case.window)
    return ((dropped > 0) / (1 - p)).flatten(1, -3).transpose(1, 2)


@pytest.mark.slow(except_for=4)
@pytest.mark.more(except_for=1)
@backends
@pytest.mark.parametrize(
    ("case", "biased"),
    [
        (Case((8, 6), heads=3, lse=True), False),
        (Case((8, 6), window=(5, 4), dtype=torch.bfloat16, causal=True), False),
        (Case((2, 9, 10), samples=1, window=(-1, 8, 9), dtype=torch.float16), False),
        (Case((140,), heads=4, key_heads=2, samples=1, lse=True), True),
    ],
)
def test_every_backend_drops_the_same_weights_in_both_directions(case, biased, backend):
    factors, options = dropout_factors(case, 0.25), case.options() | {"return_lse": case.lse}
    tensors = case.qkv() | ({"bias": case.random(140, 140)} if biased else {})

    def ours(**given):
        torch.manual_seed(11)
        return seqfuse.attention(**given, **options, dropout_p=0.25)

    with seqfuse.use_backend(backend):
        assert_accurate(
            ours, lambda **t: reference.attention(**t, **options, dropped=factors), tensors
        )


def test_dropout_masks_are_fair_and_unrelated():
    kept = (dropout_factors(Case((128,), samples=3, heads=4), 0.3) > 0).double()
    noise = 4 / kept.numel() ** 0.5  # four standard deviations of a correlation
    assert abs(kept.mean() - 0.7) < noise / 2
    for dim in range(4):
        neighbours = torch.stack([kept.flatten(), kept.roll(1, dim).flatten()])
        assert abs(torch.corrcoef(neighbours)[0, 1]) < noise


@backends
def test_each_call_draws_anew_and_everything_can_be_dropped(backend):
    tensors = Case((9,)).qkv()
    with seqfuse.use_backend(backend):
        first, second = (seqfuse.attention(**tensors, dropout_p=0.5) for _ in range(2))
        assert not torch.equal(first, second)
        assert not seqfuse.attention(**tensors, dropout_p=1.0).any()
