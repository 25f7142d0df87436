"""`python -m bench counters`, and the rule of `auto` that rests on it."""

import os
from unittest import mock

import pytest

from seqfuse.kernels.runtime.estimate import Work, tile_cycles

with mock.patch.dict(os.environ):
    from bench import counters


@pytest.mark.parametrize("training", [False, True])
def test_autos_estimate_of_a_tile_is_what_the_emulator_counts(training):
    run = counters.first_programs("fused", (16, 4, 4), (-1, 1, 1), training)["block_forward"]
    work = Work(256, 16, 16, 16, 72, 1152, 1152, training)
    assert tile_cycles(work) == pytest.approx(max(run.cycles.values()), rel=0.05)


def test_a_padding_mask_of_any_length_shares_its_kernels():
    assert counters.masked_compilations() == 3  # forward, dq and dk with dv


def test_a_step_of_a_ring_is_two_launches():
    assert counters.ring_operations()["launches"] == 2 * counters.RING_RANKS
