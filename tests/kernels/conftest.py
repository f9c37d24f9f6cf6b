import pytest
import torch


@pytest.fixture(autouse=True)
def _one_thread():
    """The reference's many small operations spend their time waiting for torch's threads on a busy machine."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
