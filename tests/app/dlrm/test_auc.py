import numpy as np
import pytest
from scipy import stats

from recplug.app.dlrm import scores as scoring


def found(scores, labels, parts):
    total = scoring.Auc()
    for rows in np.array_split(np.arange(len(scores)), parts):
        own = scoring.Auc()
        for batch in np.array_split(rows, 20):
            own.update(scores[batch], labels[batch], np.ones(len(batch)))
        total.merge(own)
    return total


def exact(scores, labels):
    positive, negative = scores[labels == 1].astype(float), scores[labels == 0].astype(float)
    return stats.mannwhitneyu(positive, negative).statistic / len(positive) / len(negative)


def test_equal_scores_count_as_half():
    scores, labels = np.float32([-1, -0.0, 0, 0, 2, 2, -3]), np.float32([0, 1, 0, 1, 1, 0, 1])
    assert found(scores, labels, 2).compute() == pytest.approx(exact(scores, labels), abs=1e-12)


@pytest.mark.parametrize(("mean", "spread"), [(0, 2), (-3.5, 0.01)])
def test_many_scores_take_bounded_room_and_give_one_value_on_any_ranks(mean, spread):
    rng = np.random.default_rng(0)
    signal = rng.normal(size=600_000)
    scores, labels = np.float32(mean + spread * signal), np.float32(rng.logistic(size=len(signal)) < signal)
    alone, shared = found(scores, labels, 1), found(scores, labels, 3)
    assert alone.compute() == shared.compute() == pytest.approx(exact(scores, labels), abs=1e-6)
    assert len(alone._keys) <= 2**18
