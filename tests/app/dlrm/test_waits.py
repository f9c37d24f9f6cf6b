"""The job does not make the host wait for the device in each step."""

from unittest import mock

import pytest
import torch

from recplug.app.dlrm import scores
from recplug.app.dlrm.batches import Batch
from tests.app.dlrm.runs import labelled
from tests.ranks import on_ranks


def test_a_batch_goes_to_a_gpu_from_pinned_memory():
    *parts, extra = (mock.Mock() for _ in range(5))
    moved = Batch(*parts, {"extra": extra}, 1.0).to(torch.device("cuda"), non_blocking=True)
    found = moved.dense, moved.sparse, moved.labels, moved.weights, moved.twa["extra"]
    for part, result in zip((*parts, extra), found, strict=True):
        part.pin_memory().to.assert_called_once_with(torch.device("cuda"), non_blocking=True)
        assert result is part.pin_memory().to()


def _score_on_meta():
    found, ones = scores.Scores(), torch.ones(4, 1, device="meta")
    for _ in range(scores._BATCHES_PER_READ - 1):
        found.update(ones, labelled(ones))
    with pytest.raises(NotImplementedError, match="meta tensor"):
        found.update(ones, labelled(ones))


def test_evaluation_reads_the_device_once_for_many_batches():
    """The meta device has no values, so any read of it raises."""
    on_ranks(2, _score_on_meta)


def _auc_of_single_samples(count):
    found = scores.Scores()
    for index in range(count):
        found.update(torch.tensor([[float(index)]]), labelled(torch.tensor([[float(index in (5, count - 1))]])))
    return found.compute()[0].auc


def test_batches_before_and_after_a_read_all_count():
    assert on_ranks(2, _auc_of_single_samples, 40) == [pytest.approx((5 + 38) / (2 * 38))] * 2
