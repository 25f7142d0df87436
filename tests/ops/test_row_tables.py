"""Sharded calls read through a row table, and so lose cuDNN, only where order matters."""

from dataclasses import replace
from unittest import mock

import pytest

import seqfuse
from seqfuse.ops import strategies
from seqfuse.ops.backends.base import Backend
from seqfuse.ops.backends.pytorch.backend import TorchBackend
from tests.support.cases import Case, check_attention, check_block
from tests.support.ranks import on_ranks
from tests.support.sharded import sharded

DENSE = Case((2, 5, 3), samples=1, head_dim=8, norm=True, rope="adjacent")


def tables_of(case, strategy, dim, backend):
    """Whether the calls count as indirect, and whether this rank's backend got a row table."""
    flags, tables, attend = set(), set(), Backend.attend
    parallel = seqfuse.SequenceParallel(None, dim, strategy)

    def attending(self, inputs, result, spec):
        tables.add(spec.groups.rows is not None or spec.key_groups.rows is not None)
        attend(self, inputs, result, spec)

    with (
        strategies.observed(lambda like, seen, extras: flags.add(seen.layer.indirect)),
        mock.patch.object(Backend, "attend", attending),
        mock.patch.object(TorchBackend, "attended", Backend.attended),
    ):
        check_attention(case, backend, sharded(seqfuse.attention, parallel))
        if case.key_grid is None:
            check_block(case, backend, sharded(seqfuse.attention_block, parallel))
    return flags, tables


@pytest.mark.parametrize(
    ("case", "strategy", "dim", "backend", "indirect"),
    [
        (DENSE, "heads", 2, "fused", False),
        (DENSE, "heads", 3, "torch", False),
        (DENSE, "windows", 2, "torch", False),
        (replace(DENSE, window=(-1, 5, 9)), "heads", 2, "torch", False),
        (replace(DENSE, rope=None, key_grid=(3, 4, 2)), "heads", 2, "torch", False),
        (replace(DENSE, rope=None, key_grid=(3, 4, 2)), "windows", 2, "torch", False),
        (DENSE, "ring", 2, "torch", False),
        (replace(DENSE, causal=True), "ring", 3, "torch", False),
        (replace(DENSE, window=(-1, -1, 2)), "ring", 2, "torch", False),
        (replace(DENSE, causal=True), "heads", 2, "torch", True),
        (replace(DENSE, causal=True), "windows", 2, "torch", True),
        (replace(DENSE, key_lengths=(17,)), "heads", 2, "torch", True),
        (replace(DENSE, window=(-1, 5, 3), shift=(0, 1, 0)), "heads", 2, "torch", True),
    ],
)
def test_a_row_table_only_where_order_matters(case, strategy, dim, backend, indirect):
    flags, tables = zip(*on_ranks(2, tables_of, case, strategy, dim, backend), strict=True)
    assert set.union(*flags) == {indirect}
    assert any(set.union(*tables)) == indirect
