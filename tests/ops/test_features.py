"""Every feature on every backend under every strategy gives the formula, or is refused by name."""

from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch

import seqfuse
from seqfuse.comm.plans import registry
from seqfuse.comm.plans.heads import HeadsPlan
from seqfuse.layout import dropout
from seqfuse.layout.sparse.rules import BOXES
from seqfuse.layout.spec import GLOBAL_TOKENS, MASKED_WINDOW, SPARSE
from seqfuse.ops import api, options
from seqfuse.ops.backends import selection
from tests.support import DEVICE, TRITON_BACKENDS, flash_stand_in, patterns, reference
from tests.support.cases import Case, check_attention, check_block
from tests.support.compare import assert_accurate
from tests.support.ranks import on_ranks
from tests.support.sharded import sharded

CASE = Case((10,), heads=2, head_dim=8, dtype=torch.float16)
STRATEGIES = (None, "auto", *registry.KINDS)


def varied(**changes):
    return lambda backend, on: check_attention(
        replace(CASE, **changes), backend, on(seqfuse.attention)
    )


def with_norm(backend, on):
    check_block(replace(CASE, norm=True), backend, on(seqfuse.attention_block))


def with_bias(backend, on):
    check_attention(CASE, backend, on(seqfuse.attention), bias=CASE.random(10, 10))


def with_replicated(backend, on):
    check_attention(CASE, backend, on(seqfuse.attention, replicated=(2, 1)))


def with_lse(backend, on):
    """Without gradients, which are a feature of their own."""
    tensors = CASE.qkv()
    with seqfuse.use_backend(backend):
        got = on(seqfuse.attention)(**tensors, return_lse=True)[1]
    wide = {name: tensor.double() for name, tensor in tensors.items()}
    truth = reference.attention(**wide, return_lse=True)[1]
    torch.testing.assert_close(got.double(), truth, rtol=0, atol=2e-3)


def with_dropout(backend, on):
    places = (torch.arange(n, dtype=torch.int32, device=DEVICE) for n in (2, 2, 10, 10))
    torch.manual_seed(1)
    kept = dropout.keep_mask(
        dropout.new_seed(DEVICE), 0.25, *torch.meshgrid(*places, indexing="ij")
    )

    def ours(**tensors):
        torch.manual_seed(1)
        return on(seqfuse.attention)(**tensors, dropout_p=0.25)

    with seqfuse.use_backend(backend):
        assert_accurate(ours, partial(reference.attention, dropped=kept / 0.75), CASE.qkv())


def with_packed_keys(backend, on):
    def packed(q, k, v, parallel=None, **_):
        request = api.Request(key_lengths=[4, 6], packed=True, parallel=parallel)
        return api.attend(q, k, v, request)[0]

    def formula(q, k, v):
        pieces = q.split(1), k.split([4, 6], 1), v.split([4, 6], 1)
        return torch.cat(list(map(reference.attention, *pieces)))

    tensors = CASE.qkv()
    tensors |= {name: tensors[name][:1] for name in "kv"}
    with seqfuse.use_backend(backend):
        assert_accurate(on(packed), formula, tensors)


def with_pattern(tensors=(), ends=(0, 0), **pattern):
    def check(backend, on):
        formula = partial(patterns.attention, **pattern, replicated=ends)
        ours = partial(on(seqfuse.attention, replicated=ends), **pattern)
        given = CASE.qkv() | {name: CASE.random(*shape) for name, shape in tensors}
        with seqfuse.use_backend(backend):
            assert_accurate(ours, formula, given)

    return check


def with_cache(backend, on):
    def second_chunk(q, k, v):
        cache, attend = seqfuse.KVCache(), on(seqfuse.attention)
        attend(q=q[:, :5], k=k[:, :5], v=v[:, :5], cache=cache)
        cache.commit()
        return attend(q=q[:, 5:], k=k[:, 5:], v=v[:, 5:], cache=cache)

    def formula(q, k, v):
        k, v = (torch.cat([t[:, :5].detach(), t[:, 5:]], 1) for t in (k, v))
        return reference.attention(q[:, 5:], k, v)

    with seqfuse.use_backend(backend):
        assert_accurate(second_chunk, formula, CASE.qkv())


NEAR = seqfuse.Sliding(2, 1)
SPARSE_USES = {
    "Neighborhood": with_pattern(pattern=seqfuse.Neighborhood(3)),
    "Sliding": with_pattern(pattern=NEAR),
    "ChunkCausal": with_pattern(pattern=seqfuse.ChunkCausal(3)),
    "BlockSparse": with_pattern(pattern=seqfuse.BlockSparse(torch.tensor([[[[1], [0]]]]), (6,))),
    "TopBlocks": with_pattern(pattern=seqfuse.TopBlocks((4,), 0.5)),
    "Packed": with_pattern(pattern=seqfuse.Packed([3, 7])),
    "relative_bias": with_pattern([("relative_bias", (2, 5))]),
    GLOBAL_TOKENS: with_pattern(ends=(1, 1), window=(4,), grid=(8,)),
    MASKED_WINDOW: with_pattern([("bias", (10, 10))], window=(4,)),
    "cache": with_cache,
}
USES = SPARSE_USES | {
    "window": varied(window=(4,), shift=(1,)),
    "causal": varied(causal=True),
    "bias": with_bias,
    "key_lengths": varied(key_lengths=(7, 2)),
    "packed keys": with_packed_keys,
    "dropout_p": with_dropout,
    "qk_norm": with_norm,
    "rope": varied(rope="halves"),
    "return_lse": with_lse,
    "replicated": with_replicated,
    "softcap": varied(softcap=0.7),
    options.GROUPED_HEADS: varied(key_heads=1),
    options.LSE_GRADIENT: varied(lse=True),
}


def outcome(feature, backend, strategy):
    """ "right", or the refusal. A wrong number raises."""

    def on(op, **layout):
        return (
            partial(op, **layout)
            if strategy is None
            else sharded(op, seqfuse.SequenceParallel(None, 1, strategy), **layout)
        )

    try:
        with flash_stand_in.installed():
            USES[feature](backend, on)
    except ValueError as error:
        return str(error)
    return "right"


def outcomes(backend, strategy):
    return {feature: outcome(feature, backend, strategy) for feature in USES}


def test_every_feature_is_tried_and_every_list_names_only_those():
    declared = {option.feature for option in options.TABLE.values() if option.feature}
    assert set(USES) == declared | SPARSE | {options.GROUPED_HEADS, options.LSE_GRADIENT}
    backends = [selection.instance(name) for name in selection.NAMES if name != "auto"]
    assert all(backend.features <= set(USES) for backend in backends)
    assert all(plan.features <= {*USES, options.NO_LSE} for plan in registry.KINDS.values())


def tier(backend, strategy):
    if backend not in TRITON_BACKENDS:
        return pytest.mark.more if strategy and backend == "flash" else ()
    in_ci = (backend, strategy) in (("fused", None), ("triton", "heads"), ("triton", "halo"))
    return pytest.mark.more if in_ci else pytest.mark.slow


@pytest.mark.parametrize(
    ("backend", "strategy"),
    [pytest.param(b, s, marks=tier(b, s)) for b in selection.NAMES for s in STRATEGIES],
)
def test_right_numbers_or_a_refusal(backend, strategy):
    by_rank = on_ranks(2, outcomes, backend, strategy) if strategy else [outcomes(backend, None)]
    refused = (
        {"bias", "dropout_p", "softcap", options.LSE_GRADIENT} if backend == "flash" else set()
    )
    refused |= set(SPARSE_USES) - {"cache"} if backend == "flash" else set()
    refused |= set(SPARSE_USES) if strategy == "ring" else set()
    refused |= {"packed keys"} if strategy else set()
    if strategy == "windows":
        refused |= set(SPARSE_USES) - {"relative_bias", MASKED_WINDOW}
    # What `halo` takes beside a pattern is in tests/sparse.
    lacks_pattern = set(USES) - BOXES - refused if strategy == "halo" else set()
    for found in by_rank:
        wrong = {feature for feature, result in found.items() if result != "right"}
        assert wrong == refused | lacks_pattern
        assert all("the strategy 'halo'" in found[feature] for feature in lacks_pattern)
        for feature in refused - (set(USES) - BOXES if strategy == "halo" else set()):
            assert feature.removeprefix("a ") in found[feature]


def without_causal_heads():
    with mock.patch.object(HeadsPlan, "features", HeadsPlan.features - {"causal"}):
        with seqfuse.explain() as records:
            assert outcome("causal", "torch", "auto") == "right"
        return records[0].strategy, outcome("causal", "torch", "heads")


def test_auto_passes_over_a_strategy_that_lacks_a_feature():
    for chosen, refusal in on_ranks(2, without_causal_heads):
        assert chosen in ("ring", "windows")
        assert refusal == "the strategy 'heads' does not take causal"


def test_auto_passes_over_a_backend_that_lacks_a_feature():
    triton = selection.instance("triton")
    with (
        mock.patch.object(selection, "default_backend", return_value="triton"),
        mock.patch.object(triton, "features", triton.features - {"softcap"}),
        seqfuse.explain() as records,
    ):
        assert outcome("causal", "auto", None) == outcome("softcap", "auto", None) == "right"
    assert [record.backend for record in records] == ["triton", "torch"]
