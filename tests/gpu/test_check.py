"""`scripts/check-gpu`, as far as a CPU can take it."""

import os
import subprocess
import sys
import time
from importlib.metadata import packages_distributions, requires
from pathlib import Path
from unittest import mock

import pytest
import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from recplug.exchange import all_to_all, dense_gradients
from recplug.kernels import pack
from tests.gpu import chain, check
from tests.gpu.parts import OUT_OF_TIME, Part, run_cases, run_module
from tests.kernels import input_cases
from tests.ranks import on_ranks
from tests.triton_tools import needs_triton

SCRIPT = Path(__file__).parents[2] / "scripts" / "check-gpu"
CPU = torch.device("cpu")  # unlike the rehearsal's "cpu", it has the cases take a GPU's sizes


def _with_dependencies(name):
    needed = (each for each in map(Requirement, requires(name) or ()) if not each.marker or each.marker.evaluate())
    return {canonicalize_name(name)}.union(*(_with_dependencies(each.name) for each in needed))


@pytest.fixture
def bare_check(tmp_path):
    """Runs the script with a Python that can import only the five packages that it asks for, and what those need."""
    allowed = {"recplug"}.union(*map(_with_dependencies, ["torch", "triton", "numpy", "numba", "pytest"]))
    owners = packages_distributions()
    blocked = [name for name in owners if allowed.isdisjoint(map(canonicalize_name, owners[name]))]
    assert {"torchrec", "fbgemm_gpu", "pydantic", "yaml", "hypothesis"} <= set(blocked)
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({blocked!r}))\n")
    environment = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(tmp_path)}
    return lambda *arguments: subprocess.run([SCRIPT, *arguments], env=environment, capture_output=True, text=True)


@needs_triton
def test_the_rehearsal_needs_only_five_packages(bare_check):
    done = bare_check("--device", "cpu")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith("## Rehearsal on CPU") and "Nothing here ran on a GPU" in done.stdout
    assert done.stdout.count(" passed") == 5
    assert done.stdout.count("not run; needs torchrec, fbgemm_gpu") == 2
    assert [name for name in ["pack", "unpack", *input_cases.kernels()] if f"| `{name}`" not in done.stdout] == []


@needs_triton
def test_a_check_that_could_not_finish_fails(bare_check):
    done = bare_check("--device", "cpu", "--minutes", "1e-9")
    assert done.returncode == 1
    assert done.stdout.count("FAILED**") == done.stdout.count(OUT_OF_TIME) == 5


def _raises(device):
    raise ValueError("a wrong | row")


def _crashes(device):
    os._exit(1)


def _hangs(device):
    time.sleep(600)


def test_the_cases_after_a_failure_run_and_the_report_names_it():
    part = run_cases("kernels", {"raises": _raises, "crashes": _crashes, "good": str}, "cpu", time.monotonic() + 180)
    assert part.passed == {"good": "cpu"}
    report = check.report("## A GPU", [part], Part("bandwidth"), Part("bench"))
    assert "| kernels | **2 of 3 FAILED** |" in report
    assert "\n    ValueError: a wrong | row" in report and "`crashes`\n\n    rank 0 died" in report


def test_a_hang_ends_at_the_deadline():
    assert run_cases("kernels", {"hangs": _hangs}, "cpu", time.monotonic() + 0.5).failed == {"hangs": OUT_OF_TIME}
    (error,) = run_module("tests", ["timeit", "while True: pass"], time.monotonic() + 0.2).failed.values()
    assert error.endswith(OUT_OF_TIME)


def test_a_command_that_fails_gives_its_output():
    (error,) = run_module("tests", ["timeit", "1 / 0"], time.monotonic() + 180).failed.values()
    assert "ZeroDivisionError" in error and error.endswith("exit status 1")


@pytest.mark.parametrize("name", chain.CASES)
def test_the_exchanges_cases_hold_at_a_gpus_sizes_with_the_cpu_kernels(name):
    on_ranks(2, chain.CASES[name], CPU)


def _without_the_divisor(name):
    def unpack(wire, blocks, matrices, row_map=None, divisor=1.0):
        pack.unpack(wire, blocks, matrices, row_map)

    with (
        mock.patch.object(all_to_all, "unpack", unpack),
        mock.patch.object(dense_gradients, "unpack", unpack),
        pytest.raises(AssertionError, match="not equal"),
    ):
        chain.CASES[name]("cpu")


@pytest.mark.parametrize("name", ["embeddings-mx4-mx8", "dense_comm-mx8"])
def test_a_planted_fault_fails_its_case(name):
    on_ranks(2, _without_the_divisor, name)
