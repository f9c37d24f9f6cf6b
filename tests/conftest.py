import compileall
import gc
import os
from pathlib import Path

import pytest
import torch
from hypothesis import Phase, settings

from tests.ranks import close_ranks

# Shrinking on real ranks takes minutes.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=50, phases=[Phase.explicit, Phase.generate]
)
settings.load_profile("seeded")


def pytest_configure(config):
    """Most of the suite's time goes into starting processes."""
    if not hasattr(config, "workerinput"):
        root = Path(__file__).parents[1]
        compileall.compile_dir(root / "recplug", quiet=2)  # also under PYTHONDONTWRITEBYTECODE
        paths = root, root / "tests" / "startup", os.environ.get("PYTHONPATH")
        os.environ["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, paths)))


def pytest_collection_finish():
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("soak") and not os.environ.get("RECPLUG_SOAK"):
        pytest.skip("takes long, so scripts/soak runs it")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def _ranks():
    yield
    close_ranks()
