"""The mark of tests that need the benchmarks' emulated link, which a container may forbid."""

import pytest

from bench.loopback import LinkError, isolating_prefix


def _obstacle():
    try:
        isolating_prefix()
    except LinkError as error:
        return str(error)
    return ""


needs_namespace = pytest.mark.skipif(bool(reason := _obstacle()), reason=reason)
