import pytest
import torch

from tests.support import environment, guards, ranks

environment.configure()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def launches():
    """The names of the Triton kernels launched so far."""
    with guards.counting() as names:
        yield names


def pytest_sessionfinish():
    ranks.close()
