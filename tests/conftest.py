import pytest
import torch
from hypothesis import Phase, settings

from tests.ranks import close_ranks

# Shrinking on real ranks takes minutes.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=50, phases=[Phase.explicit, Phase.generate]
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def _ranks():
    yield
    close_ranks()
