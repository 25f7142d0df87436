"""Runs the executor's schedules on a transport that exposes a missing wait."""

import contextlib
from unittest import mock

import torch

from seqfuse.comm import executor
from seqfuse.comm.executor import Wait, WaitStream


class Late(executor.Runtime):
    def start(self, exchange):
        exchange.receive.fill_(torch.nan)
        return mock.Mock(wait=lambda: executor.Runtime.start(self, exchange).wait())


REAL_RUN = executor.run


@contextlib.contextmanager
def running(run, without=None):
    """Hand each schedule to `run`, less wait number `without`. Yields the waits seen."""
    waits = []

    def patched(steps, runtime):
        kept = []
        for step in steps:
            if isinstance(step, (Wait, WaitStream)):
                waits.append(step.name)
                if len(waits) - 1 == without:
                    continue
            kept.append(step)
        run(kept, runtime.group)

    with mock.patch.object(executor, "run", patched):
        yield waits
