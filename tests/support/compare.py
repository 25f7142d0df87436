"""The accuracy rule as an assertion."""

import torch

from seqfuse.tools.accuracy import cotangent, evaluate, worst_error

__all__ = ["assert_accurate", "cotangent", "evaluate"]


def assert_accurate(ours, reference, tensors, terms=0.0):
    """`ours` and `reference` are functions of `tensors`. `terms` is as in `worst_error`."""
    got, plain = evaluate(ours, tensors), evaluate(reference, tensors)
    truth = evaluate(reference, tensors, torch.float64)
    assert got.keys() == truth.keys()
    for name, expected in plain.items():
        assert (got[name].shape, got[name].dtype) == (expected.shape, expected.dtype), name
    error = worst_error(got, plain, truth, next(iter(tensors.values())).dtype, terms)
    assert error.ours <= error.limit, (
        f"{error.name}: error {error.ours:.3g}, and plain PyTorch's is {error.plain:.3g}"
    )
