import json
import mmap
import os

import pytest
import torch

from recplug import ConfigError
from recplug.app.bench.meters import peak_bytes
from recplug.app.bench.run import run_bench
from recplug.app.bench.workload import Reference, made_up, sequence_workload, workload_of
from recplug.app.cli.bench import BenchSection, bench
from recplug.app.dlrm.config import load_job
from tests.app.cli.forked import run_forked
from tests.ranks import on_ranks


def test_bench_reports_every_contender(tmp_path):
    small = ["--tables=2", "--rows=50", "--dim=32", "--batch-size=8", "--bag-size=5", "--rounds=1"]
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
    assert results["managed", "recplug dynamic"]["wire_bytes"] == results["managed", "recplug default"]["wire_bytes"]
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
        "small",
        "sequence",
        "weighted",
        "positions",
        "managed",
        "dlrm",
        "top-k row_wise",
        "top-k table_wise",
        "top-k column_wise",
    }
    assert report["tuned_malloc"]
    assert results["small", "recplug fp32"]["wire_bytes"] == rows_sent * 128  # the flags hold here too
    assert report["section_workloads"]["sequence"]["rows"] == 50
    assert (
        0 < results["sequence", "recplug fp32 dedup"]["wire_bytes"] < results["sequence", "recplug fp32"]["wire_bytes"]
    )
    assert [name for (section, name), each in results.items() if section == "sequence" and each["baseline"]] == [
        "stock fp32"
    ]
    assert {section for section, name in results if name == "recplug default"} == {
        section for section, name in results if name == "recplug fp32"
    }


def test_bench_takes_a_job_and_joins_a_process_group():
    job = load_job(overrides=["data.samples=400", "train.batch_size=16", "sharding.tables.*.sharding=table_wise"])
    chosen = ["recplug job", "recplug mx4", "stock fp16"]
    report = on_ranks(2, run_bench, ["embedding"], job, ["stock fp16"], 1, False, chosen)[0]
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


def test_a_section_has_its_own_shape_except_where_a_flag_is_given():
    small = workload_of(Reference().for_section("small"), 2).describe()
    assert (small["tables"], small["rows"], small["dim"], small["batch_size_per_rank"]) == (26, 2_600_000, 16, 256)
    flagged = Reference(dim=128, given=("dim",)).for_section("small")
    assert (flagged.dim, flagged.batch_size) == (128, 256)


def test_targets_are_the_history_shifted_by_one_and_negatives_are_uniform():
    workload = sequence_workload(Reference().for_section("sequence"), 2)
    assert (workload.dataset.table_rows, workload.model.embedding_dim) == ({"item": 200_000}, 128)
    batch = workload.batches(torch.device("cpu"), rank=1)[0].sparse
    assert batch.keys() == ["history", "target", "negatives"] and set(batch.lengths().tolist()) == {200}
    history, target, negatives = batch.values().view(3, 64, 200)
    assert torch.equal(history[:, 1:], target[:, :-1])
    assert history.unique().numel() < 0.4 * 12_800 and negatives.unique().numel() > 0.95 * 12_800


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"job_file": "job.yaml", "only": [BenchSection.small]}, "leave out --only small"),
        ({"job_file": "job.yaml", "only": [BenchSection.sequence]}, "leave out --only sequence"),
        ({"simulate_ranks": 4, "only": [BenchSection.sequence]}, "leave out --only sequence"),
        ({"simulate_ranks": 4, "contender": ["stock fp32"]}, "leave out --contender"),
    ],
)
def test_flags_that_contradict_each_other_are_refused(arguments, message):
    with pytest.raises(ConfigError, match=message):
        bench(**arguments)


def _refusals():
    with pytest.raises(ConfigError, match=r"--contender: there is no contender 'recplug defualt'.*recplug default"):
        run_bench(["small"], Reference(), (), 1, chosen=["recplug defualt"])
    for section in ("small", "sequence"):
        with pytest.raises(ConfigError, match=f"section {section} needs"):
            run_bench([section], Reference(dim=2**30, given=("dim",)), (), 1)


def test_an_unknown_contender_and_tables_that_cannot_fit_are_refused():
    on_ranks(1, _refusals)


def _peaks_of_reading_shared_memory(size):
    with open(os.memfd_create("test"), "r+b") as file:
        file.truncate(size)
        shared = torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8).fill_(7)
    peaks = [peak_bytes(part.max, torch.device("cpu")) for part in (shared, shared, shared[: size // 2])]
    assert shared.min() == 7
    return peaks


def test_peak_memory_counts_the_shared_pages_that_each_contender_touches():
    size = 2**25
    (peaks,) = on_ranks(1, _peaks_of_reading_shared_memory, size)
    assert peaks == pytest.approx([size, size, size // 2], abs=size // 8)


def test_ids_follow_zipf():
    ids = torch.from_numpy(made_up({"t": 100}, 100_000, "zipf").samples.sparse["t"].ids)
    first, second = ids.bincount().topk(2).values
    assert abs(first / second - 2**1.1) < 0.1
