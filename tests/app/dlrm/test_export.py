import csv
import inspect
import json
import resource
import shutil
import subprocess
import sys
import textwrap
import zipfile
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

import recplug
from recplug import ConfigError, InputError
from recplug.app.cli.score import Dtype, _predict_on_rank, export
from recplug.app.cli.start import prepare
from recplug.app.cli.train import _train_on_rank
from recplug.app.data.sources import load_dataset, open_log
from recplug.app.dlrm.batches import as_batch
from recplug.app.dlrm.model import load_model
from recplug.app.dlrm.trained import open_run
from tests.app.data.files import CHECKOUT, CONFIGS, features, row_of, write_ratings_folder, write_rows
from tests.app.dlrm.serve import manuals_scorer
from tests.ranks import logged_warnings, on_ranks

RELEASED = CHECKOUT / "tests" / "release" / "0.1.0"
SMALL = ["model={embedding_dim: 4, dense_layers: [8], over_layers: [8]}", "train.batch_size=32", "sharding.comm={}"]
ODD = 'tag\'s "é"/x'  # a name that neither Python nor a file system takes as it is
COLUMNS = ("y", "user", "site", "tags", "price", "a.b")


class Case(NamedTuple):
    run: Path
    export: Path
    samples: list[dict]
    predicted: np.ndarray


def train(out, *overrides, config=None, data=None):
    on_ranks(2, _train_on_rank, prepare("train", config, data, None, list(overrides), str(out), False))


def log_rows(count, users):
    return [
        (
            n % 2,
            n % users,
            n % 3 or "",
            f"t{n * 7 % users}|t{n % 11}" if n % 5 else "",
            (n - 9) ** 3 if n % 4 else "",
            n / count if n % 7 else "",
        )
        for n in range(count)
    ]


def read_samples(path, dense=()):
    with path.open() as file:
        return [row | {name: float(row[name]) if row[name] else None for name in dense} for row in csv.DictReader(file)]


def export_and_predict(folder, run, data, dense=(), vectors=(), trained_on=None):
    with logged_warnings() as warnings:
        export(str(run), str(folder / "export"), list(vectors), trained_on)
    assert warnings == []
    opened, out = open_run(str(run), (), trained_on), folder / "predictions.parquet"
    log = open_log(data, opened.job.data, opened.vocabulary, labelled=False)
    on_ranks(2, _predict_on_rank, opened, log, out)
    return Case(run, folder / "export", read_samples(data, dense), np.array(pq.read_table(out)).squeeze())


def log_case(folder, columns, *overrides, **options):
    """The rows to score have users and tags that training has not seen."""
    seen, new = (write_rows(folder / f"{users}.csv", [COLUMNS, *log_rows(160, users)], ",") for users in (20, 30))
    data = f"data={json.dumps({'source': 'files', 'label': 'y', **columns})}"
    train(folder / "run", data, *SMALL, *overrides, config=CONFIGS / "movies.yaml", data=seen)
    return export_and_predict(folder, folder / "run", new, columns.get("dense", ()), **options)


def mixed(folder):
    columns = {
        "dense": {"price": {}, "a.b": {"transform": "raw"}},
        "ids": {"user": {"rows": 64, "managed": True}, "site": {"rows": 8}, "class": {"column": "user", "rows": 11}},
        "multi_hot": {ODD: {"column": "tags", "separator": "|", "rows": 16, "managed": True}},
    }
    order = f"sharding.output_order={json.dumps([ODD, 'class', 'user', 'site'])}"
    return log_case(folder, columns, order, vectors=["user", "site", ODD])


def histories(folder):
    """Two labels, and bags that share a hashed and a managed table with single ids."""
    bags = {"column": "tags", "separator": "|"}
    columns = {
        "label": {"y": {}, "at home": {"column": "site", "positive": [1]}},
        "ids": {"user": {"rows": 64, "managed": True}, "class": {"column": "user", "rows": 11}},
        "multi_hot": {
            "mean": bags | {"table": "user", "pooling": "mean"},
            "last": bags | {"table": "class", "last": 1},
            "both": bags | {"rows": 7, "last": 1, "pooling": "mean"},
        },
    }
    return log_case(folder, columns)


def dcn_without_dense(folder):
    columns = {"ids": {"user": {"rows": 64, "managed": True}}}
    return log_case(folder, columns, "model={interaction: dcn, cross_layers: 2, cross_rank: 3}")


def ratings_to_score(folder, users, movies):
    return write_rows(folder / "new.csv", [("userId", "movieId"), *((u, m) for m in movies for u in users)], ",")


def ratings(folder):
    tables = "data={source: ratings, ids: {user: {rows: 5}}, multi_hot: {genres: {rows: 9, managed: true}}}"
    train(folder / "run", tables, *SMALL, config=CONFIGS / "movies.yaml", data=write_ratings_folder(folder / "in"))
    return export_and_predict(folder, folder / "run", ratings_to_score(folder, [1, 99], range(12)), vectors=["movie"])


def released_ratings(folder):
    data = RELEASED / "ratings" / "movies"
    users, movies, *_ = zip(*(line.split("::") for line in (data / "ratings.dat").read_text().split()), strict=True)
    new = ratings_to_score(folder, [*users[:3], "new"], [*sorted(set(movies)), "new"])
    return export_and_predict(folder, RELEASED / "ratings" / "run", new, trained_on=data)


def released_files(folder):
    return export_and_predict(folder, RELEASED / "files" / "run", RELEASED / "files" / "clicks.csv", ["price"])


MAKERS = [mixed, histories, dcn_without_dense, ratings, released_ratings, released_files]
each_case = pytest.mark.parametrize("name", [make.__name__ for make in MAKERS])


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    made = {make.__name__: make(tmp_path_factory.mktemp(make.__name__)) for make in MAKERS}
    for dtype in (Dtype.fp16, Dtype.int8):
        made[dtype] = case = made["mixed"]._replace(export=tmp_path_factory.mktemp(dtype))
        export(str(case.run), str(case.export), ["user", "site", "class", ODD], dtype=dtype)
    return made


@pytest.fixture(scope="module")
def served(cases, tmp_path_factory):
    requests = tmp_path_factory.mktemp("server") / "requests.json"
    requests.write_text(json.dumps({str(case.export): case.samples for case in cases.values()}))
    command = [sys.executable, Path(__file__).with_name("serve.py"), requests]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=300).stdout)


@each_case
def test_the_program_predicts_the_same_with_torch_alone(cases, served, name):
    case = cases[name]
    together, one_by_one = served[str(case.export)]
    assert np.ptp(case.predicted) > 1e-3
    np.testing.assert_allclose(together, case.predicted, rtol=0, atol=1e-5)
    np.testing.assert_allclose(one_by_one, case.predicted[:20], rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ["fp16", "int8"])
def test_smaller_tables_predict_as_fp32_ones_with_their_values(cases, served, name, tmp_path):
    folder = shutil.copytree(cases["mixed"].export, tmp_path / "rounded")
    program = torch.export.load(folder / "model.pt2")
    for place, table in enumerate(stored_tables(cases[name].export).values()):
        program.state_dict[f"tables.{place}.weight"].copy_(
            table["weight"] * table.get("scales", torch.ones(1))[:, None]
        )
    torch.export.save(program, folder / "model.pt2")
    expected = manuals_scorer()(folder)(cases[name].samples).tolist()
    together, one_by_one = served[str(cases[name].export)]
    assert together == pytest.approx(expected, abs=1e-6) and one_by_one == pytest.approx(expected[:20], abs=1e-6)
    assert together == pytest.approx(cases[name].predicted, abs=0.01)


def sharded_predictions(run):
    dataset = load_dataset(run.job.data)
    with torch.no_grad():
        return load_model(run.job, dataset, run.checkpoint).eval()(as_batch(dataset.samples, 0.0))[1][1][:, 0].sigmoid()


@pytest.mark.parametrize("data", ["{samples: 100}", "{samples: 100, bag_sizes: [1, 3], hash_rows: 50}"])
def test_a_synthetic_run_takes_rows(tmp_path, data):
    train(tmp_path / "run", f"data={data}", *SMALL)
    export(str(tmp_path / "run"), str(tmp_path / "export"))
    run = open_run(str(tmp_path / "run"))
    samples = load_dataset(run.job.data).samples
    rows = [torch.tensor(bags.ids).long() for bags in samples.sparse.values()]
    lengths = [torch.tensor(bags.lengths).long() for bags in samples.sparse.values() if bags.lengths is not None]
    found = torch.export.load(tmp_path / "export/model.pt2").module()(torch.tensor(samples.dense), rows, lengths)
    assert found.tolist() == pytest.approx(on_ranks(2, sharded_predictions, run)[0].tolist(), abs=1e-5)
    with pytest.raises(ConfigError, match="synthetic samples, which have rows and no ids"):
        recplug.row_lookup(tmp_path / "export", next(iter(samples.sparse)))


def test_the_program_refuses_rows_and_lengths_that_do_not_fit(cases):
    program = torch.export.load(cases["released_files"].export / "model.pt2").module()

    def score(user, tags, lengths):
        return program(torch.zeros(2, 1), [torch.tensor(user), torch.tensor(tags)], [torch.tensor(lengths)]).tolist()

    assert score([0, 6], [4, -1, -1], [2, 1]) == score([0, 6], [4], [1, 0])
    for lengths in ([1, 0], [2, 1], [3, -1]):
        with pytest.raises(RuntimeError, match=r"the lengths of rows\[1\]"):
            score([0, 6], [1, 2], lengths)
    for user, tags in (([0, 7], [1, 2]), ([0, 6], [1, 5])):
        with pytest.raises((IndexError, RuntimeError), match=r"[Ii]ndex"):
            score(user, tags, [1, 1])


def test_the_files_have_nothing_of_this_install(cases):
    folder = cases["mixed"].export
    program = torch.export.load(folder / "model.pt2")
    operators = {str(node.target) for node in program.graph.nodes if node.op == "call_function"}
    assert {each for each in operators if not each.startswith(("aten.", "<built-in"))} == set()
    with zipfile.ZipFile(folder / "model.pt2") as archive:
        assert not any(str(CHECKOUT).encode() in archive.read(name) for name in archive.namelist())
    assert len({path.stat().st_mode for path in folder.iterdir()}) == 1


def stored_tables(folder):
    state = torch.export.load(folder / "model.pt2").state_dict
    return {
        name: {key: state[full] for key in ("weight", "scales") if (full := f"tables.{place}.{key}") in state}
        for place, name in enumerate(json.loads((folder / "features.json").read_text())["tables"])
    }


def test_an_export_has_each_weight_once_and_no_row_without_an_id(cases):
    folder = cases["mixed"].export
    tables = json.loads((folder / "features.json").read_text())["tables"]
    assert tables["user"]["rows"] == 20 and tables["class"]["rows"] == 11  # of 64 managed and 11 hashed rows
    assert {name: each["weight"].shape for name, each in stored_tables(folder).items()} == {
        name: (each["rows"], 4) for name, each in tables.items()
    }
    assert [path.name for path in folder.glob("*.safetensors")] == ["managed.safetensors"]
    assert {each.dtype for each in load_file(folder / "managed.safetensors").values()} == {torch.int64}
    with zipfile.ZipFile(folder / "model.pt2") as archive:
        stored = sum(each.file_size for each in archive.infolist() if "/weights/weight_" in each.filename)
    assert stored == sum(each.nbytes for each in torch.export.load(folder / "model.pt2").state_dict.values())


@pytest.mark.parametrize(("name", "dtype", "row_bytes"), [("fp16", torch.float16, 8), ("int8", torch.int8, 4 + 4)])
def test_smaller_tables_are_within_their_rounding(cases, name, dtype, row_bytes):
    exact, folder = stored_tables(cases["mixed"].export), cases[name].export
    about = json.loads((folder / "features.json").read_text())
    assert about["dtype"] == name
    for table, stored in stored_tables(folder).items():
        weight = exact[table]["weight"]
        assert stored["weight"].dtype == dtype
        assert sum(each.nbytes for each in stored.values()) == len(weight) * row_bytes
        vectors = torch.tensor(pq.read_table(folder / about["vectors"][table])["vector"].to_pylist())
        assert torch.equal(vectors, stored["weight"].float() * stored.get("scales", torch.ones(1))[:, None])
        bound = weight.abs().amax(1, keepdim=True) / (253.9 if name == "int8" else 2**11)
        assert ((vectors - weight).abs() <= bound).all()


def test_vectors_have_their_rows_and_ids(cases):
    def read(name, table):
        folder = cases[name].export
        found = pq.read_table(folder / json.loads((folder / "features.json").read_text())["vectors"][table])
        assert found["vector"].type.list_size == 4
        found = found.to_pydict()
        assert found.pop("vector") == stored_tables(folder)[table]["weight"].tolist()
        return found

    assert read("ratings", "movie") == {"row": list(range(10)), "id": [str(movie) for movie in range(10)]}
    assert read("mixed", "site") == {"row": list(range(8))}
    assert len(read("mixed", ODD)["row"]) == 14  # each of the two ranks kept a row for unknown ids
    users, rows = read("mixed", "user"), recplug.row_lookup(cases["mixed"].export, "user")(range(20)).tolist()
    expected = {row: row_of(user, 2**64) for user, row in enumerate(rows)}
    assert {row: each % 2**64 for row, each in zip(users["row"], users["hash"], strict=True)} == expected


def test_an_id_has_the_readers_row_however_it_is_stored(cases, tmp_path):
    case = cases["mixed"]
    rows_of, config = recplug.row_lookup(case.export, "class"), open_run(str(case.run)).job.data
    same = [260, "260", 260.0, " 260 ", "260.0", "2.6E2", b"260", np.int32(260), np.float32(260), Decimal("260.00")]
    assert rows_of(same).tolist() == [row_of(260, 11)] * len(same)
    assert rows_of([2**53 + 1, 0.5, 2**64]).tolist() == [row_of(each, 11) for each in (2**53 + 1, 0.5, 2**64)]
    assert rows_of(torch.tensor([260])).tolist() == [row_of(260, 11)] and rows_of([]).shape == (0,)
    for ids in (["007", "e\u0301", "", None, "12e34"], [1.5, None, float("nan"), -3.0, 1e9], [2**60, -1, None, 0, 7]):
        others = {"y": [0, 1, 0, 1, 0], **{name: ["1"] * 5 for name in COLUMNS[2:]}}
        pq.write_table(pa.table({"user": ids, **others}), path := tmp_path / "log.parquet")
        _, bags = features(load_dataset(config.model_copy(update={"path": path, "eval_fraction": 0})))
        assert [[row] for row in rows_of(ids)] == [[row] for row in rows_of(pa.array(ids))] == bags["class"]
    for ids, cause in (([1, 2.0**60], "row 2: .* lost digits"), ("260", r"pass \[id\]"), ([[1]], "a flat list")):
        with pytest.raises(InputError, match=cause):
            rows_of(ids)


def test_an_id_without_a_row_gets_minus_one(cases):
    assert recplug.row_lookup(cases["ratings"].export, "movie")([3, 4.0, "5", 10, None]).tolist() == [3, 4, 5, -1, -1]
    assert recplug.row_lookup(cases["histories"].export, "mean")([3, "x"]).tolist() == [
        *recplug.row_lookup(cases["histories"].export, "user")([3]),
        -1,
    ]
    assert recplug.row_lookup(cases["mixed"].export, "user")([20, "x"]).tolist() == [-1, -1]
    assert recplug.row_lookup(cases["released_files"].export, "tags")(["t1", ""]).tolist() == [row_of("t1", 5), -1]
    with pytest.raises(ConfigError, match="did you mean 'movie'"):
        recplug.row_lookup(cases["ratings"].export, "movies")
    with pytest.raises(InputError, match="is not an export"):
        recplug.row_lookup(cases["ratings"].run, "movie")


def test_the_docstrings_example_runs(cases):
    names = {"recplug": recplug, "torch": torch}
    exec(textwrap.dedent(inspect.getdoc(recplug.row_lookup).partition("Example:\n")[2]), names)
    assert names["movie_inputs"](cases["ratings"].export).tolist() == [-1, -1]


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def export_to_a_full_disk(run, out):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))  # less than the program takes
    try:
        with pytest.raises(InputError, match="File too large"):
            export(run, str(out))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_an_export_replaces_another_whole_or_not_at_all(cases, tmp_path):
    out, run = shutil.copytree(cases["ratings"].export, tmp_path / "out"), str(RELEASED / "files" / "run")
    before = contents(tmp_path)
    on_ranks(1, export_to_a_full_disk, run, out)
    assert contents(tmp_path) == before
    export(run, str(out))
    assert {path.name for path in contents(tmp_path)} == {"out", "features.json", "model.pt2"}


def test_what_is_not_an_export_is_left_alone(cases, tmp_path, monkeypatch):
    (shutil.copytree(cases["ratings"].export, tmp_path / "added") / "notes.txt").write_text("mine")
    for name in ("other", "empty"):
        (tmp_path / name).mkdir()
    (tmp_path / "other" / "features.json").write_text("{}")
    monkeypatch.chdir(tmp_path / "empty")
    before, run = contents(tmp_path), str(RELEASED / "files" / "run")
    for out, cause in {
        "..": "is not an export",
        "../other": "did not write its features.json",
        "../added": "has 'notes.txt' beside an export",
        "../added/notes.txt": "Not a directory",
        ".": "is the current folder",
        "memory://export": "a local folder",
    }.items():
        with pytest.raises(ConfigError, match=cause):
            export(run, out)
    with pytest.raises(ConfigError, match="did you mean 'user'"):
        export(run, "new", ["users"])
    assert contents(tmp_path) == before
