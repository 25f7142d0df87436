"""Checks that B and W together give one backward's gradients, with one backward's work."""

import torch
from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight
from torch.testing import assert_close

from seqfuse.compat.colossalai import backward_b, backward_w
from tests.support.counting import counted


def ours(loss, x, model):
    backward_b(loss, x, model)
    return lambda: backward_w(loss, model)


def pipelining(loss, x, model):
    _, groups = stage_backward_input([loss], None, [x], model.parameters())
    return lambda: stage_backward_weight(model.parameters(), groups)


# In torch 2.11, pipelining's W copies the cotangents, and has freed a stage's last Python node.
SPLITS = (ours, pipelining) if torch.__version__ >= "2.13" else (ours,)


def assert_splits(model, x, splits=SPLITS, call=None, quiet=True):
    """Returns the work of B and of W."""

    def start():
        model.zero_grad()
        torch.manual_seed(1)
        leaf = x.clone().requires_grad_()
        return (model if call is None else call)(leaf).square().sum(), leaf

    loss, leaf = start()
    with counted() as whole:
        loss.backward()
    expected = leaf.grad, [p.grad for p in model.parameters()]
    for split in splits:
        loss, leaf = start()
        with counted() as b:
            run_w = split(loss, leaf, model)
        assert all(p.grad is None for p in model.parameters())
        assert_close(leaf.grad, expected[0])
        with counted() as w:
            run_w()
        assert_close((leaf.grad, [p.grad for p in model.parameters()]), expected)
        assert (b + w).totals == whole.totals, split.__name__
        assert not (quiet and w.sent)
    return b, w
