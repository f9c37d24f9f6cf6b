"""CUDA on a machine where Triton cannot launch a kernel."""

import sys
import sysconfig

import pytest
import torch

from recplug.utils import devices

CUDA = torch.device("cuda")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is built for Linux only")


@pytest.fixture(autouse=True)
def _complete_machine(monkeypatch, tmp_path):
    (tmp_path / "gcc").touch(0o755)
    (tmp_path / "Python.h").touch()
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    devices._cuda_kernels.cache_clear()
    yield
    devices._cuda_kernels.cache_clear()


def test_a_complete_machine_runs_triton(recwarn):
    assert (devices.triton_problem(), devices.kernels_for(CUDA), len(recwarn)) == (None, "triton", 0)


@pytest.mark.parametrize("missing", ["gcc", "Python.h", "CC", "pip install"])
def test_cuda_runs_the_reference_and_warns_once(missing, monkeypatch, tmp_path):
    if missing == "CC":
        monkeypatch.setenv("CC", str(tmp_path / "cc"))
    elif missing == "pip install":
        monkeypatch.setitem(sys.modules, "triton", None)
    else:
        (tmp_path / missing).unlink()
    with pytest.warns(UserWarning, match=missing) as caught:
        assert [devices.kernels_for(CUDA), devices.kernels_for(CUDA)] == ["torch", "torch"]
    assert len(caught) == 1 and devices.triton_problem() in str(caught[0].message)
