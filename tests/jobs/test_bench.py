import json
import subprocess
import sys

import torch

from recplug.jobs.bench.workload import Workload


def test_bench_reports_every_contender(tmp_path):
    small = ["--tables=2", "--rows=50", "--dim=32", "--batch-size=8", "--rounds=1"]
    command = [sys.executable, "-m", "recplug", "bench", *small, "--out", tmp_path / "bench.json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    report = json.loads((tmp_path / "bench.json").read_text())
    results = {(result["section"], result["name"]): result for result in report["results"]}
    assert {name for _, name in results} >= {"FBGEMM mx4", "stock fp32", "stock fp16", "stock mx4"}
    assert all(name in done.stdout for _, name in results)
    rows_sent = 2 * 2 * 8  # each of 2 ranks sends 8 rows forward and 8 backward
    assert results["embedding", "recplug fp32"]["wire_bytes"] == rows_sent * 128
    assert results["embedding", "recplug mx4"]["wire_bytes"] == rows_sent * 17


def test_ids_follow_zipf():
    workload = Workload(tables=8, rows=100)
    ids = torch.cat([batch.values() for batch in workload.batches(0, torch.device("cpu"))])
    first, second = ids.bincount().topk(2).values
    assert abs(first / second - 2**1.1) < 0.1
