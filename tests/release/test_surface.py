"""A program that follows a release's user docs keeps working.

A break that users gain from takes its fact out of surface.json, and gives its step in CHANGELOG.md.
"""

import pytest

import recplug
from tests.ranks import on_ranks
from tests.release import models
from tests.release.records import FOLDER, read_json
from tests.release.surface import breaks, describe


def test_all_that_the_released_docs_name_is_still_there():
    assert breaks(read_json(FOLDER / "surface.json"), describe()) == []


@pytest.mark.parametrize(
    ("now", "found"),
    [
        ({"f": ["a", "a is argument 1", "b", "b = 1", "c"], "g": ["needs a"]}, []),
        ({"f": ["a", "a is argument 1", "needs a", "b", "b = 2"]}, ["f has lost `b = 1`"]),
        ({"f": ["a", "a is argument 1", "needs a", "b", "b = 1", "c", "needs c"]}, ["f now needs c"]),
        ({}, ["f is gone"]),
    ],
)
def test_growth_passes_and_a_break_is_found(now, found):
    assert breaks({"f": ["a", "a is argument 1", "needs a", "b", "b = 1"]}, now) == found


def _read_reports():
    training = models.Training()
    with recplug.wire_errors(training.model) as errors:
        training.step(1)
    sent, user = recplug.wire_stats(training.model), recplug.collision_stats(training.model)["user"]
    assert 0 < sent.wire_bytes <= sent.fp32_wire_bytes and 0 < sent.id_bytes < sent.int64_id_bytes
    assert (errors["by_rows"].forward, errors["by_rows"].backward) == (0, 0)
    assert (user.ids, user.evictions) == (4, 0) and user.capacity >= 14 and 0 < user.fullest_shard < 1


def test_reports_have_the_fields_that_the_docs_read():
    on_ranks(2, _read_reports)
