"""The cache of compiled kernels: warmed by one command, and no obstacle where it cannot be written."""

import ast
import errno
import importlib
import inspect
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from recplug.kernels.cpu import native

COMPILING = "is compiling its CPU kernels"


def add_one():
    def kernel(value):
        return value + 1

    return native.native(kernel)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(native, "unsaved", [])
    return tmp_path / "recplug"


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC])
def test_a_cache_that_takes_nothing_is_still_read_and_is_named_once(folder, caplog, code):
    assert add_one()(1) == 2
    with mock.patch.object(Path, "write_bytes", side_effect=OSError(code, os.strerror(code))):
        kernel = add_one()
        assert (kernel(1), kernel(1.5), kernel(1j)) == (2, 2.5, 1 + 1j)
    assert sum(kernel.stats.cache_hits.values()) == 1 and len(list(folder.iterdir())) == 1
    (said,) = caplog.messages
    assert "has no cache" in said and os.strerror(code) in said


def test_a_damaged_kernel_is_compiled_again(folder):
    add_one()(1)
    (path,) = folder.iterdir()
    path.write_bytes(path.read_bytes()[:-9])
    for hits in (0, 1):
        kernel = add_one()
        assert kernel(1) == 2 and sum(kernel.stats.cache_hits.values()) == hits


def test_an_edit_after_import_does_not_store_old_code_as_new(folder, tmp_path):
    (path := tmp_path / "edited.py").write_text("def kernel(value):\n    return value + 1\n")
    old = native.native(runpy.run_path(str(path))["kernel"])
    path.write_text("def kernel(value):\n    return value + 100\n")
    native._digest.cache_clear()
    assert (old(1), native.native(runpy.run_path(str(path))["kernel"])(1)) == (2, 101)


def test_the_cache_watches_every_source_that_a_kernel_reads():
    checked = set()
    for path in native._PACKAGE.rglob("*.py"):
        if not re.search(r"import .*\bnative", source := path.read_text()):
            continue
        module = importlib.import_module(".".join(path.relative_to(native._PACKAGE.parent).with_suffix("").parts))
        kernels = [each.py_func for each in vars(module).values() if hasattr(each, "py_func")]
        read = {name for kernel in kernels for name in kernel.__code__.co_names}
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("recplug"):
                for name in read & {alias.asname or alias.name for alias in node.names}:
                    origin = value if inspect.ismodule(value := getattr(module, name)) else sys.modules[node.module]
                    assert Path(origin.__file__).parent in (path.parent, *native._SHARED), f"{path} reads {name}"
                    checked.add(path.parent.name)
    assert {"cpu", "cuda", "kernels"} <= checked


def test_a_read_only_install_uses_the_home_folder(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(native, "_PACKAGE", tmp_path / "file")
    assert add_one()(1) == 2 and len(list((tmp_path / "recplug").iterdir())) == 1


@pytest.mark.soak
def test_after_the_command_a_job_compiles_nothing(folder, tmp_path):
    def recplug(*arguments):
        done = subprocess.run(
            [sys.executable, "-m", "recplug", *arguments], capture_output=True, text=True, timeout=400
        )
        assert done.returncode == 0, done.stderr
        return done.stderr

    assert recplug("warm").count(COMPILING) == 1
    before = set(folder.iterdir())
    (tmp_path / "log.csv").write_text("label,user\n" + "".join(f"{row % 2},u{row % 7}\n" for row in range(200)))
    job = ["data={source: files, label: label, ids: [user]}", "sharding.dedup=true", "sharding.optimizer.name=adam"]
    settings = [
        f"--set={each}" for each in (*job, "sharding.tables={user: {sharding: row_wise}}", "train.batch_size=50")
    ]
    assert COMPILING not in recplug("train", *settings, "--data", tmp_path / "log.csv", "--out", tmp_path / "run")
    assert set(folder.iterdir()) == before
