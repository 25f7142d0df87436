"""What reaches `seqfuse.attention` for each mask of transformers, and what that costs."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, masking_utils

import seqfuse
from seqfuse.integrations.transformers import layer
from seqfuse.integrations.transformers.mask import LazyMask, create_mask
from seqfuse.integrations.transformers.recognition import recognise
from tests.integrations.transformers_models import WINDOW, batch, generated, tiny
from tests.support.compare import assert_accurate
from tests.support.environment import run_code

MODULE = torch.nn.Identity()
FUNCTIONS = {
    "causal": masking_utils.causal_mask_function,
    "full": masking_utils.bidirectional_mask_function,
    "sliding": masking_utils.sliding_window_causal_mask_function(3),
    "around": masking_utils.sliding_window_bidirectional_mask_function(2),
    "chunked": masking_utils.chunked_causal_mask_function(3, torch.tensor([0, 1])),
}
# q_length, kv_length, q_offset, kv_offset
SIZES = {
    "no cache": (9, 9, 0, 0),
    "step": (1, 9, 8, 0),
    "chunk": (3, 9, 6, 0),
    "sliding cache": (2, 5, 7, 4),
    "static prompt": (4, 9, 0, 0),
    "static chunk": (3, 9, torch.tensor(4), 0),
    "static step": (1, 9, torch.tensor(6), 0),
}
PADDINGS = {
    "none": None,
    "right": torch.arange(9) < torch.tensor([[9], [5]]),
    "left": torch.arange(9) >= torch.tensor([[0], [3]]),
}


def attention(q, k, v, mask=None, **keywords):
    return AttentionInterface()["seqfuse"](MODULE, q, k, v, mask, **keywords)[0]


def formula(q, k, v, allowed, position_bias=0.0, sinks=None):
    """A query that sees no key gives zeros."""
    k, v = (t.repeat_interleave(q.shape[1] // k.shape[1], 1) for t in (k, v))
    scores = (q @ k.mT * q.shape[3] ** -0.5 + position_bias).masked_fill(~allowed, -1e30)
    if sinks is not None:
        scores = torch.cat([scores, sinks], 3)
    return ((scores.softmax(3)[..., : k.shape[2]] * allowed) @ v).transpose(1, 2)


def operands(queries, keys):
    shapes = {"q": (2, 4, queries, 8), "k": (2, 2, keys, 8), "v": (2, 2, keys, 8)}
    return {name: torch.randn(shape) for name, shape in shapes.items()}


def without_attending():
    """For what this package adds to `seqfuse.attention`, which has tests of its own."""
    return mock.patch.object(layer, "attend", lambda q, k, v, request: (q, None))


@contextlib.contextmanager
def requests():
    """Yields a list of each call's number of keys, and its `Request`."""
    seen, attend = [], layer.attend

    def spy(q, k, v, request):
        seen.append((k.shape[1], request))
        return attend(q, k, v, request)

    with mock.patch.object(layer, "attend", spy):
        yield seen


@pytest.mark.parametrize("may_read", [True, False])
@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("function", FUNCTIONS)
def test_against_the_dense_mask_of_transformers(function, sizes, may_read):
    queries, keys = SIZES[sizes][:2]
    for padding, has_bias in itertools.product(PADDINGS.values(), (False, True)):
        arguments = 2, *SIZES[sizes], FUNCTIONS[function], padding
        allowed = masking_utils.sdpa_mask(*arguments, allow_is_causal_skip=False)
        tensors = operands(queries, keys)
        if has_bias:
            tensors["position_bias"] = torch.randn(1, 4, queries, keys)
        with mock.patch.object(layer, "is_tracing", lambda _: not may_read):
            assert_accurate(
                lambda arguments=arguments, **t: attention(mask=create_mask(*arguments), **t),
                lambda allowed=allowed, **t: formula(allowed=allowed, **t),
                tensors,
            )
        assert torch.equal(create_mask(*arguments).entries(), masking_utils.eager_mask(*arguments))


@pytest.mark.parametrize("may_read", [True, False])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_offsets_of_packed_sequences_narrow_any_mask(function, may_read):
    offsets = torch.tensor([0, 4, 4, 9, 10, 18], dtype=torch.int32)
    runs = torch.repeat_interleave(offsets.diff()).view(2, 1, 9)
    for padding, has_bias in itertools.product(PADDINGS.values(), (False, True)):
        arguments = 2, *SIZES["no cache"], FUNCTIONS[function], padding
        allowed = masking_utils.sdpa_mask(*arguments, allow_is_causal_skip=False)
        allowed = allowed & (runs[..., None] == runs[:, :, None])
        tensors = operands(9, 9) | ({"position_bias": torch.randn(1, 4, 9, 9)} if has_bias else {})
        with mock.patch.object(layer, "is_tracing", lambda _: not may_read):
            assert_accurate(
                lambda a=arguments, **t: attention(
                    mask=create_mask(*a), cu_seq_lens_q=offsets, **t
                ),
                lambda allowed=allowed, **t: formula(allowed=allowed, **t),
                tensors,
            )


@pytest.mark.parametrize(
    ("keywords", "pattern"),
    [
        ({}, (-1, -1)),
        ({"is_causal": True}, (-1, 0)),
        ({"is_causal": True, "sliding_window": 3}, (2, 0)),
        ({"sliding_window": 3}, (2, 2)),
    ],
)
def test_without_a_mask_the_keywords_count(keywords, pattern):
    allowed = seqfuse.Sliding(*pattern).mask((9,))[-4:]  # the last query lies on the last key
    assert_accurate(
        lambda **tensors: attention(**tensors, **keywords),
        lambda **tensors: formula(**tensors, allowed=allowed),
        operands(4, 9) | {"sinks": torch.randn(2, 4, 4, 1)},
    )


def test_learned_queries_and_larger_values():
    tensors = operands(4, 9) | {"q": torch.randn(1, 4, 4, 8), "v": torch.randn(2, 2, 9, 12)}
    assert_accurate(attention, lambda **t: formula(**t, allowed=torch.tensor(True)), tensors)


@pytest.mark.parametrize(
    ("function", "sides"),
    [
        (lambda b, h, q, k: abs(q - k) < 3, (2, 2)),
        (lambda b, h, q, k: (q - k >= 0) & (k + 4 > q), (3, 0)),
        (lambda b, h, q, k: k < q, None),
        (lambda b, h, q, k: k <= 3, None),
        (lambda b, h, q, k: abs(q - k) > 2, None),
        (lambda b, h, q, k: (k <= q) | (q <= k), None),
        (lambda b, h, q, k: q == k, None),
        (lambda b, h, q, k: k <= q + h, None),
        (lambda b, h, q, k: k <= q if b == 0 else q <= k, None),
        (lambda b, h, q, k: torch.logical_not(k <= q), None),
        (lambda b, h, q, k: PADDINGS["left"][b, q] == PADDINGS["left"][b, k], None),
    ],
)
def test_only_windows_are_recognised_in_a_custom_function(function, sides):
    rule = recognise(function, is_custom=True)
    assert (rule and (rule.left, rule.right)) == sides


@pytest.mark.parametrize("kind", ["plain", "right", "left", "packed"])
@pytest.mark.parametrize("name", ["gemma2", "modernbert"])
def test_nothing_grows_with_the_square_of_the_tokens(name, kind):
    def largest_allocation(tokens):
        inputs, _ = batch(kind, tokens)
        with without_attending(), torch.profiler.profile(profile_memory=True) as profile:
            model(**inputs)
        return max(event.self_cpu_memory_usage for event in profile.events())

    model = tiny(name)
    assert largest_allocation(2048) <= 2.1 * largest_allocation(1024) < 2048**2


def test_the_arguments_are_our_own():
    model, seen = tiny("gemma2"), {}
    for kind in ("ones", "right", "left", "packed"):
        with requests() as calls:
            model(**batch(kind)[0])
        (_, sliding), (_, seen[kind]) = calls
        assert (sliding.pattern, sliding.softcap) == (seqfuse.Sliding(WINDOW - 1, 0), 1.0)
        assert seen[kind].causal
    assert seen["ones"].bias is seen["ones"].key_lengths is seen["ones"].pattern is None
    assert (seen["right"].key_lengths.tolist(), seen["right"].bias) == ([12, 7], None)
    assert seen["left"].bias.shape == (2, 1, 1, 12)
    assert (seen["packed"].pattern.lengths.tolist(), seen["packed"].bias) == (
        [5, 1, 6, 10, 2],
        None,
    )


def test_a_static_cache_is_cut_to_its_filled_length():
    with requests() as calls:
        generated(
            tiny("llama", num_hidden_layers=1), batch("left")[0], cache_implementation="static"
        )
    assert [keys for keys, _ in calls] == [12, 13, 14, 15, 16, 17]


class Reads(TorchFunctionMode):
    """Counts what would make the host wait for a GPU."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += func.__name__ in ("tolist", "item", "cpu", "__bool__", "__int__", "__index__")
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("kind", ["plain", "right", "left", "packed"])
def test_the_host_reads_once_for_all_layers(kind):
    model, (inputs, _) = tiny("llama", num_hidden_layers=3), batch(kind)
    with without_attending(), Reads() as reads:
        model(**inputs | {"use_cache": True})
    assert reads.count == 1


def test_a_mask_stays_lazy_when_it_is_moved_and_keeps_what_is_written_into_it():
    mask = create_mask(2, 9, 9, attention_mask=PADDINGS["left"])
    for moved in (mask.to("cpu").contiguous().detach(), mask.to("meta"), mask.to(torch.bfloat16)):
        assert (type(moved), moved.shape, moved.built) == (LazyMask, (2, 1, 9, 9), None)
    assert mask.to("meta").rule.real.is_meta
    with pytest.warns(UserWarning, match="mask was read outside seqfuse"):
        mask[:, :, :] = 0
    tensors = operands(9, 9)
    torch.testing.assert_close(attention(**tensors, mask=mask), attention(**tensors))


OFFSETS = torch.tensor([0, 4, 18])


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"head_mask": torch.ones(4)}, NotImplementedError, "head_mask in Identity"),
        ({"block_indices": torch.ones(4)}, NotImplementedError, "block_indices in Identity"),
        ({"indices": torch.ones(4)}, NotImplementedError, "indices only with a dense mask"),
        ({"mask": object()}, TypeError, "attention_mask must be a tensor"),
        ({"sliding_window": 0}, ValueError, "sliding_window must be a positive integer"),
        ({"cu_seq_lens_q": OFFSETS[:2]}, ValueError, "must rise from 0 to the 18 tokens"),
        (
            {"cu_seq_lens_q": OFFSETS, "cu_seq_lens_k": torch.tensor([0, 5, 18])},
            NotImplementedError,
            "cu_seq_lens_k to equal cu_seq_lens_q",
        ),
        (
            {"cu_seq_lens_q": OFFSETS, "q": torch.ones(2, 4, 3, 8)},
            NotImplementedError,
            "3 queries and 9 keys",
        ),
    ],
)
def test_refusals(keywords, error, message):
    with pytest.raises(error, match=message):
        attention(**operands(9, 9) | keywords)


@pytest.mark.slow
def test_the_other_integrations_do_not_import_transformers():
    run_code("import sys, seqfuse.integrations; assert 'transformers' not in sys.modules")
