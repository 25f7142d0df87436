"""A column-row pair on the device, against two `nn.Linear`."""

import pytest

from tests.support import DEVICE, ON_GPU
from tests.support.linears import Pair, check, mlp
from tests.support.ranks import on_ranks

SAMPLES = 512 if ON_GPU else 2


def pair_on_the_device(dim, sizes, options):
    dense = mlp().to(DEVICE)
    pair = Pair(dense, sequence_dim=dim, **options)
    assert all(parameter.device == DEVICE for parameter in pair.parameters())
    check(dense, pair, (SAMPLES, 11), dim, sizes, rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    ("dim", "sizes", "options"),
    [
        (None, None, {"chunks": 3}),
        (None, None, {"whole": True}),
        (1, None, {"chunks": 3}),
        (1, (4, 0, 7), {"chunks": 2}),
        (1, None, {"ring": True}),
    ],
    ids=["all-reduce", "all features", "sequence", "an empty shard", "ring"],
)
def test_outputs_and_gradients(dim, sizes, options):
    on_ranks(3, pair_on_the_device, dim, sizes, options)
