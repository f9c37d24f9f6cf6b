import json

import torch

from recplug.app.bench.run import run_bench
from recplug.app.bench.workload import Reference, made_up, workload_of
from recplug.app.dlrm.config import load_job
from tests.app.cli.forked import run_forked
from tests.ranks import on_ranks


def test_bench_reports_every_contender(tmp_path):
    small = ["--tables=2", "--rows=50", "--dim=32", "--batch-size=8", "--rounds=1"]
    done = run_forked("bench", *small, "--out", tmp_path / "bench.json")
    assert done.returncode == 0, done.stderr
    report = json.loads((tmp_path / "bench.json").read_text())
    results = {(result["section"], result["name"]): result for result in report["results"]}
    assert {name for _, name in results} >= {"FBGEMM mx4", "stock fp32", "stock fp16", "stock mx4"}
    assert all(name in done.stdout for _, name in results)
    rows_sent = 2 * 2 * 8  # each of 2 ranks sends 8 rows forward and 8 backward
    assert results["embedding", "recplug fp32"]["wire_bytes"] == rows_sent * 128
    assert results["embedding", "recplug mx4"]["wire_bytes"] == rows_sent * 17
    for section in ("positions", "managed"):
        assert 0 < 7 * results[section, "recplug mx4"]["wire_bytes"] < results[section, "recplug fp32"]["wire_bytes"]
    assert results["dlrm", "recplug mx4 dedup"]["wire_bytes"] < rows_sent * 17
    assert results["embedding", "stock fp32"]["link_bytes"] > rows_sent * 128
    assert {section for section, _ in results} == {
        "codec",
        "tbe",
        "backward",
        "its lookup",
        "twa",
        "embedding",
        "multi-hot",
        "weighted",
        "positions",
        "managed",
        "dlrm",
    }
    assert report["tuned_malloc"]


def test_bench_takes_a_job_and_joins_a_process_group():
    job = load_job(overrides=["data.samples=400", "train.batch_size=16", "sharding.tables.*.sharding=table_wise"])
    without = [
        "stock fp32",
        "stock fp16",
        "stock mx4",
        "recplug fp32",
        "recplug fp32 manual",
        "recplug fp32 dedup",
        "recplug mx4 dedup",
        "recplug balanced",
    ]
    report = on_ranks(2, run_bench, ["embedding"], job, without, 1)[0]
    rows_sent = 7 * 2 * 8
    assert [(each.name, each.wire_bytes) for each in report.results] == [
        ("recplug mx4", rows_sent * 17),
        ("recplug job", rows_sent * 17),
    ]


def _bag_sizes():
    workload = workload_of(Reference(rows=50, batch_size=4), 1)
    one_hot, multi_hot = (each.batches(torch.device("cpu"))[1].sparse for each in (workload, workload.multi_hot()))
    assert torch.equal(multi_hot.values()[multi_hot.offsets()[:-1]], one_hot.values())
    return multi_hot.lengths()[::4].tolist()


def test_multi_hot_bags_have_mlperfs_sizes_and_keep_their_first_id():
    (sizes,) = on_ranks(1, _bag_sizes)
    assert (len(sizes), sum(sizes), sizes[20]) == (26, 214, 100)


def test_ids_follow_zipf():
    ids = torch.from_numpy(made_up({"t": 100}, 100_000, "zipf").samples.sparse["t"].ids)
    first, second = ids.bincount().topk(2).values
    assert abs(first / second - 2**1.1) < 0.1
