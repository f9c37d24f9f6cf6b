"""Each figure of a job's reports answers to a planted cause."""

import time
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch.distributed as dist

from recplug.app.data.dataset import InMemory, Samples
from recplug.app.data.sources import load_dataset
from recplug.app.dlrm import step
from recplug.app.dlrm.config import load_job
from recplug.app.dlrm.loop import run_job
from recplug.app.dlrm.model import ClickModel
from recplug.app.dlrm.trainer import Trainer
from recplug.embedding.input.ids_all_to_all import HeaderAwaitable
from recplug.embedding.step import ShardedCollection
from recplug.exchange import all_to_all
from tests.app.dlrm.runs import epoch_order, logged, train
from tests.ranks import on_ranks

SMALL = ["data.samples=500", "train.batch_size=16", "train.checkpoint_every=0"]  # 25 steps, and 100 samples held out
AGES = 1e9  # seconds on an injected clock, beside which the real ones are nothing
DELAY = 1.0


def _with_slow_readers(job, out, slow_ranks):
    """Reading a training batch takes ages on some ranks. Evaluating and reporting take far longer on all."""
    real_clock, real_batches, skipped = time.perf_counter, InMemory.local_batches, [0.0]

    def local_batches(dataset, spec):
        for samples in real_batches(dataset, spec):
            skipped[0] += AGES * (dist.get_rank() in slow_ranks if spec.shuffle else 100)
            yield samples

    def show(_):
        skipped[0] += 100 * AGES

    with (
        patch.object(time, "perf_counter", lambda: real_clock() + skipped[0]),
        patch.object(InMemory, "local_batches", local_batches),
    ):
        return run_job(job, load_dataset(job.data), out, show)


@pytest.mark.parametrize("slow_ranks", [(0, 1), (0,)])
def test_a_slow_reader_shows_as_waiting_for_data(tmp_path, slow_ranks):
    job = load_job(overrides=[*SMALL, "train.eval_every=10"])
    summary = on_ranks(2, _with_slow_readers, job, tmp_path, slow_ranks)[0]

    def always(value, **tolerance):
        return pytest.approx(dict.fromkeys((10, 20, 25), value), **tolerance)

    assert logged(tmp_path, "train/waiting/data_max") == always(1)
    assert logged(tmp_path, "train/waiting/ranks_min") == always(0, abs=1e-6)
    assert logged(tmp_path, "train/samples_per_second") == always(16 / AGES, rel=1e-5)
    assert summary.samples_per_second == pytest.approx(16 / AGES, rel=1e-5)
    if len(slow_ranks) == 2:
        assert logged(tmp_path, "train/waiting/data") == always(1)
        assert logged(tmp_path, "train/waiting/ranks") == always(0, abs=1e-6)
    else:
        assert all(0.5 <= share < 1 for share in logged(tmp_path, "train/waiting/data").values())


def _with_a_late_rank(job, places):
    """Rank 1 is late once in each report, just before a collective. Gives those reports' figures."""
    trainer, due, found = Trainer(job, load_dataset(job.data)), [], {}

    def be_late(place):
        if due == [place] and dist.get_rank() == 1:
            due.clear()
            time.sleep(DELAY)

    def late(owner, name, place):
        real = getattr(owner, name)
        return patch.object(owner, name, lambda *args, **keys: be_late(place) or real(*args, **keys))

    first_layer = next(trainer.model.module.dlrm.dense_arch.parameters())
    first_layer.register_hook(lambda _: be_late("dense all-reduce"))
    with (
        late(HeaderAwaitable, "_wait_impl", "input dist"),
        late(ShardedCollection, "compute", "output dist"),
        late(all_to_all._AllToAll, "send_back", "gradients"),
        late(Samples, "take", "counts of batches"),
    ):
        reports = trainer.train()
        next(reports)  # the first steps compile and trace
        for place in places:
            due[:] = [place]
            found[place] = next(reports).watched
        list(reports)
    return found


@pytest.mark.parametrize(
    ("dense_comm", "places"),
    [
        ("fp32", ["counts of batches", "input dist", "output dist", "gradients", "dense all-reduce"]),
        ("bf16", ["dense all-reduce"]),
    ],
)
def test_a_late_rank_shows_as_the_others_waiting(dense_comm, places):
    steps = step.STEPS_PER_CHECK * (len(places) + 2)
    job = load_job(overrides=[*SMALL, f"data.samples={20 * steps}", f"sharding.dense_comm={dense_comm}"])
    for place, figures in on_ranks(2, _with_a_late_rank, job, places)[0].items():
        seconds = 16 * step.STEPS_PER_CHECK / figures["samples_per_second"]
        least = figures["waiting/ranks_min"]
        most = 2 * figures["waiting/ranks"] - least
        assert most * seconds > DELAY / 2 and least < most < 1, place


def test_wire_bytes_add_up_to_the_summarys(tmp_path):
    summary = train(tmp_path, 2, *SMALL, "train.eval_every=13", "train.micro_batches=2", "train.epochs=2")
    per_step, evaluations = logged(tmp_path, "train/wire_bytes_per_step"), logged(tmp_path, "eval/wire_bytes")
    assert list(per_step) == [10, 13, 23, 25, 26, 36, 39, 49, 50] and list(evaluations) == [13, 25, 26, 39, 50]
    assert np.diff([0, *per_step]) @ list(per_step.values()) + sum(evaluations.values()) == summary.wire_bytes > 0
    assert len(set(per_step.values())) == len(set(evaluations.values())) == 1


def test_rates_follow_the_schedule_and_include_every_ranks_tables(tmp_path):
    rates = ["train.lr_schedule=linear", "train.optimizer.lr=0.5", "sharding.optimizer.lr=0.25"]
    train(tmp_path / "alike", 2, *SMALL, *rates)
    assert logged(tmp_path / "alike", "train/lr/dense") == pytest.approx({10: 0.32, 20: 0.12, 25: 0.02})
    assert logged(tmp_path / "alike", "train/lr/tables") == {10: 0.25, 20: 0.25, 25: 0.25}

    own = "sharding.tables.user={sharding: table_wise, rank: 1, optimizer: {lr: 0.125}}"
    train(tmp_path / "own", 2, *SMALL, *rates, own)
    assert [logged(tmp_path / "own", f"train/lr/tables/{name}")[25] for name in ("user", "tags")] == [0.125, 0.25]


def _with_bad_ids(job, out):
    dataset = load_dataset(job.data)
    order = epoch_order(400, 0, 0)
    # In step 15 for each rank, and one that is held out.
    dataset.samples.sparse["user"].ids[[order[14 * 16], order[14 * 16 + 15], 499]] = dataset.table_rows["user"]
    run_job(job, dataset, out)


@pytest.mark.parametrize("setting", ["bad_ids=modulo", "check_inputs=false"])
def test_bad_ids_are_counted_on_all_ranks(tmp_path, setting):
    on_ranks(2, _with_bad_ids, load_job(overrides=[*SMALL, f"sharding.{setting}"]), tmp_path)
    assert logged(tmp_path, "train/bad_ids") == {10: 0, 20: 2, 25: 0}
    assert logged(tmp_path, "eval/bad_ids") == {25: 1}


def _with_known_predictions(job, out):
    """The model says 0.2 of everything, and positives weigh 3."""
    dataset, real = load_dataset(job.data), ClickModel.forward
    labels = dataset.samples.labels[:, 0]
    dataset.samples = replace(dataset.samples, weights=1 + 2 * labels)

    def forward(model, batch):
        loss, (loss_sum, logits, batch) = real(model, batch)
        return loss, (loss_sum, logits * 0 + float(np.log(0.2 / 0.8)), batch)

    with patch.object(ClickModel, "forward", forward):
        run_job(job, dataset, out)
    return labels


def test_calibration_is_the_weighted_prediction_over_the_weighted_label(tmp_path):
    labels = on_ranks(3, _with_known_predictions, load_job(overrides=SMALL), tmp_path)[0]
    order = epoch_order(400, 0, 0)

    def by_hand(rows):
        positives = labels[rows].sum()
        return 0.2 * (len(rows) - positives + 3 * positives) / (3 * positives)

    expected = {10: by_hand(order[:160]), 20: by_hand(order[160:320]), 25: by_hand(order[320:])}
    assert logged(tmp_path, "train/calibration") == pytest.approx(expected)
    assert logged(tmp_path, "eval/calibration") == pytest.approx({25: by_hand(range(400, 500))})
