"""A simulated world's byte counts, against hand calculations and against real ranks."""

import json
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torchrec import KeyedJaggedTensor

import recplug
from recplug import ConfigError
from recplug.app.bench.simulate import shard_by_stock, simulate
from recplug.app.bench.simulated_world import simulated_world
from recplug.app.dlrm.config import load_job
from recplug.app.dlrm.tables import collection
from recplug.config import load_config
from tests.app.cli.forked import run_forked
from tests.ranks import on_ranks

ROWS, DIM, IDS = 50_000, 64, 1024


def _one_hot_step(shard, sharding):
    """Each rank reads rows of its own choice, drawn uniformly."""
    model = shard(collection({"t": (ROWS, DIM)}), load_config({"tables": {"t": {"sharding": sharding}}}))
    ids = torch.randint(ROWS, (IDS,), generator=torch.Generator().manual_seed(dist.get_rank()))

    def step():
        model(KeyedJaggedTensor(["t"], ids, lengths=torch.ones(IDS, dtype=torch.int32))).values().sum().backward()

    step()
    step()  # DDP settles its buckets in the first two
    return step


def _sent(shard, sharding, ranks):
    with simulated_world(ranks) as tally:
        step = _one_hot_step(shard, sharding)
        tally.sent_bytes.clear()
        step()
    return tally.sent_bytes


def test_row_wise_at_128_ranks_sends_a_hundredth_of_stocks_embeddings():
    stock, ours = (_sent(shard, "row_wise", 128) for shard in (shard_by_stock, recplug.shard))
    assert stock["embeddings"] == 2 * 127 * IDS * DIM * 4
    assert IDS * DIM * 4 < ours["embeddings"] <= stock["embeddings"] / 100
    assert 0 < ours["ids"] < stock["ids"]
    assert stock.keys() == ours.keys() == {"ids", "embeddings"}


@pytest.mark.parametrize(("ranks", "times_fewer"), [(8, 10), (128, 1)])
def test_replicas_send_fewer_bytes_than_stocks_all_reduce(ranks, times_fewer):
    stock, ours = (_sent(shard, "data_parallel", ranks)["replicas"] for shard in (shard_by_stock, recplug.shard))
    assert stock == 2 * (ranks - 1) * ROWS * DIM * 4 // ranks
    assert ours <= stock / times_fewer
    read_by_one, read_by_any = (ROWS * (1 - (1 - 1 / ROWS) ** (IDS * count)) for count in (1, ranks))
    assert ours == pytest.approx((read_by_one + read_by_any) * (ranks - 1) / ranks * (DIM + 1) * 4, rel=0.03)


def _sent_by_a_real_rank():
    with mock.patch.dict(os.environ, GROUP_RANK=str(dist.get_rank())):  # as on three hosts
        step = _one_hot_step(recplug.shard, "data_parallel")
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
        step()
    return sum(call.args[1].nbytes - call.args[3][dist.get_rank()] * call.args[1].itemsize for call in spy.mock_calls)


def test_replicas_send_as_much_as_those_of_real_ranks():
    real = on_ranks(3, _sent_by_a_real_rank)
    assert _sent(recplug.shard, "data_parallel", 3).total() == pytest.approx(sum(real) / 3, rel=0.05)


def test_a_job_with_every_sharding_is_counted_by_kind():
    placed = ["data_parallel", "row_wise", "table_row_wise", "table_wise", "column_wise", "grid"]
    tables = [f"sharding.tables.C{number}.sharding={name}" for number, name in enumerate(placed, 1)]
    data = ["data.bag_sizes=[2,3,4,1,1,2]", "data.hash_rows=600", "data.samples=512", "train.batch_size=128"]
    job = load_job(overrides=[*data, *tables, "model.embedding_dim=64", "sharding.cluster.hosts=2"])
    report = simulate(8, ["dlrm"], job)
    stock, ours = (result.sent_bytes for result in report.results)
    assert len(report.shardings) == len(placed)
    layers = [(13, 64), (64, 64), (64 + 7 * 6 // 2, 64), (64, 1)]
    assert stock["dense"] == ours["dense"] == 2 * 7 * 4 * sum((fan_in + 1) * out for fan_in, out in layers) // 8
    assert stock["replicas"] == 2 * 7 * 600 * 64 * 4 // 8
    assert all(0 < ours[kind] < stock[kind] for kind in ("embeddings", "replicas"))
    assert ours["ids"] > 0 == ours["other"] == stock["other"]


def test_the_command_writes_json(tmp_path):
    small = ["--tables=2", "--rows=50", "--dim=32", "--batch-size=8", "--rounds=1", "--simulate-ranks=4"]
    done = run_forked("bench", *small, "--out", tmp_path / "bench.json")
    assert done.returncode == 0, done.stderr
    assert "Simulated: rank 0 of 4" in done.stdout
    report = json.loads((tmp_path / "bench.json").read_text())
    assert report["simulated_ranks"] == 4
    assert [(each["section"], each["name"], each["sent_bytes"]["dense"] > 0) for each in report["results"]] == [
        (section, name, section == "dlrm") for section in ("embedding", "dlrm") for name in ("stock fp32", "recplug")
    ]


@pytest.mark.parametrize(
    ("ranks", "message"),
    [(-1, "2 to 4,096 ranks"), (1, "2 to 4,096"), (10**9, "2 to 4,096"), (600, "too few for 600"), (7, "not divide")],
)
def test_a_bad_number_of_ranks_is_refused(ranks, message):
    with pytest.raises(ConfigError, match=message):
        simulate(
            ranks,
            ["embedding"],
            load_job(overrides=["train.batch_size=512", "data.samples=400", "sharding.cluster.hosts=2"]),
        )
    assert not dist.is_initialized()
