"""How the ops behave under autograd, autocast and checkpointing, and what they keep."""

import numpy as np
import pytest
import torch

import seqfuse
from seqfuse.layout.cache import TABLES
from tests.support import BACKENDS, DEVICE
from tests.support.cases import Case
from tests.support.compare import evaluate
from tests.support.ranks import on_ranks

CASE = Case((4, 5), window=(3, 2), norm=True, rope="adjacent")
every_backend = pytest.mark.parametrize("backend", BACKENDS)


def block_of(case, **more):
    options = case.options() | {"num_heads": case.heads} | more
    return lambda **tensors: seqfuse.attention_block(**tensors, **options)


def test_options_may_be_numpy_numbers_and_lists_that_change_later():
    q, window = CASE.qkv()["q"].requires_grad_(), [np.int64(3), 2]
    out = seqfuse.attention(q, q, q, window=window, scale=np.float32(0.5))
    window[0] = 1
    expected = seqfuse.attention(q, q, q, window=(3, 2), scale=0.5)
    assert torch.equal(*(torch.autograd.grad(y.square().sum(), q)[0] for y in (out, expected)))


def test_the_output_may_be_changed_in_place():
    tensors = CASE.block()
    x, block = tensors["x"].requires_grad_(), block_of(CASE)
    expected = torch.autograd.grad((block(**tensors) + x).sum(), x)
    torch.testing.assert_close(torch.autograd.grad(block(**tensors).add_(x).sum(), x), expected)


def test_backward_runs_on_the_backend_of_its_forward(launches):
    tensors = CASE.block()
    tensors["x"].requires_grad_()
    with seqfuse.use_backend("triton"):
        y = block_of(CASE)(**tensors)
    with seqfuse.use_backend("torch"):
        y.sum().backward()
    assert launches == ["short_forward", "short_backward"]


@every_backend
def test_autocast_is_a_cast_of_the_inputs(backend):
    block, tensors = block_of(CASE), CASE.block()
    with seqfuse.use_backend(backend):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            automatic = evaluate(block, tensors)
        cast = evaluate(
            lambda **given: block(
                **{n: t if "norm" in n else t.bfloat16() for n, t in given.items()}
            ),
            tensors,
        )
    assert automatic["output 0"].dtype == torch.bfloat16
    torch.testing.assert_close(automatic, cast, rtol=0, atol=0)


def saved_per_input_byte(backend, parallel=None):
    def saved(tokens):
        case = Case((tokens // 8, 8), 1, 4, 72, torch.float16, window=(2, 8), norm=True)
        tensors, storages = case.block(), {}
        tensors["x"].requires_grad_()

        def pack(t):
            storages[t.untyped_storage().data_ptr()] = t.untyped_storage().nbytes()
            return t

        with (
            seqfuse.use_backend(backend),
            torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t),
        ):
            block_of(case, parallel=parallel)(**tensors)
        return sum(storages.values()), tensors["x"].nbytes

    (small, small_input), (large, large_input) = saved(16), saved(48)
    return (large - small) / (large_input - small_input)


@every_backend
def test_every_backend_keeps_the_same_tensors(backend):
    lse = 4 / (72 * 2)
    assert saved_per_input_byte(backend) == pytest.approx(1 + 3 + 1 + lse)
    for strategy, outputs in (("heads", 2), ("windows", 1)):  # no window crosses these shards
        parallel = seqfuse.SequenceParallel(strategy=strategy)
        on_shards = on_ranks(2, saved_per_input_byte, backend, parallel)
        assert on_shards == pytest.approx([1 + 3 + outputs + lse] * 2)


@every_backend
def test_a_repeated_call_builds_no_table(backend):
    case = Case((5, 7), window=(2, 3), shift=(1, 1), rope="adjacent", rope_shape=(7, 1, 4))
    with seqfuse.use_backend(backend):
        evaluate(block_of(case), case.block())
        builds = TABLES.builds
        evaluate(block_of(case), case.block())
    assert TABLES.builds == builds
