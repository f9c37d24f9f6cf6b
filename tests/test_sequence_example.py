import runpy
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.ranks import on_ranks

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "sequence_model.py"))


def _run(*arguments):
    return EXAMPLE["main"](list(arguments))


def test_it_beats_popularity_on_two_ranks():
    (recall, popularity), other = on_ranks(2, _run, "--config", "balanced")
    assert other == (recall, popularity)
    assert popularity == pytest.approx(100 / 1000, abs=0.04)  # all items are equally likely
    assert recall > 0.7  # a user's shelf has 50 items, so 1 is possible


def test_no_target_is_predicted_from_its_own_time_and_none_held_out_is_trained():
    generator = np.random.default_rng(1)
    users, times = generator.integers(5, size=1000), generator.integers(40, size=1000)
    events = EXAMPLE["Events"](users, np.arange(1000), times)  # an item names its event
    first_held_out = np.sort(times)[900]
    history, target, places = (each.numpy() for each in events.batch(events.train))
    assert set(target[target >= 0]) == {
        event for event, user in enumerate(users) if times[users == user].min() < times[event] < first_held_out
    }
    assert times[history[history >= 0]].max() < first_held_out
    for row, column in zip(*np.nonzero(target >= 0), strict=True):
        seen, event = history[row, : places[row, column] + 1], target[row, column]
        assert (users[seen] == users[event]).all() and times[seen].max() < times[event]
    history = events.batch(events.test)[0].numpy()
    assert len(history) == 5 and times[history].max() < first_held_out


def test_a_file_may_have_any_ids_and_a_missing_column_is_named(tmp_path):
    path = str(tmp_path / "events.parquet")
    columns = {
        "user": ["b", "a", None, "a", "b", "a"],
        "sku": [-(2**63), 7, 7, 2**63 - 1, 7, 7],
        "time": [1, 1, 1, 2, 2, 3],
    }
    pq.write_table(pa.table(columns), path)
    assert EXAMPLE["Events"](*EXAMPLE["read"](path, list(columns))).items.tolist() == [1, 2, 1, 0, 1]
    with pytest.raises(SystemExit, match=r"no column 'item'.*'sku'"):
        _run("--data", path)


def _read(folder, times):
    users = pa.array(["a", "b", "c"]).dictionary_encode()
    pq.write_table(pa.table({"user": users, "item": [1, 2, 3], "time": times}), folder / "events.parquet")
    return EXAMPLE["read"](str(folder / "events.parquet"), ["user", "item", "time"])


@pytest.mark.parametrize(
    "times",
    [
        [10.0, np.nan, 9.0],
        ["2021-01-01 10:00", None, "2021-01-01T09:00"],
        pa.array(["2021-01-01T09:00Z", None, "2021-01-01T10:00+02:00"]).dictionary_encode(),
    ],
)
def test_times_are_ordered_as_times_and_a_missing_one_drops_its_row(tmp_path, times):
    users, _, times = _read(tmp_path, times)
    assert users[times.argsort()].tolist() == ["c", "a"]


def test_unclear_times_no_events_and_a_wrong_k_are_refused_before_training(tmp_path):
    for times, message in (["12/31/2020"] * 3, "ISO 8601"), (["9", "10", "11"], "ISO 8601"), ([np.nan] * 3, "no row"):
        with pytest.raises(SystemExit, match=message):
            _read(tmp_path, times)
    for k in ("0", "1001"):
        with pytest.raises(SystemExit, match="between 1 and the number of items"):
            _run("-k", k)
