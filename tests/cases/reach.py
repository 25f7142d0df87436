"""Runs a case on every backend and strategy that it can reach."""

from dataclasses import dataclass, replace

import pytest
import torch

import seqfuse
from tests.support import BACKENDS, flash_stand_in
from tests.support.ranks import on_ranks
from tests.support.sharded import sharded


@dataclass(frozen=True)
class Setting:
    backend: str
    strategy: str | None = None  # None is one device
    ranks: int = 1

    def __str__(self):
        return f"{self.backend}-{self.strategy}-{self.ranks}" if self.strategy else self.backend

    def case(self, case):
        """As far as this backend takes it."""
        return replace(case, dtype=torch.float16, lse=False) if self.backend == "flash" else case

    def parallel(self, dim=1):
        return self.strategy and seqfuse.SequenceParallel(None, dim, self.strategy, chunks=2)

    def whole(self, op, dim=1, **layout):
        """`op` on whole tensors, which are split and gathered as in `sharded`."""
        return sharded(op, self.parallel(dim), **layout) if self.strategy else op

    def attention(self, **arguments):
        return self.whole(seqfuse.attention)(**arguments)

    def block(self, **arguments):
        return self.whole(seqfuse.attention_block)(**arguments)


def everywhere(*worlds, serial=False, flash=True, only=None):
    """Parametrises `setting`, for worlds of these sizes and `only` these strategies.

    Interpreting the kernels on every rank is slow, so by default shards run on `torch`.
    """
    backends = [*BACKENDS, "flash"] if flash else BACKENDS
    settings = [Setting(backend) for backend in backends if serial]
    for ranks in worlds:
        strategies = only or ["heads", "windows", "ring", *["heads2xring2"] * (ranks == 4)]
        settings += [Setting(backend, name, ranks) for name in strategies for backend in backends]

    def marks(setting):
        quick = setting.backend == "torch" or (setting.backend == "fused" and not setting.strategy)
        return () if quick else pytest.mark.slow

    return pytest.mark.parametrize(
        "setting", [pytest.param(s, marks=marks(s)) for s in settings], ids=str
    )


def run(setting, function, *arguments):
    """Call the module-level `function(setting, *arguments)`; returns each rank's result."""
    if setting.strategy is None:
        return [_on_backend(setting, function, arguments)]
    return on_ranks(setting.ranks, _on_backend, setting, function, arguments)


def _on_backend(setting, function, arguments):
    with flash_stand_in.installed(), seqfuse.use_backend(setting.backend):
        return function(setting, *arguments)
