import pytest

from tests.release.launcher import launcher


@pytest.fixture(scope="module")
def run():
    with launcher() as run:
        yield run
