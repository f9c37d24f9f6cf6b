import os
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

from recplug.config import load_config
from tests.app.cli.commands import run_command
from tests.app.cli.forked import forked
from tests.docs.pages import PAGES, ROOT

EXAMPLES = Path(__file__).parents[1] / "examples"
TWO_RANKS = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def _script(path, torchrun, cwd):
    from torch.distributed.run import main

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.chdir(cwd)
    sys.argv, sys.path[0] = [str(path)], str(path.parent)
    if torchrun:
        main([*torchrun, "--start-method=fork", "--run-path", str(path)])
    else:
        runpy.run_path(str(path), run_name="__main__")


def run(path, torchrun=(), cwd=ROOT):
    with forked(_script, path, torchrun, cwd) as job:
        result = job.wait()
    assert result.returncode == 0, result.stderr
    return result


def _alone(path):
    """test_frameworks.py runs the frameworks' examples alone too, and pays for their imports once."""
    marks = [pytest.mark.soak] if path.name.startswith("with_") else []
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
    output = run(tmp_path / "train.py", TWO_RANKS, tmp_path).stdout
    assert float(re.search(r"loss (\S+)", output)[1]) < 0.2
    if moved:
        assert re.search(r"\d+ times fewer bytes", output)[0] in page.text
        assert (tmp_path / "checkpoint" / "checkpoint.json").exists()


def test_mixed_precision_skips_its_overflows_and_learns():
    output = run(EXAMPLES / "mixed_precision.py", TWO_RANKS).stdout
    loss, skipped = map(float, re.search(r"loss (\S+); skipped (\d+)", output).groups())
    assert loss < 0.1 and 0 < skipped < 15


def test_raw_ids_get_rows_and_the_first_position_wins():
    output = run(EXAMPLES / "raw_ids.py", TWO_RANKS).stdout
    assert float(re.search(r"loss (\S+);", output)[1]) < 0.1
    assert "200 of 298 user rows in use, 0 evictions" in output
    first, *others = map(float, output.partition("position weights:")[2].split())
    assert first > 5 * max(map(abs, others))
