"""Logs that are read a window at a time, by ranks that share the work."""

import gzip
import json
import tracemalloc
import zlib
from itertools import zip_longest
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recplug import InputError
from recplug.app.data.config import Data
from recplug.app.data.dataset import EpochSpec
from recplug.app.data.log import ReaderGroup
from recplug.app.data.mapping import ColumnMapping
from recplug.app.data.sources import load_dataset, open_source
from recplug.utils import distributed
from tests.app.data.files import row_of, small_blocks, write_rows
from tests.ranks import on_ranks


def numbered(path, count=600, form="text", remark="x", **keys):
    """A log whose dense feature is the row's number."""
    rows = [[n % 2, n, f"u{n}", remark] for n in range(count)]
    names = ["y", "n", "user", "remark"]
    if form == "parquet":
        pyarrow.parquet.write_table(pa.table(dict(zip(names, zip(*rows, strict=True), strict=True))), path, 250)
    elif form == "json":
        path.write_text("".join(json.dumps(dict(zip(names, row, strict=True))) + "\n" for row in rows))
    else:
        text = write_rows(path, [names, *rows], ",").read_bytes()
        path.write_bytes(gzip.compress(text) if form == "gzip" else text)
    return Data(source="files", path=path, label="y", dense={"n": {"transform": "raw"}}, ids="user", **keys)


def numbers(dataset, spec):
    return [share.dense[:, 0].astype(int).tolist() for share in dataset.local_batches(spec)]


def steps(dataset, spec):
    by_rank = [numbers(dataset, spec._replace(rank=rank)) for rank in range(spec.world_size)]
    return [[row for share in step for row in share] for step in zip_longest(*by_rank, fillvalue=[])]


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("log") / "log", 120)


@given(st.integers(1, 90), st.integers(1, 20), st.integers(1, 60), st.integers(2, 5), st.integers(0, 9))
def test_steps_hold_each_row_once_on_any_ranks_and_from_any_step(log, count, batch, window, world_size, first_step):
    dataset = load_dataset(log.model_copy(update={"shuffle_rows": window}))
    spec = EpochSpec(range(30, 30 + count), batch, shuffle=(1, 2))
    alone = steps(dataset, spec)
    assert sorted(row for step in alone for row in step) == list(spec.rows)
    assert [len(step) for step in alone[:-1]] == [batch] * ((count - 1) // batch)
    assert steps(dataset, spec._replace(world_size=world_size, first_step=first_step)) == alone[first_step:]


def test_each_seed_and_epoch_has_its_own_order(log):
    orders = [
        steps(load_dataset(log), EpochSpec(range(100), 10, shuffle=each)) for each in ((0, 0), (0, 0), (0, 1), (1, 0))
    ]
    assert orders[0] == orders[1] != orders[2] != orders[3] != orders[0]


def _read_together(config):
    parsed = []
    samples = ColumnMapping.samples
    with small_blocks():
        source = open_source(config)
        with patch.object(ColumnMapping, "samples", lambda self, rows: parsed.append(len(rows)) or samples(self, rows)):
            dataset = load_dataset(
                source, ReaderGroup(distributed.own_rank(), distributed.world_size(), distributed.gather)
            )
            checked = sum(parsed)
            own = numbers(dataset, EpochSpec(range(600), 12, distributed.own_rank(), distributed.world_size(), (0, 0)))
    return dataset.stats.checksum, own, checked, sum(parsed) - checked


@pytest.mark.parametrize("form", ["text", "gzip", "json", "parquet"])
def test_ranks_share_the_check_and_the_reading(tmp_path, form):
    results = on_ranks(3, _read_together, numbered(tmp_path / "log", form=form))
    columns = np.float32(np.arange(600) % 2), np.int32([row_of(f"u{n}") for n in range(600)]), np.float32(range(600))
    for rank, (checksum, own, checked, read) in enumerate(results):
        assert checksum == f"600, with checksum {zlib.crc32(b''.join(columns)):08x}"
        assert sorted(row for step in own for row in step) == list(range(200 * rank, 200 * rank + 200))
        assert checked < 260 and read < 260


def test_a_part_that_starts_inside_quotes_is_read_again(tmp_path):
    # Each remark holds more lines that pass for rows than a rank looks at to find its start.
    config = numbered(tmp_path / "log", remark='"' + "\n1,1,1,1" * 5 + '"')
    with patch("recplug.app.data.files.text.TextFile.row_near", lambda self, position: position), small_blocks():
        assert steps(load_dataset(config), EpochSpec(range(600), 600)) == [list(range(600))]
    results = on_ranks(2, _read_together, config)
    assert sorted(row for _, own, _, _ in results for step in own for row in step) == list(range(600))


def _error(config):
    with pytest.raises(InputError) as error:
        _read_together(config[distributed.own_rank()])
    return str(error.value)


@pytest.mark.parametrize("row", [300, 350, 400])
def test_every_rank_hears_of_the_first_bad_line(tmp_path, row):
    config = numbered(tmp_path / "log")
    config.path.write_text(config.path.read_text().replace(f",{row},", ",ten,").replace(",500,", ",,,"))
    assert on_ranks(3, _error, [config] * 3) == [f"{config.path}, line {row + 2}: n is 'ten'; expected a number"] * 3


def test_nodes_with_different_files_are_refused(tmp_path):
    configs = [numbered(tmp_path / "a"), numbered(tmp_path / "b", 601)]
    assert all("give every node the same data" in message for message in on_ranks(2, _error, configs))


def test_a_file_that_changes_under_a_job_is_noticed(tmp_path):
    dataset = load_dataset(config := numbered(tmp_path / "log"))
    config.path.write_text(config.path.read_text().replace(",300,", ",301,"))
    with pytest.raises(InputError, match="log has changed since the job checked it"):
        steps(dataset, EpochSpec(range(600), 10))


@pytest.mark.parametrize("form", ["text", "gzip"])
def test_memory_does_not_grow_with_the_log(tmp_path, form):
    def peak(count):
        config = numbered(tmp_path / str(count), count, form, shuffle_rows=2000)
        tracemalloc.start()
        try:
            assert (
                sum(map(len, load_dataset(config).local_batches(EpochSpec(range(count), 500, shuffle=(0, 0))))) == count
            )
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    with patch.multiple("recplug.app.data.files.text", _BLOCK_BYTES=1 << 15, _STREAM_BYTES=1 << 15):
        peak(100)  # compiles
        assert peak(200_000) < 1.2 * peak(20_000)
