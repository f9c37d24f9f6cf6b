"""Takes the docs' commands through the real command lines, up to where their work would start."""

import re
import shlex
from itertools import dropwhile, groupby
from pathlib import Path

import typer
from torch.distributed.run import get_args_parser
from torchx.cli.argparse_util import ArgOnceAction, torchxconfig
from torchx.cli.main import create_parser, get_sub_cmds
from torchx.schedulers import get_scheduler_factories
from torchx.specs.builders import materialize_appdef
from torchx.specs.finder import get_component

from recplug.app.cli import app
from recplug.app.dlrm.config import DEFAULT_JOB, load_job

COMMANDS = typer.main.get_command(app).commands
# The scripts that hand their arguments to a command.
_COMMAND_OF = {"scripts/train": "train", "scripts/bench-link": "bench"}
_SEPARATORS = {";", "&", "&&", "|", "||"}


def commands_in(text):
    """The words of each command in a shell block. A word that is only a variable stands for 1."""
    for line in text.replace("\\\n", " ").splitlines():
        words = ["1" if re.fullmatch(r"\$\{?\w+\}?", word) else word for word in shlex.split(line, comments=True)]
        yield from (list(run) for separates, run in groupby(words, _SEPARATORS.__contains__) if not separates)


def check_command(words):
    """Raises if the command would refuse its arguments or its config. Returns whether it is one that this can tell."""
    program, *arguments = list(dropwhile(re.compile(r"\w+=.*|-.*|sudo|env|srun|time").fullmatch, words)) or [""]
    name = Path(program).name
    if program in _COMMAND_OF:
        _check_recplug([_COMMAND_OF[program], *arguments])
    elif name == "recplug":
        _check_recplug(arguments)
    elif name.startswith("python") and arguments[:2] == ["-m", "recplug"]:
        _check_recplug(arguments[2:])
    elif name == "torchrun":
        _check_torchrun(arguments)
    elif name == "torchx":
        _check_torchx(arguments)
    else:
        return False
    return True


def _check_recplug(arguments):
    name, *rest = arguments
    assert name in (*COMMANDS, "--help"), f"recplug has no command {name}"
    if "--help" in arguments:
        return
    given = COMMANDS[name].make_context(name, rest).params
    # Without a job, `bench` runs its reference workload, and the other commands the default job.
    if given.get("job_file") or ("job_file" in given and name != "bench"):
        load_job(given["job_file"] or DEFAULT_JOB, given["overrides"] or (), given["data"], given.get("sharding"))


def _check_torchrun(arguments):
    given = get_args_parser().parse_args(arguments)
    if given.module:
        assert given.training_script == "recplug"
        _check_recplug(given.training_script_args)
    else:
        assert given.training_script.endswith(".py"), f"torchrun would run {given.training_script}"


def _check_torchx(arguments):
    for action in (ArgOnceAction, torchxconfig):  # torchx would take the last command's flags for repeats
        action.called_args.clear()
    given = create_parser(get_sub_cmds()).parse_args(arguments)
    if arguments[0] == "run":
        options = get_scheduler_factories()[given.scheduler]("docs").run_opts()
        options.resolve(options.cfg_from_str(given.scheduler_args or ""))
        component, *rest = given.component_name_and_args
        (role,) = materialize_appdef(get_component(component).fn, rest).roles
        assert check_command(shlex.split(role.args[-1]))
