"""The doctor on a machine with GPUs, with torch's count of them replaced."""

from unittest import mock

import pytest
import torch

from recplug.app.cli.console import console
from recplug.app.cli.doctor import _examine
from recplug.app.doctor import facts, probe, two_ranks
from recplug.app.doctor.facts import Package
from recplug.app.doctor.probe import Imports, Outcome
from tests.as_device import DEVICE, as_device
from tests.ranks import on_ranks


@pytest.mark.parametrize(("gpus", "ranks"), [(0, 2), (1, 1), (8, 2)])
def test_the_check_takes_the_gpus_that_there_are(monkeypatch, gpus, ranks):
    monkeypatch.setattr(facts, "try_imports", lambda _: Imports(gpus=gpus))
    with mock.patch.object(facts, "run_module", return_value=Outcome("", None)) as child:
        facts.gather(1)
    assert "CUDA_VISIBLE_DEVICES" not in child.call_args.args[2]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    with mock.patch.object(two_ranks, "run_on_ranks") as run:
        two_ranks.main()
    assert run.call_args.kwargs == {"nproc": ranks}


def test_the_check_holds_on_one_rank(tmp_path):
    on_ranks(1, two_ranks._compare, tmp_path)


def _with_a_gpus_tables(folder):
    placements = two_ranks._placements(torch.device("cuda"))
    with (
        as_device("torch"),
        mock.patch.multiple(two_ranks, _placements=lambda _: placements, rank_device=lambda: DEVICE),
    ):
        two_ranks._compare(folder)
    return {entry.get("compute_kernel") for entry in placements}


def test_the_check_holds_for_tables_in_host_memory(tmp_path):
    assert on_ranks(1, _with_a_gpus_tables, tmp_path) == [{None, "fused_uvm", "fused_uvm_caching"}]


def test_a_missing_compiler_is_a_note(monkeypatch, capsys):
    monkeypatch.setattr(probe, "_IMPORTS", ("torch",))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr("recplug.utils.devices.triton_problem", lambda: "Triton needs a C compiler")
    probe._main()
    monkeypatch.setattr(probe, "run_module", lambda *_: Outcome(capsys.readouterr().out, None))
    owners = {"torch": {"torch": "2.13.0"}, "fbgemm_gpu": {"fbgemm-gpu": "1.8.0"}, "torchrec": {"torchrec": "1.8.0"}}
    packages = {module: Package(each, "/env/site/package") for module, each in owners.items()}
    with mock.patch.object(console, "print") as shown:
        assert _examine(facts.Facts("py", True, None, packages, probe.try_imports())) is None
    *_, note, verdict = (call.args[0] for call in shown.call_args_list)
    assert note.startswith("Note: recplug will run plain torch") and "needs a C compiler" in note
    assert verdict.startswith("The one-rank check passed on cuda")
