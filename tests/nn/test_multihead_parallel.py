"""`MultiheadAttention` on sequence shards."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

import seqfuse
from tests.support import DEVICE
from tests.support.compare import evaluate
from tests.support.multihead import Call, check, draw, on_shards
from tests.support.ranks import on_ranks

PARALLEL = seqfuse.SequenceParallel()


def random_calls(seeds, backend):
    for seed in seeds:
        # Each rank rounds its own part of a weight's gradient, which one device does not.
        call = replace(draw(seed), dtype=torch.float32 if backend == "fused" else torch.float64)
        with seqfuse.use_backend(backend):
            check(call, PARALLEL, (lambda n: (n // 3, 0, n - n // 3)) if seed % 2 else None)


@pytest.mark.parametrize(("seeds", "backend"), [(range(80), "torch"), (range(80, 88), "fused")])
def test_random_calls(seeds, backend):
    on_ranks(3, random_calls, seeds, backend)


def appended_keys():
    call = Call(queries=6, keys=4, sharing="kv", add_bias_kv=True, add_zero_attn=True)
    for need_weights in (False, True):
        for padding in (None, "bool"):
            options = {"need_weights": need_weights, "key_padding_mask": padding}
            check(replace(call, causal="alone", **options), PARALLEL)


def test_keys_are_appended_once():
    on_ranks(3, appended_keys)


def dropout():
    """Both paths drop what one device's kernels drop, so equal seeds repeat no mask."""
    call, results = Call(queries=7), []
    single, tensors = call.layer().train(), call.inputs()
    layer = seqfuse.convert(copy.deepcopy(single), PARALLEL)
    weighing = replace(call, need_weights=True)
    for run in (
        lambda **t: call.run(single, **t),
        *(on_shards(c, layer) for c in (call, weighing)),
    ):
        torch.manual_seed(1)
        results.append(evaluate(lambda run=run, **t: run(**t)[0], tensors))
    torch.testing.assert_close(results[1:], results[:1] * 2)


def test_dropout():
    on_ranks(3, dropout)


def refusals(need_weights):
    layer, last = Call().layer(parallel=PARALLEL), dist.get_rank() == 2
    x = torch.ones(2, 3, 16, device=DEVICE)
    mask = torch.zeros(9, 9, device=DEVICE)

    def refused(kind, message, query=x, **options):
        with pytest.raises(kind, match=message):
            layer(query, x, x, **{"need_weights": need_weights} | options)

    refused(AssertionError if last else ValueError, "embed_dim", x[..., :8] if last else x)
    refused(RuntimeError, r"attn_mask must be \[L, S\] = \[9, 9\]", attn_mask=mask[:3, :3])
    refused(RuntimeError, "attn_mask must be", attn_mask=mask[:1])
    refused(AssertionError, "key_padding_mask must have shape", key_padding_mask=mask[:2, :3])
    refused(ValueError, "disagree on attn_mask", attn_mask=mask if last else None)
    refused(ValueError, "disagree on need_weights", need_weights=last)
    refused(ValueError, "disagree on is_causal", is_causal=last)
    assert layer(x, x, x, need_weights=need_weights)[0].shape == x.shape


@pytest.mark.parametrize("need_weights", [False, True])
def test_every_rank_raises(need_weights):
    on_ranks(3, refusals, need_weights)


def copied_with_its_group():
    parallel = seqfuse.SequenceParallel(dist.group.WORLD)
    layer = torch.nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True, device=DEVICE)
    single = torch.nn.TransformerEncoder(layer, 2)
    model = torch.nn.TransformerEncoder(seqfuse.convert(layer, parallel), 2)
    x = torch.randn(2, 7, 8).to(DEVICE)
    with torch.no_grad():
        got = seqfuse.gather(model.eval()(seqfuse.split(x, 1)), 1)
        torch.testing.assert_close(got, single.eval()(x))


def test_an_encoder_copies_a_layer_that_holds_a_group():
    on_ranks(3, copied_with_its_group)
