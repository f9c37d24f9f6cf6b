import json
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from recplug import ConfigError
from recplug.app.data.sources import load_dataset
from recplug.app.dlrm.compare import estimate, judge, summarize, train_pairs
from recplug.app.dlrm.config import load_job
from tests.app.cli.forked import run_forked
from tests.app.data.files import CONFIGS
from tests.ranks import on_ranks


def test_the_interval_is_a_paired_t_interval():
    job, twin = [0.81, 0.83, 0.80, 0.86], [0.80, 0.83, 0.78, 0.85]
    found = estimate([a - b for a, b in zip(job, twin, strict=True)])
    assert found == pytest.approx((0.01, *stats.ttest_rel(job, twin).confidence_interval()))


@pytest.mark.parametrize(
    ("gaps", "verdict"),
    [
        ([0, 0], "within"),
        ([0.05, 0.06, 0.055], "over"),
        ([-0.02, 0, 0.02], "undecided"),  # too few seeds to know their spread
        ([0.01, 0.03] * 4, "undecided"),  # a real gap, of just the budget
    ],
)
def test_verdicts_without_advice(gaps, verdict):
    assert judge(gaps, 0.02) == (verdict, None, None)


def test_the_advised_seeds_follow_the_spread_alone_and_do_what_the_advice_says():
    gaps = np.array([-1, 1] * 4) * 0.05 * (7 / 8) ** 0.5  # whose spread is 0.05
    _, more, (fewest, most) = judge(gaps, 0.02)
    assert fewest < more < most and judge(gaps + 0.0199, 0.02) == judge(gaps, 0.02)
    tries = np.random.default_rng(0).normal(0, 0.05, (20_000, len(gaps) + more))
    highs = stats.ttest_1samp(tries, 0, axis=1).confidence_interval().high
    assert (highs <= 0.02).mean() == pytest.approx(0.8, abs=0.015)


def _pairs(comm, dedup, out):
    job = load_job(overrides=["data.samples=3000", "train.seed=5", f"sharding.comm={comm}", f"sharding.dedup={dedup}"])
    return train_pairs(job, load_dataset(job.data), 2, out, lambda _: None)


def test_twins_share_weights_batches_and_plan(tmp_path):
    lossless, lossy = (
        on_ranks(2, _pairs, *each, tmp_path)[0] for each in (("{}", "false"), ("{forward: mx4}", "auto"))
    )
    assert [(pair.seed, pair.ne_gap_percent, pair.auc_gap) for pair in lossless] == [(5, 0, 0), (6, 0, 0)]
    assert lossless[0].job.summary.ne != lossless[1].job.summary.ne
    for pair in lossy:
        assert pair.ne_gap_percent != 0
        assert pair.job.summary.fp32_wire_bytes == pair.fp32.summary.wire_bytes > pair.job.summary.wire_bytes
    # A twin that train.patience stops later has sent more, which is no saving of the format.
    twin = pair.fp32.summary
    longer = replace(twin, wire_bytes=2 * twin.wire_bytes, train_samples=2 * twin.train_samples)
    pairs = [each._replace(fp32=each.fp32._replace(summary=longer)) for each in lossy]
    assert summarize(pairs, 0.02).fp32_wire_bytes == twin.wire_bytes


def _replicated(out):
    job = load_job(
        overrides=["data.samples=3000", "sharding={comm: {backward: mx4}, tables: {'*': {sharding: data_parallel}}}"]
    )
    with pytest.raises(ConfigError, match="none is used"):
        train_pairs(job, load_dataset(job.data), 2, out, print)


def test_a_format_that_no_table_uses_gets_no_verdict(tmp_path):
    on_ranks(1, _replicated, tmp_path)


def test_the_command_tells_an_undecided_result_by_its_status(tmp_path):
    arguments = ["--seeds=2", "--budget=0", "--set=data.samples=3000", "--sharding", CONFIGS / "smallest.yaml"]
    done = run_forked("compare", *arguments, "--nproc=1", "--out", tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    gaps = [100 * (each["ne"] - each["fp32_ne"]) / each["fp32_ne"] for each in summary["seeds"]]
    assert summary["ne_gap_percent"] == pytest.approx(sum(gaps) / 2)
    low, high = summary["ne_gap_interval"]
    assert done.returncode == (0 if high <= 0 else 3 if low > 0 else 4), done.stderr
    assert f"Verdict  {summary['verdict']}" in done.stdout
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
