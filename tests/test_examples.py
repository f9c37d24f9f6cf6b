import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from recplug.config import load_config
from tests.app.cli.commands import run_command
from tests.docs.pages import PAGES, ROOT

EXAMPLES = Path(__file__).parents[1] / "examples"
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]


def run(*arguments, **options):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, timeout=300, env=environment, **options
    )
    assert result.returncode == 0, result.stderr
    return result


def _alone(path):
    """Two examples have a run on two ranks below, and nothing of their own for a single one. test_frameworks.py runs
    two more, alone and on two ranks, without the cost of a new interpreter."""
    elsewhere = "mixed_precision.py", "raw_ids.py", "with_accelerate.py", "with_lightning.py"
    marks = [pytest.mark.soak] if path.name in elsewhere else []
    return pytest.param(path, id=path.name, marks=marks)


@pytest.mark.parametrize("path", [_alone(path) for path in sorted(EXAMPLES.glob("*.py"))])
def test_every_example_runs_alone(path):
    result = run(path)
    assert result.stdout
    joins = re.search(r"recplug\.shard\(|RecplugAccelerator\(", path.read_text())  # Lightning makes a group itself
    assert ("made one of a single rank" in result.stderr) == bool(joins)


def test_own_model_learns_under_the_jobs_pages_torchx_command(tmp_path, monkeypatch):
    (block,) = (each for each in PAGES[ROOT / "docs" / "jobs.md"].blocks("sh") if "dist.ddp" in each.text)
    (tmp_path / "examples").symlink_to(EXAMPLES)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("PET_LOCAL_ADDR", "127.0.0.1")  # torchrun's --local-addr
    result = run_command(*shlex.split(block.text), cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    output = (result.stdout + result.stderr).replace(",", "")
    loss, sent, fp32 = map(float, re.search(r"loss (\S+); sent (\d+) bytes in place of (\d+)", output).groups())
    assert loss < 0.1
    assert fp32 / sent == pytest.approx(8.44, abs=0.01)  # 128 / 17 by MX4, and the rest by dedup


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.yaml")), ids=lambda path: path.name)
def test_every_example_config_loads(path):
    assert load_config(path) != load_config(None)


@pytest.mark.parametrize("moved", [False, True])
def test_the_tutorial_trains_before_and_after_its_changes(moved, tmp_path):
    page, script = PAGES[ROOT / "docs" / "start.md"], (EXAMPLES / "tutorial" / "train.py").read_text()
    for block in page.blocks("diff") if moved else ():
        old, new = (re.sub(rf"^{sign}.*\n|^.", "", block.text, flags=re.M) for sign in (r"\+", "-"))
        assert script.count(old) == 1, block.name
        script = script.replace(old, new)
    for name, text in {"train.py": script, **page.files()}.items():
        (tmp_path / name).write_text(text)
    output = run(*TORCHRUN, "--local-addr=127.0.0.1", "train.py", cwd=tmp_path).stdout
    assert float(re.search(r"loss (\S+)", output)[1]) < 0.2
    if moved:
        assert re.search(r"\d+ times fewer bytes", output)[0] in page.text
        assert (tmp_path / "checkpoint" / "checkpoint.json").exists()


def test_mixed_precision_skips_its_overflows_and_learns():
    output = run(*TORCHRUN, "--local-addr=127.0.0.1", EXAMPLES / "mixed_precision.py").stdout
    loss, skipped = map(float, re.search(r"loss (\S+); skipped (\d+)", output).groups())
    assert loss < 0.1 and 0 < skipped < 15


def test_raw_ids_get_rows_and_the_first_position_wins():
    output = run(*TORCHRUN, "--local-addr=127.0.0.1", EXAMPLES / "raw_ids.py").stdout
    assert float(re.search(r"loss (\S+);", output)[1]) < 0.1
    assert "200 of 298 user rows in use, 0 evictions" in output
    first, *others = map(float, output.partition("position weights:")[2].split())
    assert first > 5 * max(map(abs, others))
