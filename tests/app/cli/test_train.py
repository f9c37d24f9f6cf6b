import io
import json
import re
import sys

import pytest
from rich.console import Console

from recplug.app.cli import main, progress
from recplug.app.dlrm.outputs import Report
from tests.app.cli.commands import run_command
from tests.app.data.files import CONFIGS, criteo_rows, write_rows
from tests.app.dlrm.runs import train


def test_help_needs_no_torch(tmp_path):
    code = "import sys; sys.modules['torch'] = None; from recplug.app.cli import main; main()"
    result = run_command(sys.executable, "-c", code, "train", "--help", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "nproc" in result.stdout


def test_without_arguments_two_ranks_learn_synthetic_clicks(tmp_path):
    train(tmp_path / "warm", 2, "data.samples=10000")  # or the command may say that it compiles its kernels
    result = run_command("recplug", "train", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    assert "synthetic" in result.stdout.splitlines()[0]
    assert len(result.stdout.splitlines()) < 20
    (path,) = tmp_path.glob("runs/*/summary.json")
    summary = json.loads(path.read_text())
    assert (summary["world_size"], summary["train_samples"], summary["eval_samples"]) == (2, 160_000, 40_000)
    assert summary["auc"] > 0.7
    assert f"{summary['ne']:.4f}" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["[red]absent.yaml"], "cannot read config [red]absent.yaml: No such file"),
        (["--set", "train.epoch=2"], "unknown key 'epoch'; did you mean 'epochs'?"),
        (["--set", "sharding.tables.usr.sharding=table_wise"], "'usr' matches no table; did you mean 'user'?"),
        (["--data", "log"], "synthetic data reads no file"),
        ([f"{CONFIGS}/movies.yaml"], "give --data PATH"),
        ([f"{CONFIGS}/criteo.yaml", "--data", "log"], "log, line 11: 2 fields, expected 40"),
        (["--out", "log"], "cannot write to the folder log: it is a file"),
    ],
)
def test_a_mistake_is_one_line(tmp_path, monkeypatch, capsys, arguments, message):
    write_rows(tmp_path / "log", [*criteo_rows(10), [1, 2]])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["recplug", "train", *arguments])
    monkeypatch.setattr("recplug.kernels.cpu.native._announce", lambda: None)  # as with a warm kernel cache
    with pytest.raises(SystemExit, match="1"):
        main()
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ")
    assert message in line
    assert not (tmp_path / "runs").exists()


WATCHED = {"samples_per_second": 1_234_567.2, "waiting/data": 0.12, "waiting/ranks": 0.34, "bad_ids": 0}
WATCHED |= {"wire_bytes_per_step": 123.4e6, "calibration": 1.0123, "lr/dense": 0.0125, "lr/tables": 0.05}


def shown(monkeypatch, terminal, reports):
    settings = {"force_terminal": terminal, "width": 80, "soft_wrap": True, "markup": False, "color_system": None}
    monkeypatch.setattr(progress, "console", Console(file=io.StringIO(), _environ={}, **settings))
    with progress.progress_bar() as show:
        for report in reports:
            show(report)
    return re.sub(r"\x1b\[[?\d]*\w", "", progress.console.file.getvalue())


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_is_a_bar_on_a_terminal_and_lines_in_a_log(monkeypatch, terminal):
    reports = [Report("train", step, 1000, {"loss": 0.5}, WATCHED) for step in range(10, 1001, 10)]
    reports[2] = Report("train", 30, 1000, {"loss": 0.5}, WATCHED | {"bad_ids": 7})
    text = shown(monkeypatch, terminal, [*reports, Report("eval", 1000, 1000, {"ne": 0.25}, {"bad_ids": 2})])
    assert ("━" in text, text.count("  train  loss 0.5000")) == ((True, 0) if terminal else (False, 5))
    assert "Step 1000/1000  eval  ne 0.2500  bad ids 2" in text
    assert "loss 0.5000  calibration 1.012  lr 0.0125, tables 0.05\n" in text
    assert "1,234,567 samples/s  wait: data 12%, ranks 34%  wire 123.4 MB/step  bad ids 7" in text
    assert max(map(len, text.splitlines())) <= 80


def test_the_bar_wraps_many_figures_and_shows_only_those_that_are_measured(monkeypatch):
    watched = {name: value for name, value in WATCHED.items() if name not in ("waiting/ranks", "lr/tables")}
    watched |= {"lr/tables/a": 0.5, "lr/tables/b": 0.1, "lr/tables/c": 0.2}
    scores = {f"twa/[bold]task{number}": 0.25 for number in range(8)}
    text = shown(monkeypatch, True, [Report("train", 10, 10, scores, watched)])
    assert max(map(len, text.splitlines())) <= 80
    words = " ".join(text.split())
    assert all(part in words for part in (*scores, "tables 0.1 to 0.5", "wait: data 12% wire"))
