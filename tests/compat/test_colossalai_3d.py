"""The 3D operations on eight ranks, against shards of the dense result."""

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from seqfuse.compat import colossalai
from seqfuse.compat.colossalai import ParallelMode, global_context
from tests.support.counting import counted
from tests.support.ranks import on_ranks

INPUT, WEIGHT, OUTPUT = ParallelMode


def place():
    if not global_context.names:
        colossalai.init_3d_groups(2)
    i, j, k = (global_context.get_local_rank(mode) for mode in (WEIGHT, INPUT, OUTPUT))
    assert dist.get_rank() == i + 2 * j + 4 * k
    return i, j, k


def shard(layout, t):
    i, j, k = place()
    return {
        "X": lambda: t.chunk(4)[2 * i + j].chunk(2, -1)[k],
        "Y": lambda: t.chunk(4)[2 * i + k].chunk(2, -1)[j],
        "W": lambda: t.chunk(2)[k].chunk(4, -1)[2 * j + i],
    }[layout]()


def leaf(t):
    return t.clone().requires_grad_()


def matmuls(m, s, k, n, dtype, tolerances):
    x, w, y = (torch.randn(shape, dtype=dtype) for shape in [(m, s, k), (k, n), (m, s, n)])
    given = {name: shard(name, t).clone() for name, t in zip("XWY", (x, w, y), strict=True)}
    # Each product is also the gradient of the other two. Only this rank's part is computed.
    i, j, depth = place()
    expected = {
        "Y": x.chunk(4)[2 * i + depth] @ w.chunk(2, 1)[j],
        "X": y.chunk(4)[2 * i + j] @ w.chunk(2)[depth].T,
        "W": x.flatten(0, 1).chunk(2, 1)[depth].T @ y.flatten(0, 1).chunk(4, 1)[2 * j + i],
    }
    del x, y
    groups = {"X": INPUT, "W": WEIGHT, "Y": OUTPUT}
    ops = colossalai.Matmul_AB_3D, colossalai.Matmul_ABT_3D, colossalai.Matmul_ATB_3D
    for op, layouts in zip(ops, ("XWY", "YWX", "XYW"), strict=True):
        a, b = leaf(given[layouts[0]]), leaf(given[layouts[1]])
        out = op.apply(a, b, 2, *(groups[layout] for layout in layouts))
        assert [t.shape for t in out.grad_fn.saved_tensors] == [a.shape, b.shape]
        out.backward(given[layouts[2]])
        assert_close([a.grad, b.grad, out], [expected[layout] for layout in layouts], **tolerances)


def vectors(m, s, width, dtype, tolerances):
    i, j, k = place()
    for op, dense in ((colossalai.Add_3D, torch.add), (colossalai.Mul_3D, torch.mul)):
        for layout, modes, block in (("X", (INPUT, OUTPUT), j), ("Y", (OUTPUT, INPUT), k)):
            x, dy, v = (torch.randn(size, dtype=dtype) for size in [(m, s, width)] * 2 + [width])
            expected = dense(x.requires_grad_(), v.requires_grad_())
            expected.backward(dy)
            ours = leaf(shard(layout, x.detach()))
            vector = leaf(v.detach().chunk(4)[2 * block + i] * (1 if j == k else torch.nan))
            out = op.apply(ours, vector, 2, modes[0], WEIGHT, modes[1])
            out.backward(shard(layout, dy))
            assert_close(
                [out, ours.grad], [shard(layout, t) for t in (expected, x.grad)], **tolerances
            )
            wanted = v.grad.chunk(4)[2 * block + i] if j == k else None
            assert_close(vector.grad, wanted, **tolerances)


def sums(m, s, width, dtype, tolerances):
    i, j, k = place()
    x, dy = torch.randn(m, s, width, dtype=dtype), torch.randn(m, s, 1, dtype=dtype)
    for keepdim in (False, True):
        ours, expected = leaf(shard("X", x)), x.sum(-1, keepdim).chunk(4)[2 * i + j]
        out = colossalai.Sum_3D.apply(ours, -1, 2, OUTPUT, keepdim)
        cotangent = dy.chunk(4)[2 * i + j].view_as(out) / 2
        out.backward(cotangent)
        assert_close([out, ours.grad], [expected, shard("X", dy.expand_as(x))], **tolerances)
        assert torch.equal(cotangent, dy.chunk(4)[2 * i + j].view_as(out) / 2)
    matrix = torch.randn(4, 2, dtype=dtype)
    total = scalar = leaf(matrix[2 * i + j, k])
    for arguments in ((2, OUTPUT), (0, 2, INPUT), (2, WEIGHT)):
        total = colossalai.Reduce_3D.apply(total, *arguments)
    total.backward(torch.tensor(3, dtype=dtype))
    assert_close(total, matrix.sum(), **tolerances)
    assert scalar.grad == 3 and scalar == matrix[2 * i + j, k]


def everything(m, s, k, n, dtype, tolerances):
    matmuls(m, s, k, n, dtype, tolerances)
    vectors(m, s, k, dtype, tolerances)
    sums(m, s, k, dtype, tolerances)


def test_small():
    on_ranks(8, everything, 8, 3, 12, 20, torch.float64, {"rtol": 0, "atol": 1e-12})


@pytest.mark.slow
def test_full_size():
    on_ranks(8, everything, 512, 128, 512, 2048, torch.float32, {"rtol": 1e-5, "atol": 1e-2})


def split_and_errors():
    place()
    layer, x = torch.nn.Linear(2, 4, bias=False), torch.randn(2, 3, 4, requires_grad=True)
    product, modes = colossalai.Matmul_AB_3D.apply, (INPUT, WEIGHT, OUTPUT)
    losses = [product(x, layer.weight, 2, *modes).square().sum() for _ in range(2)]
    with counted() as whole:
        expected = torch.autograd.grad(losses[0], [x, layer.weight])
    with counted() as split:
        colossalai.backward_b(losses[1], x, layer), colossalai.backward_w(losses[1], layer)
    assert_close((x.grad, layer.weight.grad), expected)
    assert split.totals == whole.totals
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(product(x, layer.weight, 2, *modes).sum(), x, create_graph=True)
    for call, message in [
        (lambda: product(x, layer.weight.T, 2, *modes), "cannot be multiplied"),
        (lambda: product(x, layer.weight, 3, *modes), "depth must be 2"),
        (lambda: product(x, layer.weight, 2, *modes, 0, -1, 1), "divisible .* output_dim 1"),
        (lambda: product(x, layer.weight, 2, *modes, 3), "input_dim"),
        (lambda: product(x, layer.weight, 2, INPUT, INPUT, OUTPUT), "must differ"),
        (lambda: colossalai.Add_3D.apply(x, torch.ones(4), 2, *modes), "bias must be a vector"),
        (lambda: colossalai.init_3d_groups(3), "needs 27 ranks"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_split_backward_and_errors():
    on_ranks(8, split_and_errors)
    with pytest.raises(ValueError, match="init_3d_groups"):
        colossalai.Reduce_3D.apply(torch.ones(1), 2, INPUT)
    with pytest.raises(ValueError, match="no process group"):
        colossalai.init_3d_groups(2)
