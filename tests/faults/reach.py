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
        chunks = 2 if self.backend == "torch" else 1  # each chunk costs interpreted launches
        return self.strategy and seqfuse.SequenceParallel(None, dim, self.strategy, chunks)

    def whole(self, op, dim=1, **layout):
        """`op` on whole tensors, which are split and gathered as in `sharded`."""
        return sharded(op, self.parallel(dim), **layout) if self.strategy else op

    def attention(self, **arguments):
        return self.whole(seqfuse.attention)(**arguments)

    def block(self, **arguments):
        return self.whole(seqfuse.attention_block)(**arguments)


def everywhere(*worlds, serial=False, flash=True, only=None, quick=True):
    """Parametrises `setting`, for worlds of these sizes and `only` these strategies.

    On shards `fused` launches all that `triton` does, and interpreting it is slow. So shards are
    marked `slow`, except on `torch` in the first world if `quick`.
    """
    more = ["flash"] * flash
    settings = {Setting(name): name in ("torch", "fused") for name in [*BACKENDS, *more] if serial}
    for ranks in worlds:
        first = ranks == worlds[0]
        for strategy in only or ["heads", "windows", "ring"]:
            for backend in ["torch", "fused", *more] if first else ["torch"]:
                settings[Setting(backend, strategy, ranks)] = quick and first and backend == "torch"
        if ranks == 4:
            settings[Setting("torch", "heads2xring2", 4)] = False
    values = [pytest.param(s, marks=() if now else pytest.mark.slow) for s, now in settings.items()]
    return pytest.mark.parametrize("setting", values, ids=str)


def run(setting, function, *arguments):
    """Call the module-level `function(setting, *arguments)`; returns each rank's result."""
    if setting.strategy is None:
        return [_on_backend(setting, function, arguments)]
    return on_ranks(setting.ranks, _on_backend, setting, function, arguments)


def _on_backend(setting, function, arguments):
    with flash_stand_in.installed(), seqfuse.use_backend(setting.backend):
        return function(setting, *arguments)
