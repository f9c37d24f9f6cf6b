import pytest
from hypothesis import settings

from tests.ranks import close_ranks

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _ranks():
    yield
    close_ranks()
