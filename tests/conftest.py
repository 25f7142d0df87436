import multiprocessing

import pytest
import torch

from tests.support import EMULATED, ON_GPU, environment, ranks, tiers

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
    parser.addoption("--sample", type=int, help="run only this many of the selected tests")
    parser.addoption("--sample-seed", default="", help="any text; it decides which")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    tiers.settle(items)
    result = yield  # `-m` and `-k` select here
    if (count := config.getoption("--sample")) is not None:
        items[:] = tiers.sample(items, count, config.getoption("--sample-seed"))
    return result
