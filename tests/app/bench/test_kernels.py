import pytest

from recplug.app.bench import kernels
from recplug.formats.spec import FORMAT_NAMES


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_benchmark_reports_each_kernel_beside_a_copy(device, capsys):
    kernels.main(["--device", device, "--rows", "8", "--features", "3", "--width", "20", "--repeats", "2"])
    header, copy, *lines = capsys.readouterr().out.splitlines()[2:]
    assert header.endswith("target 80%")
    assert copy.startswith("copy") and copy.endswith("100%")
    assert [line.split()[:2] for line in lines] == [[name, way] for name in FORMAT_NAMES for way in ("pack", "unpack")]
