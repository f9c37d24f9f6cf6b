import contextlib
import json
import os
import pickle
import resource
import signal
import time
import zlib
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec import KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

import recplug
from recplug.checkpoint import folder as disk
from recplug.checkpoint.background import Mailbox
from tests.checkpoint.training import TABLES, build, step, whole
from tests.embedding.models import Batch, Model, dense_optimizer
from tests.embedding.twins import T, collection, local_parts, make_batch
from tests.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def _train_save_and_go_on(folder, sharding, name):
    model, optimizer = build(sharding, name)
    step(model, optimizer, 0)
    with mock.patch("recplug.checkpoint.ranks.CHUNK_BYTES", 100):
        recplug.save_checkpoint(folder, model, optimizer, extra={"step": 1})
    step(model, optimizer, 1)
    return whole(model)


def _load_and_go_on(folder, sharding, name):
    model, optimizer = build(sharding, name, seed=1, lr=9)
    assert recplug.load_checkpoint(folder, model, optimizer) == {"step": 1}
    step(model, optimizer, 1)
    return whole(model)


ON_RANK_1 = {"sharding": "table_wise", "rank": 1}


@pytest.mark.parametrize(
    ("name", "saved_as", "loaded_as"),
    [
        ("adagrad", (2, "column_wise"), (3, "row_wise")),
        ("adagrad", (4, "row_wise"), (2, "data_parallel")),
        ("adagrad", (1, "table_wise"), (4, "grid")),
        ("rowwise_adagrad", (2, "data_parallel"), (4, "row_wise")),
        ("rowwise_adagrad", (3, ON_RANK_1), (2, "data_parallel")),
        ("rowwise_adagrad", (2, "table_row_wise"), (3, ON_RANK_1)),
        ("rowwise_adagrad", (2, "column_wise"), (3, {"sharding": "grid", "ranks": [0, 1, 2] * 2})),
    ],
)
def test_training_goes_on_alike_under_another_plan(tmp_path, name, saved_as, loaded_as):
    expected = on_ranks(saved_as[0], _train_save_and_go_on, tmp_path, saved_as[1], name)[0]
    for found in on_ranks(loaded_as[0], _load_and_go_on, tmp_path, loaded_as[1], name):
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def _row_state(folder, saved_ranks, loaded_ranks):
    tables, states = [T("t", dim=12, rows=1)], []
    for ranks in (saved_ranks, loaded_ranks):
        config = {
            "optimizer": {"name": "rowwise_adagrad"},
            "tables": {"t": {"sharding": "column_wise", "ranks": ranks}},
        }
        model = recplug.shard(collection(tables), config)
        if states:
            recplug.load_checkpoint(folder, model)
        else:
            batch = KeyedJaggedTensor(["t"], torch.tensor([0]), lengths=torch.tensor([1]))
            model(batch).values().backward(torch.tensor([[1.0] * 6 + [3.0] * 6]))
            recplug.save_checkpoint(folder, model)
        state, total = model.fused_optimizer.state_dict()["state"], torch.zeros(len(ranks))
        for part, place in local_parts(state["embedding_bags.t.weight"]["t.momentum1"]) if state else ():
            total[place] = part
        dist.all_reduce(total)
        states.append(total.tolist())
    return states


@pytest.mark.parametrize(
    ("saved_ranks", "loaded_ranks", "expected"),
    [([0, 1], [1], [[1, 9], [5]]), ([0], [1, 0], [[5], [5, 5]]), ([1, 0], [0, 1, 0], [[1, 9], [1, 5, 9]])],
)
def test_row_wise_adagrad_to_and_from_column_wise(tmp_path, saved_ranks, loaded_ranks, expected):
    found = on_ranks(2, _row_state, tmp_path, saved_ranks, loaded_ranks)[0]
    assert found == [pytest.approx(each, rel=1e-5) for each in expected]


def _through_stock_and_unsharded(folder):
    tables = [T("a", dim=8), T("b", dim=16)]
    ours, _ = build("row_wise", tables=tables)
    ours(Batch(make_batch(tables, 8, 0)))[0].backward()
    recplug.save_checkpoint(folder / "ours", ours)

    module = Model(tables, seed=1)
    plan = recplug.plan(module, {"tables": {"a": {"sharding": "column_wise"}, "b": {"sharding": "data_parallel"}}})
    sharder = EmbeddingBagCollectionSharder({"optimizer": EmbOptimType.EXACT_ADAGRAD})
    stock = DistributedModelParallel(module, plan=plan, sharders=[sharder])
    recplug.load_checkpoint(folder / "ours", stock)
    recplug.save_checkpoint(folder / "stock", stock)

    unsharded = Model(tables, seed=2)
    if dist.get_rank() == 0:  # alone, as a server would
        recplug.load_checkpoint(folder / "stock", unsharded)
        recplug.save_checkpoint(folder / "unsharded", unsharded)
    dist.barrier()
    again = [build("table_wise", seed=3, tables=tables)[0] for _ in range(2)]
    for model, source in zip(again, ("stock", "unsharded"), strict=True):
        recplug.load_checkpoint(folder / source, model, weights_only=True)
    for model in (stock, *again):
        torch.testing.assert_close(whole(model), whole(ours), rtol=0, atol=0)


def test_weights_move_between_recplug_stock_and_unsharded(tmp_path):
    on_ranks(2, _through_stock_and_unsharded, tmp_path)


def _stock_dense_kernel(folder):
    module = collection(TABLES[:1])
    plan = recplug.plan(module, {"tables": {"a": {"sharding": "row_wise"}}})
    plan.plan[""]["a"].compute_kernel = "dense"
    model = DistributedModelParallel(module, plan=plan, sharders=[EmbeddingBagCollectionSharder()])
    with pytest.raises(recplug.ConfigError, match="the dense optimizer steps the sharded table"):
        recplug.save_checkpoint(folder, model, torch.optim.Adagrad(model.parameters()))


def test_a_dense_optimizer_over_shards_is_refused(tmp_path):
    on_ranks(2, _stock_dense_kernel, tmp_path)


def _torchrecs_wrappers(folder):
    models = [build("row_wise", seed=seed)[0] for seed in range(2)]
    dense = [dict(in_backward_optimizer_filter(model.named_parameters())) for model in models]
    optimizers = [
        CombinedOptimizer([model.fused_optimizer, KeyedOptimizerWrapper(own, torch.optim.Adam)])
        for model, own in zip(models, dense, strict=True)
    ]
    step(models[0], optimizers[0], 0)
    recplug.save_checkpoint(folder, models[0], optimizers[0])
    recplug.load_checkpoint(folder, models[1], optimizers[1])
    for model, optimizer in zip(models, optimizers, strict=True):
        step(model, optimizer, 1)
    torch.testing.assert_close(*map(whole, models), rtol=0, atol=0)


def test_torchrecs_optimizer_wrappers(tmp_path):
    on_ranks(2, _torchrecs_wrappers, tmp_path)


def _refusal(folder, kind=torch.optim.Adam, **options):
    model, _ = build("row_wise", seed=1, **options)
    before = whole(model)
    with pytest.raises(recplug.InputError) as raised:
        recplug.load_checkpoint(folder, model, dense_optimizer(model, kind))
    torch.testing.assert_close(whole(model), before, rtol=0, atol=0)
    return str(raised.value)


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def newer(path):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 4}))


@pytest.mark.parametrize(
    ("name", "harm", "message"),
    [
        ("__1_0.distcp", flip, "is damaged"),
        ("__0_0.distcp", lambda path: path.write_bytes(path.read_bytes()[:-1]), "is truncated"),
        (".metadata", flip, "is damaged"),
        ("state.pt", lambda path: path.unlink(), "cannot be read"),
        ("checkpoint.json", flip, "is damaged"),
        ("checkpoint.json", newer, "format version 4"),
        ("checkpoint.json", lambda path: path.unlink(), "holds no checkpoint"),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_name(tmp_path, name, harm, message):
    on_ranks(2, _train_save_and_go_on, tmp_path, "row_wise", "adagrad")
    harm(next(tmp_path.rglob(name)))
    assert all(name in each and message in each for each in on_ranks(2, _refusal, tmp_path))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"tables": (T("a", dim=8, rows=24), TABLES[1])},
            "embedding_bags.a.weight has shape [23, 8] in it, and [24, 8]",
        ),
        ({"tables": (T("c", dim=8), TABLES[1])}, "only the model has sparse.embedding_bags.c.weight"),
        ({"name": "rowwise_adagrad"}, "the optimizer state of sparse.embedding_bags.a.weight"),
        ({"kind": torch.optim.SGD}, "its dense optimizer, ['Adam']"),
    ],
)
def test_a_checkpoint_of_another_model_is_refused(tmp_path, options, message):
    on_ranks(2, _train_save_and_go_on, tmp_path, "row_wise", "adagrad")
    assert all(message in each for each in on_ranks(2, _refusal, tmp_path, **options))


class Touch:
    """Makes a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize(
    ("kind", "name"),
    [("own", ".metadata"), ("own", "state.pt"), ("own", "__0_0.distcp"), ("plain", ".metadata"), ("plain", "entry")],
)
def test_a_load_runs_no_code_from_the_folder(tmp_path, kind, name):
    """The sizes and checksums are right, as they are in a folder that someone has made for the purpose."""
    folder, marker, saved, model = tmp_path / "ckpt", tmp_path / "marker", torch.nn.Linear(9, 9), torch.nn.Linear(9, 9)
    if kind == "own":
        recplug.save_checkpoint(folder, saved)
    else:
        dcp.save({"model": saved.state_dict(), "note": Touch(marker) if name == "entry" else 1}, checkpoint_id=folder)
    for path in folder.rglob(name):
        if name == "state.pt":
            torch.save({"dense": None, "extra": Touch(marker)}, path)
        else:  # in place of the last tensor, or of the metadata
            content = path.read_bytes()
            start = max(content.rfind(b"PK\3\4", 0, content.rfind(b"data.pkl", 0, content.rfind(b"PK\3\4"))), 0)
            path.write_bytes((content[:start] + pickle.dumps(Touch(marker), 2)).ljust(len(content), b"\0"))
        if kind == "own":
            manifest, content = disk.read_manifest(folder), path.read_bytes()
            manifest["files"][name] = [len(content), zlib.crc32(content)]
            (folder / disk.MANIFEST).write_bytes(disk.manifest_bytes(manifest))
    before = {key: each.clone() for key, each in model.state_dict().items()}
    with pytest.raises(recplug.InputError, match="could run code"):
        recplug.load_checkpoint(folder, model)
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert not marker.exists()


@pytest.mark.parametrize("way", ["../{}", "{tmp_path}/{}"], ids=["relative", "absolute"])
@pytest.mark.parametrize("named_in", ["manifest", "metadata"])
def test_a_load_reads_no_file_outside_the_folder(tmp_path, named_in, way):
    folder, other, model = tmp_path / "ckpt", tmp_path / "other", torch.nn.Linear(9, 9)
    if named_in == "manifest":
        recplug.save_checkpoint(other, torch.nn.Linear(9, 9))
        manifest = disk.read_manifest(other)
        manifest["data"] = way.format(f"other/{manifest['data']}", tmp_path=tmp_path)
        name, content = disk.MANIFEST, disk.manifest_bytes(manifest)
    else:
        metadata = dcp.save({"model": torch.nn.Linear(9, 9).state_dict()}, checkpoint_id=other)
        for stored in metadata.storage_data.values():
            stored.relative_path = way.format(f"other/{stored.relative_path}", tmp_path=tmp_path)
        name, content = ".metadata", pickle.dumps(metadata)
    folder.mkdir()
    (folder / name).write_bytes(content)
    before = model.weight.clone()
    with pytest.raises(recplug.InputError, match="which is outside its folder"):
        recplug.load_checkpoint(folder, model)
    assert torch.equal(model.weight, before)


def _save_beside_planted_outcomes(folder, marker):
    conclude = Mailbox.conclude

    def planted(mailbox, *args):
        for path in folder.glob("*/ranks"):
            with contextlib.suppress(FileExistsError), (path / f"outcome-{1 - dist.get_rank()}").open("xb") as file:
                pickle.dump(Touch(marker), file)
        time.sleep(0.2 * dist.get_rank())  # so that each rank finds the planted file before the real one
        conclude(mailbox, *args)

    with mock.patch.object(Mailbox, "conclude", planted):
        recplug.save_checkpoint(folder, model := build("row_wise")[0], extra={"step": 7}, asynchronous=True).result()
    return recplug.load_checkpoint(folder, model)


def test_a_background_save_runs_no_code_from_the_folder(tmp_path):
    assert on_ranks(2, _save_beside_planted_outcomes, tmp_path / "ckpt", tmp_path / "marker") == [{"step": 7}] * 2
    assert not (tmp_path / "marker").exists()


def _save_without_room(folder, rank, room):
    model, optimizer = build("row_wise")
    recplug.save_checkpoint(folder, model, optimizer)
    old, files = whole(model), sorted(folder.rglob("*"))
    step(model, optimizer, 0)
    with pytest.raises(recplug.ConfigError, match="not NumPy values"):
        recplug.save_checkpoint(folder, model, optimizer, extra={"step": np.int64(1)})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    if dist.get_rank() == rank:
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))  # writes now fail as on a full disk
    try:
        with pytest.raises(OSError, match=r"stays as it was.*too large"):
            recplug.save_checkpoint(folder, model, optimizer)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    recplug.load_checkpoint(folder, model, optimizer)
    torch.testing.assert_close(whole(model), old, rtol=0, atol=0)
    assert sorted(folder.rglob("*")) == files


@pytest.mark.parametrize(("rank", "room"), [(0, 0), (1, 3000)])
def test_a_failed_save_keeps_the_old_checkpoint(tmp_path, rank, room):
    on_ranks(2, _save_without_room, tmp_path, rank, room)


def test_every_byte_is_on_disk_before_the_manifest_names_it(tmp_path):
    """Or a power cut could lose the old checkpoint and the end of the new one."""
    fsync, synced_bytes = os.fsync, {}

    def recording_fsync(descriptor):
        if not (tmp_path / "checkpoint.json").exists():
            synced_bytes[os.fstat(descriptor).st_ino] = os.fstat(descriptor).st_size
        fsync(descriptor)

    with mock.patch("os.fsync", recording_fsync):
        recplug.save_checkpoint(tmp_path, Model(TABLES))
    files = {path.name: path.stat() for path in tmp_path.rglob("*") if path.is_file()}
    assert len(files) == 4
    assert {name: synced_bytes.get(each.st_ino) for name, each in files.items()} == {
        name: each.st_size for name, each in files.items()
    }
