"""Sends seqfuse's launches to the emulator. This is the only file here that knows seqfuse."""

import contextlib
from unittest import mock

from seqfuse.kernels.runtime import launch
from seqfuse.layout import cache
from seqfuse.ops.backends import selection
from tests.ptxrun.driver import emulating


@contextlib.contextmanager
def compiled(arch=90, **options):
    """`emulating`, with seqfuse's Triton backends open to CPU tensors. Yields the launches."""

    class Launcher(launch.Launcher):
        def arch(self, device):
            return arch

    with (
        mock.patch.object(selection, "_triton_unavailable", return_value=None),
        launch.using(Launcher()),
        emulating(arch, **options) as runs,
    ):
        try:
            yield runs
        finally:
            cache.TABLES.forget_prepared_calls()  # they took the CPU for a GPU
