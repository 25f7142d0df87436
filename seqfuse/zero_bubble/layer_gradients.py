"""The gradients of a linear layer's parameters, from its input and cotangent as rows."""

import torch
from torch import Tensor


def as_rows(x: Tensor) -> Tensor:
    """`[..., C]` as `[rows, C]`, also when it is empty."""
    return x.reshape(x.shape[:-1].numel(), x.shape[-1])


def weight_gradient(x: Tensor, dy: Tensor, grad: Tensor | None = None) -> Tensor:
    """dyᵀx of two matrices, added to `grad` if there is one."""
    if grad is None:
        return dy.T @ x
    if grad.dtype != x.dtype:  # under autocast
        return grad.add_(dy.T @ x)
    return torch.addmm(grad, dy.T, x, out=grad)


def bias_gradient(dy: Tensor) -> Tensor:
    return dy.sum(0)
