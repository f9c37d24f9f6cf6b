"""Running installed commands as a user would."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from recplug.app.cli import main


def run_command(*arguments, cwd):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, "CUDA_VISIBLE_DEVICES": "", "TMPDIR": str(cwd)}
    return subprocess.run(arguments, cwd=cwd, env=environment, capture_output=True, text=True, timeout=300)


def refusal(capsys, *arguments):
    """The one line with which a command ends before it starts its ranks."""
    with mock.patch.object(sys, "argv", ["recplug", *map(str, arguments)]), pytest.raises(SystemExit, match="1"):
        main()
    (line,) = capsys.readouterr().err.splitlines()
    return line
