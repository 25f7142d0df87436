"""`scaled_dot_product_attention` against torch's."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import seqfuse
from seqfuse import scaled_dot_product_attention as ours
from tests.support import DEVICE
from tests.support.cases import DTYPES
from tests.support.compare import assert_accurate, evaluate


def theirs(**arguments):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(**arguments)


def tensors_of(q, k, v, dtype=torch.float32):
    shapes = {"query": q, "key": k, "value": v}
    return {name: torch.randn(shape).to(DEVICE, dtype) for name, shape in shapes.items()}


def check(tensors, **options):
    assert_accurate(lambda **t: ours(**t, **options), lambda **t: theirs(**t, **options), tensors)


def check_random(seed, dtype):
    rng = random.Random(seed)
    leading = [rng.randint(1, 2) for _ in range(rng.randint(0, 3))]
    gqa = bool(leading) and rng.random() < 0.4
    queries, keys, width = rng.randint(1, 9), rng.randint(1, 9), rng.choice([3, 8, 16])

    def broadcast(shape, least=0):
        kept = shape[rng.choice([0, 0, rng.randint(0, len(shape) - least)]) :]
        return [size if rng.random() < 0.75 else 1 for size in kept]

    q, k, v = (broadcast(leading, gqa) for _ in range(3))
    if gqa:
        q[-1], k[-1] = 6, rng.choice([1, 2, 3, 6])
        v[-1] = rng.choice([k[-1], k[-1], 2])
    outputs = rng.choice([width, width, 5, 20])
    tensors = tensors_of((*q, queries, width), (*k, keys, width), (*v, keys, outputs), dtype)
    kind = rng.choice([None, "causal", "bool", "float"])
    if kind in ("bool", "float"):
        scores = [*torch.broadcast_shapes(q, [*k[:-1], 6] if gqa else k), queries, keys]
        mask = torch.randn(broadcast(scores, 2)).to(DEVICE, dtype)
        tensors["attn_mask"] = mask > -0.5 if kind == "bool" else mask
    check(tensors, is_causal=kind == "causal", scale=rng.choice([None, 0.2]), enable_gqa=gqa)


@pytest.mark.parametrize("seed", range(200))
def test_random_calls(seed):
    check_random(seed, torch.float64)


@pytest.mark.more(except_for=8)
@pytest.mark.parametrize("seed", range(200, 224))
def test_random_calls_on_the_kernels(seed, launches):
    with seqfuse.use_backend("triton"):
        check_random(seed, DTYPES[seed % 3])
    assert sum(name.endswith("_forward") for name in launches) == 1


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("empty", range(6), ids=["B", "heads", "L", "S", "E", "Ev"])
def test_empty_sizes(empty, masked, backend):
    b, h, queries, keys, e, ev = (n * (i != empty) for i, n in enumerate((2, 3, 4, 5, 8, 6)))
    tensors = tensors_of((b, h, queries, e), (b, h, keys, e), (b, h, keys, ev))
    tensors |= {"attn_mask": torch.randn(queries, keys).to(DEVICE)} if masked else {}

    def formula(query, key, value, attn_mask=0):
        return (query @ key.mT / max(e, 1) ** 0.5 + attn_mask).softmax(-1) @ value

    with seqfuse.use_backend(backend):
        assert_accurate(ours, formula, tensors)
        torch.testing.assert_close(ours(**tensors), theirs(**tensors))


def test_a_mask_and_is_causal_both_apply():
    tensors, mask = tensors_of((2, 4, 8), (2, 6, 8), (2, 6, 8)), torch.randn(4, 6).to(DEVICE) > 0
    got = ours(**tensors, attn_mask=mask, is_causal=True)
    torch.testing.assert_close(got, theirs(**tensors, attn_mask=mask.tril()))


@pytest.mark.parametrize(("build", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 2)])
def test_causal_bias_objects(build, diagonal):
    tensors = tensors_of((2, 4, 8), (2, 6, 8), (2, 6, 8))
    mask = torch.ones(4, 6, dtype=torch.bool, device=DEVICE).tril(diagonal)
    got = ours(**tensors, attn_mask=build(4, 6))
    torch.testing.assert_close(got, theirs(**tensors, attn_mask=mask))
    with pytest.raises(RuntimeError, match="CausalBias for lengths"):
        ours(**tensors, attn_mask=build(4, 4))


def test_dropout():
    q, identity = torch.zeros(2, 2, 32, 32, device=DEVICE), torch.eye(32, device=DEVICE)
    weights = ours(q, q, identity, dropout_p=0.25)
    kept = weights[weights != 0]
    assert abs(len(kept) / weights.numel() - 0.75) < 0.03
    torch.testing.assert_close(kept, torch.full_like(kept, 1 / 32 / 0.75))


def test_the_output_is_laid_out_like_the_query():
    q = torch.randn(2, 3, 4, 8).to(DEVICE)
    assert ours(q, q, q).is_contiguous()
    assert ours(*[q.transpose(1, 2)] * 3).transpose(1, 2).is_contiguous()


def test_autocast():
    tensors = tensors_of((2, 4, 8), (2, 6, 8), (2, 6, 8))
    tensors["key"] = tensors["key"].bfloat16()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        torch.testing.assert_close(ours(**tensors), theirs(**tensors), rtol=0.02, atol=0.02)


def test_meta_tensors_and_checkpointing():
    tensors = tensors_of((2, 4, 8), (2, 6, 8), (2, 6, 3))
    assert ours(*(t.to("meta") for t in tensors.values())).shape == (2, 4, 3)

    def checkpointed(**t):
        return torch.utils.checkpoint.checkpoint(ours, **t, use_reentrant=False)

    torch.testing.assert_close(evaluate(checkpointed, tensors), evaluate(theirs, tensors))


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("query", {"query": torch.ones(8)}),
        ("query", {"query": torch.ones(4, 3, 8).long()}),
        ("key", {"key": torch.ones(4, 5, 6)}),
        ("key", {"key": torch.ones(4, 5, 8).double()}),
        ("value", {"value": torch.ones(4, 6, 8)}),
        ("enable_gqa", {"key": torch.ones(2, 5, 8)}),
        ("must divide", {"key": torch.ones(3, 5, 8), "enable_gqa": True}),
        ("attn_mask", {"attn_mask": torch.ones(3, 4)}),
        ("attn_mask", {"attn_mask": torch.ones(2, 4, 3, 5)}),
        ("attn_mask", {"attn_mask": torch.ones(3, 5).long()}),
        ("attn_mask", {"attn_mask": [[True]]}),
        ("is_causal", {"is_causal": 1}),
    ],
)
def test_bad_calls_raise_torchs_types(message, changes):
    good = {"query": torch.ones(4, 3, 8), "key": torch.ones(4, 5, 8), "value": torch.ones(4, 5, 8)}
    with pytest.raises((RuntimeError, TypeError)) as stock:
        theirs(**good | changes)
    with pytest.raises(stock.type, match=message):
        ours(**good | changes)
