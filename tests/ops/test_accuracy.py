"""Outputs and every gradient, on every backend, by the accuracy rule."""

from dataclasses import replace

import pytest
import torch

from tests.support import BACKENDS, ON_GPU
from tests.support.cases import DTYPES, Case, check_attention, check_block, draw

every_backend = pytest.mark.parametrize("backend", BACKENDS)
attention_backends = pytest.mark.parametrize("backend", ["torch", "triton"])


@pytest.mark.slow(except_for=40)
@pytest.mark.more(except_for=12)
@attention_backends
@pytest.mark.parametrize("seed", range(30))
def test_attention_over_random_cases(seed, backend, launches):
    check_attention(draw(seed), backend)
    assert bool(launches) == (backend != "torch")


@pytest.mark.slow(except_for=24)
@pytest.mark.more(except_for=6)
@every_backend
@pytest.mark.parametrize("seed", range(100, 124))
def test_block_over_random_cases(seed, backend, launches):
    check_block(draw(seed), backend)
    assert bool(launches) == (backend != "torch")


@pytest.mark.parametrize("seed", range(200, 210))
def test_float64(seed):
    case = replace(draw(seed), dtype=torch.float64)
    check_attention(case, "torch")
    check_block(case, "auto")


LONG = [
    Case((300,), samples=1, head_dim=72, norm=True, rope="adjacent"),
    Case((270,), samples=1, heads=1, head_dim=88, causal=True, norm=True, rope="halves"),
    Case((3, 9, 11), samples=1, heads=1, window=(-1, 8, 8), shift=(0, 0, 1), causal=True),
]
if ON_GPU:
    LONG += [
        Case((4, 23, 40), 1, 16, 72, window=window, norm=True, rope="adjacent")
        for window in (None, (-1, 1, 1), (1, -1, -1), (1, 8, 8), (2, 8, 8), (-1, 8, 8))
    ]


@pytest.mark.slow(except_for=6)
@pytest.mark.more(except_for=2)
@pytest.mark.parametrize("backend", [*BACKENDS, "auto"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", LONG, ids=lambda case: f"{case.grid}-{case.window}")
def test_long_groups(case, dtype, backend):
    check_block(replace(case, dtype=dtype), backend)


@pytest.mark.more(except_for=5)
@attention_backends
@pytest.mark.parametrize(
    "case",
    [
        Case((2,), key_grid=(5,), causal=True),
        Case((5,), key_grid=(2,), causal=True),
        Case((150,), key_grid=(70,), causal=True, lse=True, samples=1),
        Case((3, 4, 5), key_grid=(9,), dtype=torch.float16),
        Case((70,), heads=6, key_heads=2, rope="halves", lse=True),
        Case((6, 5), heads=4, key_heads=1, window=(4, 2), causal=True),
        Case((70,), samples=3, key_lengths=(70, 0, 33), lse=True, rope="adjacent"),
        Case((140,), samples=1, scale=-0.3),
        Case((140,), samples=1, scale=0.0),
        Case((2100,), samples=1, heads=1, key_grid=(7,), key_lengths=(5,), dtype=torch.float16),
    ],
    ids=[
        "2 on 5", "5 on 2", "150 on 70", "grid on text", "GQA", "GQA in windows", "key_lengths",
        "negative scale", "zero scale", "queries split for dK",
    ],
)  # fmt: skip
def test_keys_and_scales(case, backend):
    check_attention(case, backend)
