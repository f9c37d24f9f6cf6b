"""The README and docs/ run. A new page, block or link is covered as it is written; tests/docs/prelude.py says how."""

import json
import os
import re
import runpy
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import yaml

import recplug
from recplug.app.bench.contenders import RECPLUG
from recplug.app.dlrm.config import Job, load_job
from recplug.config import load_config
from tests.docs.commands import COMMANDS, check_command, commands_in
from tests.docs.pages import PAGES, ROOT
from tests.docs.prelude import CONFIG, run_block
from tests.ranks import on_ranks

each_page = pytest.mark.parametrize("page", PAGES.values(), ids=lambda page: page.name)


def each_block(language, keep=lambda block: True):
    blocks = [block for page in PAGES.values() for block in page.blocks(language) if keep(block)]
    assert blocks, f"found no {language} block"
    return pytest.mark.parametrize("block", blocks, ids=lambda block: block.name)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The reader's folder: the clone's configs and examples, and a sharding.yaml."""
    for name in ("configs", "examples"):
        (tmp_path / name).symlink_to(ROOT / name)
    (tmp_path / "sharding.yaml").write_text(json.dumps(CONFIG))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def write_files(page, folder):
    for name, text in page.files().items():
        (folder / name).write_text(text, encoding="utf-8")


@each_block("python")
def test_python_runs_on_two_ranks(block, folder):
    write_files(block.page, folder)
    on_ranks(2, run_block, block.text, str(block.page.path), block.line, folder)


@each_block("yaml")
def test_yaml_loads_as_a_job_or_a_sharding_config(block, folder):
    (path := folder / "block.yaml").write_text(block.text, encoding="utf-8")
    (load_job if yaml.safe_load(block.text).keys() & Job.model_fields else load_config)(path)


@each_block("sh", keep=lambda block: re.search(r"\b(recplug|torchrun|torchx) |scripts/(train|bench-link)", block.text))
def test_commands_take_their_arguments_and_configs(block, folder):
    write_files(block.page, folder)
    for words in commands_in(block.text):
        starts_recplug = re.search(r"\b(recplug ({})|torchx run)\b".format("|".join(COMMANDS)), " ".join(words))
        assert check_command(words) or not starts_recplug, f"tests/docs/commands.py cannot read {words}"


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("recplug trian", "no command trian"),
        ("A=1 sudo recplug plan --world 2", "No such option"),
        ("true && scripts/train --set train.epoch=2", "epoch"),
        ("torchrun --nnodes 2 \\\n -m recplug compare --sharding absent.yaml", "absent.yaml"),
        ("torchx run -s local_cwd recplug.dlrm --nproc 2 sharding.comm.forward=mx5", "mx5"),
    ],
)
def test_a_wrong_command_is_noticed(line, complaint):
    with pytest.raises(Exception, match=complaint):
        for words in commands_in(line):
            check_command(words)


@each_page
def test_commands_flags_and_functions_in_the_text_exist(page):
    for span in page.spans:
        if span not in RECPLUG and (command := re.match(r"recplug ([a-z]+)\b", span)):  # those are the bench's names
            assert command[1] in COMMANDS, span
            flags = {"--help", *(flag for each in COMMANDS[command[1]].params for flag in each.opts)}
            assert set(re.findall(r"(?<= )--[\w-]+", span)) <= flags, span
        assert set(re.findall(r"\brecplug\.(\w+)\(", span)) <= set(recplug.__all__), span


@each_page
def test_named_files_exist(page):
    named = re.findall(r"(?<![\w./-])(?:(?:scripts|configs|examples|tests)/[\w./-]*\w|recplug/[\w/]+\.py\b)", page.text)
    assert [path for path in named if not (ROOT / path).exists()] == []


@each_page
def test_links_resolve(page):
    for link in page.links:
        parts = urlsplit(link)
        if not parts.scheme:
            target = Path(os.path.normpath(page.path.parent / unquote(parts.path))) if parts.path else page.path
            assert target.exists(), link
            assert target == target.resolve(), f"{link} is behind a symbolic link, which a code host does not follow"
            assert not parts.fragment or unquote(parts.fragment) in PAGES[target].anchors(), link


def test_the_readme_links_every_page():
    linked = {(ROOT / urlsplit(link).path).resolve() for link in PAGES[ROOT / "README.md"].links}
    assert [page.name for page in PAGES.values() if page.path not in linked] == ["README.md"]


def test_the_api_reference_is_current_and_has_an_example_for_every_name():
    script = runpy.run_path(str(ROOT / "scripts" / "write-api.py"))
    assert script["PAGE"].read_text() == script["page"](), "run `python scripts/write-api.py`"
    documented = re.findall(r"^## (\w+)$(?:(?!^## ).)*^```python", script["page"](), re.M | re.S)
    assert sorted([*documented, "TWA"]) == sorted(recplug.__all__)
