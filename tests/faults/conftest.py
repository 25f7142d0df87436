import pytest

from tests.support import flash_stand_in


@pytest.fixture(autouse=True)
def _flash_attn():
    with flash_stand_in.installed():
        yield
