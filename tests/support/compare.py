"""The accuracy rule: at most twice plain PyTorch's error against float64, plus a floor."""

import torch

# In units of the dtype's epsilon times the largest value. Half precision sums in float32, so one
# rounding is enough; float32 and float64 sum in their own precision, in another order than torch.
FLOOR = {torch.float16: 1, torch.bfloat16: 1, torch.float32: 8, torch.float64: 256}


def evaluate(function, tensors, dtype=None):
    """The outputs of `function(**tensors)`, and every gradient under a seeded random cotangent."""
    leaves = {}
    for name, t in tensors.items():
        if isinstance(t, torch.Tensor) and t.is_floating_point():
            t = t.detach().to(dtype or t.dtype).requires_grad_()
        leaves[name] = t
    outputs = function(**leaves)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    torch.autograd.backward(outputs, [cotangent(output) for output in outputs])
    results = {f"output {i}": output.detach() for i, output in enumerate(outputs)}
    learned = {n: t for n, t in leaves.items() if isinstance(t, torch.Tensor) and t.requires_grad}
    return results | {f"gradient of {name}": t.grad for name, t in learned.items()}


def cotangent(like):
    """The same values in every dtype."""
    values = torch.randn(like.shape, generator=torch.Generator().manual_seed(1))
    return ((values * 32).round() / 32).to(like)


def assert_accurate(ours, reference, tensors):
    """`ours` and `reference` are functions of `tensors`."""
    dtype = next(iter(tensors.values())).dtype
    got, plain = evaluate(ours, tensors), evaluate(reference, tensors)
    truth = evaluate(reference, tensors, torch.float64)
    assert got.keys() == truth.keys()
    for name, expected in truth.items():
        assert (got[name].shape, got[name].dtype) == (expected.shape, plain[name].dtype), name
        finite = expected.isfinite()
        assert torch.equal(got[name][~finite].double(), expected[~finite]), name
        if finite.any():
            error, usual = ((t[name] - expected)[finite].abs().max().item() for t in (got, plain))
            size = max(1.0, expected[finite].abs().max().item())
            limit = 2 * usual + FLOOR[dtype] * torch.finfo(dtype).eps * size
            assert error <= limit, f"{name}: error {error:.3g}, and plain PyTorch's is {usual:.3g}"
