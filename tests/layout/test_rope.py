import pytest
import torch

from seqfuse import Rope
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
