"""Imports run one way. This reads the source, so imports inside functions and for type checkers count too."""

import ast
import re
import sys
from collections import Counter
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import recplug

ROOT = Path(recplug.__file__).parent
# Each may import those after it. "recplug" is the package's own list of public names.
PROGRAMS = ["__main__", "app.cli", "app.doctor", "app.warm", "app.bench", "app.dlrm", "app.runner"]
FRAMEWORKS = ["lightning", "accelerate"]
LIBRARY = ["recplug", "app.data", "registration", "serving", "sharding", "planning", "embedding", "exchange"]
LAYERS = [*FRAMEWORKS, *PROGRAMS, *LIBRARY]
# The layers may import these, which import no layer and not each other.
ALONE = ["checkpoint", "metrics"]
# Every other part, `formats` among them, is shared: it imports only shared parts.


def _name(path):
    return ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")


SOURCES = {_name(path): path for path in sorted(ROOT.rglob("*.py"))}


def _imports(path):
    package = _name(path.with_name("__init__.py"))
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (name if (name := f"{base}.{alias.name}") in SOURCES else base for alias in node.names)


IMPORTS = {name: set(_imports(path)) for name, path in SOURCES.items()}
OWN_IMPORTS = {name: imported & SOURCES.keys() for name, imported in IMPORTS.items()}


def part_of(module):
    return re.match(r"(app\.)?\w+", module.removeprefix("recplug."))[0]


def may_import(part, other):
    if other in LAYERS:
        return part in LAYERS[: LAYERS.index(other)]
    return part in LAYERS or other not in ALONE


def reached_from(part, but=()):
    """The modules that a part imports, and those that they do, as far as the first one outside recplug."""
    reached, waiting = (
        set(),
        [name for name in SOURCES if f"{name}.".startswith(f"recplug.{part}.") and name not in but],
    )
    while waiting:
        reached.add(name := waiting.pop())
        waiting += IMPORTS.get(name, set()) - reached
    return reached


def test_the_named_parts_exist():
    assert {*LAYERS, *ALONE} <= set(map(part_of, SOURCES))


def test_imports_between_parts_run_one_way():
    against = [
        f"{name} imports {other}"
        for name, imported in OWN_IMPORTS.items()
        for other in sorted(imported)
        if part_of(name) != part_of(other) and not may_import(part_of(name), part_of(other))
    ]
    assert against == []


@pytest.mark.parametrize("unit_of", [str, part_of], ids=["modules", "parts"])
def test_there_is_no_cycle(unit_of):
    graph = TopologicalSorter()
    for name, imported in OWN_IMPORTS.items():
        graph.add(unit_of(name), *set(map(unit_of, imported)) - {unit_of(name)})
    graph.prepare()  # raises a CycleError that lists the cycle


@pytest.mark.parametrize("part", ["formats", "exchange", "kernels"])
def test_the_kernels_and_the_exchange_need_only_torch_and_the_compilers(part):
    # The codec is for TorchRec's own sharders, and no other module of the exchange imports it.
    packages = {name.partition(".")[0] for name in reached_from(part, but=["recplug.exchange.codec"])}
    assert "torch" in packages
    assert packages - sys.stdlib_module_names <= {"recplug", "torch", "triton", "numpy", "numba", "llvmlite"}


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_only_its_own_module_imports_a_framework(framework):
    importers = [name for name, imported in IMPORTS.items() if framework in {each.split(".")[0] for each in imported}]
    assert importers == [f"recplug.{framework}"]
    assert [name for name, imported in OWN_IMPORTS.items() if f"recplug.{framework}" in imported] == []


def test_the_row_lookup_needs_no_torch():
    packages = {name.partition(".")[0] for name in reached_from("app.data.row_lookup")}
    assert "pyarrow" in packages
    assert not packages & {"torch", "torchrec", "fbgemm_gpu"}


def test_metrics_needs_nothing_of_sharding():
    assert not {part_of(name) for name in reached_from("metrics") & SOURCES.keys()} & {"config", "formats"}


def test_a_stage_of_the_step_imports_no_later_one():
    stages = [f"recplug.embedding.{stage}." for stage in ("input", "lookup", "output")]
    against = [
        f"{name} imports {other}"
        for index, stage in enumerate(stages)
        for name, imported in OWN_IMPORTS.items()
        for other in imported
        if name.startswith(stage) and other.startswith(tuple(stages[index + 1 :]))
    ]
    assert against == []


def test_a_class_name_means_one_thing():
    trees = (ast.parse(path.read_bytes()) for path in SOURCES.values())
    names = Counter(node.name for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_no_test_imports_another():
    tests = Path(__file__).parent.rglob("*.py")
    assert [path.name for path in tests if re.search(r"^(from|import) tests\S*\.test_", path.read_text(), re.M)] == []


def test_no_module_hides_a_public_name():
    assert [name for name in recplug.__all__ if f"recplug.{name}" in SOURCES] == []
