"""A release's TWA states load. The expected means are worked out from the updates of `save_twa` in record.py."""

import pytest
import torch
from torchrec.metrics.rec_metric import RecComputeMode

from tests.release import models
from tests.release.records import RELEASES


def means(metric):
    values = metric.local_compute()
    return [
        values[f"twa-{task}|local_{span}_twa"].item() for task in ("bid", "p99.9%") for span in ("lifetime", "window")
    ]


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
@pytest.mark.parametrize("mode", ["FUSED_TASKS_COMPUTATION", "UNFUSED_TASKS_COMPUTATION"])
@pytest.mark.parametrize(
    ("scope", "loaded", "updated"),
    [
        ("rank 0", [38 / 8, 30 / 4, 20 / 4, 14 / 2], [54 / 12, 16 / 4, 30 / 6, 10 / 2]),
        ("all ranks", [64 / 16, 50 / 10, 36 / 8, 24 / 4], [80 / 20, 16 / 4, 46 / 10, 10 / 2]),
    ],
)
def test_a_state_loads_and_counts_on(release, mode, scope, loaded, updated):
    metric = models.twa(RecComputeMode[mode])
    metric.load_state_dict(torch.load(release / "twa.pt", weights_only=True)[scope])
    assert means(metric) == pytest.approx(loaded)
    models.update(metric, [7.0, 3.0], [1.0, 3.0])  # the saved window was full, and leaves
    assert means(metric) == pytest.approx(updated)
