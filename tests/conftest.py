import multiprocessing

import pytest
import torch

from tests.support import EMULATED, ON_GPU, environment, quick, ranks

environment.configure()
collect_ignore = [] if EMULATED else ["compiled"]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    environment.forget_calls()


@pytest.fixture(autouse=True)
def _few_idle_ranks():
    """On a GPU each rank holds a CUDA context. Pools of 2, 3 and 4 ranks may stay."""
    yield
    if ON_GPU and len(multiprocessing.active_children()) > 2 + 3 + 4:
        ranks.close()


@pytest.fixture
def launches():
    """The names of the Triton kernels launched so far."""
    from seqfuse.kernels.runtime.launch import recording  # after TRITON_INTERPRET is set

    with recording() as names:
        yield names


def pytest_sessionfinish():
    ranks.close()


def pytest_addoption(parser):
    parser.addoption("--part", default="0/1", help="i/n: run every n-th test, from number i on")


@pytest.hookimpl(tryfirst=True)  # before markers select
def pytest_collection_modifyitems(config, items):
    for item in quick.beyond(items):
        item.add_marker(pytest.mark.more)
    # Shares tests among processes where pytest-xdist cannot be installed.
    index, count = map(int, config.getoption("--part").split("/"))
    items[:] = items[index::count]
