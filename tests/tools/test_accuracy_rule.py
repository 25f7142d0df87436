"""The rule that guards every test, the self-check and the tuner must itself be able to fail."""

import pytest
import torch

from seqfuse.tools.accuracy import evaluate, worst_error
from tests.support import reference

BF16 = torch.bfloat16


def results(keys, dtype=BF16, size=1.0):
    q, k, v = (torch.randn(1, length, 1, 16).to(dtype) for length in (4, keys, keys))
    tensors = {"q": q, "k": k, "v": size * v}
    return (evaluate(reference.attention, tensors, each) for each in (None, torch.float64))


@pytest.mark.parametrize("name", ["output 0", "gradient of q", "gradient of k", "gradient of v"])
@pytest.mark.parametrize(("keys", "factor"), [(43_200, 0.75), (2_100, 0.95)])
def test_small_results_that_are_off_by_a_factor_are_rejected(keys, factor, name):
    plain, truth = results(keys)
    rounded = {key: tensor.to(BF16) for key, tensor in truth.items()}
    assert worst_error(rounded, plain, truth, BF16).share <= 1
    error = worst_error(rounded | {name: factor * truth[name]}, plain, truth, BF16)
    assert (error.name, error.share > 1) == (name, True)


@pytest.mark.parametrize("size", [1e-6, 1.0, 1e6])
def test_a_result_that_is_zero_is_judged_at_the_scale_of_the_others(size):
    """With one key, q has no gradient. Its place may hold a rounding error, and no more."""
    plain, truth = results(1, torch.float32, size)
    assert not truth["gradient of q"].any()
    for error, passes in ((1e-7, True), (1e-4, False)):
        got = plain | {"gradient of q": plain["gradient of q"] + error * min(size, 1)}
        assert (worst_error(got, plain, truth, torch.float32).share <= 1) == passes


def test_nan_is_rejected():
    plain, truth = results(5)
    got = plain | {"output 0": torch.nan * plain["output 0"]}
    assert worst_error(got, plain, truth, BF16).share > 1
