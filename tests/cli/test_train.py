import io
import json
import sys

import pytest
from rich.console import Console

from recplug.cli import main, progress
from recplug.dlrm.outputs import Report
from tests.cli.commands import run_command
from tests.data.files import CONFIGS, criteo_rows, write_rows


def test_help_needs_no_torch(tmp_path):
    code = "import sys; sys.modules['torch'] = None; from recplug.cli import main; main()"
    result = run_command(sys.executable, "-c", code, "train", "--help", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "nproc" in result.stdout


def test_without_arguments_two_ranks_learn_synthetic_clicks(tmp_path):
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
    with pytest.raises(SystemExit, match="1"):
        main()
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ")
    assert message in line
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_is_a_bar_on_a_terminal_and_lines_in_a_log(monkeypatch, terminal):
    console = Console(file=io.StringIO(), force_interactive=terminal, color_system=None, highlight=False)
    monkeypatch.setattr(progress, "console", console)
    with progress.progress_bar() as show:
        for step in range(10, 1001, 10):
            show(Report("train", step, 1000, {"loss": 0.5}))
        show(Report("eval", 1000, 1000, {"ne": 0.25}))
    text = console.file.getvalue()
    assert ("━" in text, text.count("  train  loss 0.5000")) == ((True, 0) if terminal else (False, 5))
    assert "Step 1000/1000  eval  ne 0.2500" in text
