"""The doctor and its guard as programs. A module on PYTHONPATH, or a bare environment, stands for a broken install."""

import importlib
import os
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

import recplug
from recplug.app.cli.doctor import InstallError, guarded
from tests.app.cli.commands import run_command

RAISES = "raise OSError('libgone.so: cannot open shared object file')"
CRASHES = "import os, signal; os.kill(os.getpid(), signal.SIGSEGV)"


def run_with(module, source, *command, cwd):
    (cwd / "first").mkdir()
    (cwd / "first" / f"{module}.py").write_text(source)
    return run_command("env", f"PYTHONPATH={cwd / 'first'}", *command, cwd=cwd)


@pytest.fixture
def bare(tmp_path):
    """The Python of an environment that has all of this one's packages but the three."""
    folder = tmp_path / "an env"
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    for path in Path(site.getsitepackages()[0]).iterdir():
        if path.name.split("-")[0] not in ("torch", "torchrec", "recplug") and not path.name.startswith("fbgemm"):
            (packages / path.name).symlink_to(path)
    (packages / "recplug").symlink_to(recplug.__path__[0])
    return folder / "bin" / "python"


def test_a_healthy_install_passes_the_check(tmp_path):
    result = run_command("recplug", "doctor", cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "two-rank check passed" in result.stdout
    assert "pip" not in result.stdout


def test_without_the_three_the_doctor_speaks_and_commands_point_to_it(bare, tmp_path):
    result = run_command(bare, "-m", "recplug", "doctor", cwd=tmp_path)
    assert result.returncode == 1
    assert result.stdout.count("is not installed") == 3
    assert f"  '{bare}' -m pip install --no-deps torchrec==1.8.0\n" in result.stdout
    for command in ("train", "plan", "compare", "bench"):
        result = run_command(bare, "-m", "recplug", command, cwd=tmp_path)
        assert result.returncode == 1
        assert result.stderr.startswith("error: torch will not import")
        assert "recplug doctor" in result.stderr
    assert not (tmp_path / "runs").exists()
    assert "recplug doctor" in run_command(bare, "-c", "import recplug; recplug.shard", cwd=tmp_path).stderr


def test_fix_installs_here_and_gives_up_when_that_does_not_help(bare, tmp_path):
    for name, version in {"torch": "2.13.0", "fbgemm_gpu_cpu": "1.8.0", "torchrec": "1.8.0"}.items():
        with zipfile.ZipFile(tmp_path / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
            info = f"{name}-{version}.dist-info"
            wheel.writestr(f"{name.removesuffix('_cpu')}/__init__.py", RAISES)
            wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
            wheel.writestr(f"{info}/RECORD", "")
    offline = {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_NO_DEPS": "1", "PIP_FIND_LINKS": str(tmp_path)}
    command = [bare, "-m", "recplug", "doctor", "--fix"]
    result = subprocess.run(command, env=offline, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert result.returncode == 1
    assert "  TorchRec  torchrec 1.8.0" in result.stdout
    assert "Problem: torch will not import: OSError: libgone.so" in result.stdout
    assert result.stdout.count(f"$ '{bare}' -m pip install --force-reinstall --no-deps torch==2.13.0") == 1
    assert "the fault is still there" in result.stderr


@pytest.mark.parametrize(
    ("source", "flags", "message"),
    [
        (RAISES, (), "OSError: libgone.so"),
        (CRASHES, (), "Python crashed (Segmentation fault)"),
        ("raise SystemExit", (), "it ended Python"),
        ("import threading; threading.Event().wait()", ("--timeout", "2"), "it did not finish in 2 s"),
    ],
)
def test_the_doctor_outlives_an_import(source, flags, message, tmp_path):
    result = run_with("torch", source, "recplug", "doctor", *flags, cwd=tmp_path)
    assert result.returncode == 1
    assert message in result.stdout
    assert "Traceback" not in result.stdout + result.stderr


@pytest.mark.parametrize(
    ("source", "command"),
    [
        (RAISES, "recplug train --nproc 1"),
        (CRASHES, "recplug train --nproc 1"),
        (
            RAISES,
            "env RANK=0 LOCAL_RANK=0 WORLD_SIZE=1 LOCAL_WORLD_SIZE=1 MASTER_ADDR=127.0.0.1 MASTER_PORT=0 recplug train",
        ),
    ],
)
def test_an_import_that_fails_on_a_rank_points_to_the_doctor(source, command, tmp_path):
    result = run_with("fbgemm_gpu", source, *command.split(), cwd=tmp_path)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-2].startswith("error: FBGEMM will not import")
    assert "Traceback" not in result.stderr


def test_a_name_that_this_torchrec_lacks_points_to_the_doctor():
    with pytest.raises(InstallError, match=r"TorchRec will not import: .*torchrec\.gone.*\n.*recplug doctor"):
        guarded(importlib.import_module)("torchrec.gone")


def test_a_healthy_start_tries_no_import(tmp_path):
    code = (
        "import sys; from recplug.app.cli.doctor import guarded; "
        "sys.addaudithook(lambda event, _: event == 'subprocess.Popen' and sys.exit('it started a process')); "
        "guarded(print)('torch' in sys.modules)"
    )
    assert run_command(sys.executable, "-c", code, cwd=tmp_path).stdout == "False\n"


def test_a_broken_dependency_of_the_readers_points_to_the_doctor(tmp_path):
    result = run_with("isal", RAISES, "recplug", "train", cwd=tmp_path)
    assert result.stderr.splitlines()[-2].startswith("error: recplug will not import: OSError: libgone.so")
    assert "Traceback" not in result.stderr
