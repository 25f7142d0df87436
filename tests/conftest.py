import pytest
import torch

from tests.support import environment, ranks

environment.configure()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def launches():
    """The names of the Triton kernels launched so far."""
    from seqfuse.kernels.launch import recording  # after TRITON_INTERPRET is set

    with recording() as names:
        yield names


def pytest_sessionfinish():
    ranks.close()
