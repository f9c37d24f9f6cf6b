import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from recplug.kernels import segments
from recplug.utils.arrays import ints

RUNS = st.lists(st.tuples(st.integers(0, 20), st.integers(0, 10)), max_size=6)


def both_paths(values):
    """Numba takes contiguous CPU tensors. A strided one takes the reference."""
    return values, values.repeat_interleave(2)[::2]


@given(RUNS)
def test_gather_and_place(runs):
    starts, counts = ints(start for start, _ in runs), ints(count for _, count in runs)
    expected = np.zeros((len(runs), 10), np.int64)
    for row, (start, count) in zip(expected, runs, strict=True):
        row[:count] = np.arange(start, start + count) + 1
    for source in both_paths(torch.arange(1, 31)):
        assert segments.gather(source, starts, counts).tolist() == expected[expected > 0].tolist()
        placed = segments.Runs(starts, counts, 10 * np.arange(len(runs))).of(source, expected.size)
        assert placed.tolist() == expected.ravel().tolist()


def test_a_run_past_the_end_is_refused():
    for source in both_paths(torch.arange(4)):
        with pytest.raises(IndexError):
            segments.gather(source, ints([2]), ints([3]))


@given(st.lists(st.tuples(st.lists(st.integers(-1, 6), max_size=3), st.integers(1, 8)), max_size=3))
def test_sums_and_all_below(runs):
    values = torch.tensor([value for run, _ in runs for value in run], dtype=torch.int32)
    expected = all(0 <= value < limit for run, limit in runs for value in run)
    for source in both_paths(values):
        assert segments.sums(source, ints(len(run) for run, _ in runs)).tolist() == [sum(run) for run, _ in runs]
        assert segments.all_below(source, ints(len(run) for run, _ in runs), ints(n for _, n in runs)) == expected


@given(st.lists(st.integers(0, 5), max_size=20))
def test_group(keys):
    for source in both_paths(torch.tensor(keys, dtype=torch.int64)):
        bounds, order = segments.group(source, 7)
        assert bounds.diff().tolist() == [keys.count(key) for key in range(7)]
        assert order.tolist() == sorted(range(len(keys)), key=keys.__getitem__)
