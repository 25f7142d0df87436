import math
from functools import partial

import numpy
import pytest
import torch

from seqfuse import Rope
from seqfuse.compat.opensora import RotaryEmbedding
from tests.support import reference


def turned(x, angles, pairs):
    """Rotation as multiplication by a complex phase."""
    a, b = (x[..., 0::2], x[..., 1::2]) if pairs == "adjacent" else x.chunk(2, -1)
    z = torch.complex(a, b) * torch.polar(torch.ones_like(angles), angles)
    both = torch.view_as_real(z)
    return both.flatten(-2) if pairs == "adjacent" else both.mT.flatten(-2)


def speeds(dim, theta=10000.0):
    return torch.tensor([theta ** (-2 * m / dim) for m in range(dim // 2)])


@pytest.mark.parametrize("pairs", ["adjacent", "halves"])
@pytest.mark.parametrize("positions", [5, torch.tensor([[0.5, 1, 9, 2, 3], [4, 3, 2, 1, 0]])])
def test_sequence(positions, pairs):
    x, rope = torch.randn(2, 5, 3, 10), Rope.sequence(positions, 8, theta=50.0, pairs=pairs)
    places = torch.arange(5.0) if isinstance(positions, int) else positions
    expected = turned(x[..., :8], places[..., None, None] * speeds(8, 50.0), pairs)
    torch.testing.assert_close(rope.rotate(x), torch.cat([expected, x[..., 8:]], -1))
    torch.testing.assert_close(rope.rotate(x), reference.rotate(x, rope))


@pytest.mark.parametrize("pairs", ["adjacent", "halves"])
def test_axial(pairs):
    x, rope = torch.randn(1, 3, 4, 5, 2, 10), Rope.axial((3, 4, 5), (4, 0, 6), pairs=pairs)
    t, _, w = torch.meshgrid(*map(torch.arange, (3, 4, 5)), indexing="ij")
    angles = torch.cat([t[..., None] * speeds(4), w[..., None] * speeds(6)], -1)
    assert rope.cos.shape == (3, 1, 5, 1, 10)
    torch.testing.assert_close(rope.rotate(x), turned(x, angles[..., None, :], pairs))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_tables_are_float32(dtype):
    assert Rope(torch.ones(4, dtype=dtype), torch.ones(4, dtype=dtype)).sin.dtype == torch.float32


@pytest.mark.parametrize(
    ("build", "values"),
    [
        (lambda positions: Rope.sequence(positions, 4), [0, 1, 2]),
        (lambda positions: Rope.sequence(positions, 4), ((0.5, 1.0), (3.0, 2.0))),
        (lambda positions: Rope.sequence(positions, 4), range(2, 5)),
        (lambda positions: Rope.axial((2, positions), (2, 4)), [4, 0.5]),
        (Rope.from_angles, [1.0, 2.0]),
        (Rope.from_angles, numpy.ones((3, 1, 2))),
    ],
)
def test_a_list_is_as_good_as_a_tensor(build, values):
    got, expected = build(values), build(torch.tensor(values))
    assert torch.equal(got.cos, expected.cos) and torch.equal(got.sin, expected.sin)


@pytest.mark.parametrize(
    ("kind", "name", "make"),
    [
        *(
            (ValueError, "theta", partial(Rope.sequence, 6, 4, theta=theta))
            for theta in (0, -1.0, 1e-60, math.inf, math.nan)
        ),
        (ValueError, "theta", lambda: Rope.axial((2, 3), (2, 2), theta=0)),
        (ValueError, "theta", lambda: RotaryEmbedding(4, theta=0)),
        (TypeError, "theta", lambda: Rope.sequence(6, 4, theta="big")),
        (TypeError, "dim", lambda: Rope.sequence(6, None)),
        (ValueError, "positions", lambda: Rope.sequence(-1, 4)),
        (ValueError, "positions", lambda: Rope.sequence(2**64, 4)),
        (TypeError, "positions", lambda: Rope.sequence(None, 4)),
        (TypeError, "positions", lambda: Rope.sequence([[0, 1], [2]], 4)),
        (ValueError, r"grid\[1\]", lambda: Rope.axial((2, -3), (2, 2))),
        (TypeError, "dims", lambda: Rope.axial((2, 3), 4)),
        (TypeError, "angles", lambda: Rope.from_angles("12")),
        (TypeError, "angles", lambda: Rope.from_angles(torch.ones(2, dtype=torch.complex64))),
        (ValueError, "angles", lambda: Rope.from_angles(1.0)),
    ],
)
def test_a_builder_names_a_bad_argument(kind, name, make):
    with pytest.raises(kind, match=f"^{name} must"):
        make()


def test_the_builders_compile_once_for_all_lengths():
    def tables(x):
        return Rope.sequence(x.shape[0], 4).cos, Rope.axial((x.shape[0], [1.0, 3.0]), (2, 2)).sin

    compiled = torch.compile(tables, backend="eager", fullgraph=True, dynamic=True)
    compiled(torch.ones(3))
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(compiled(torch.ones(5)), tables(torch.ones(5)))
