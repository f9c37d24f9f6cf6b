"""Values and work lists that the format tests share."""

import numpy as np
import torch

from recplug.formats.blocks import NONE

CORNERS = [0.0, -0.0, 1e-45, -1e-39, 2.0**-126, 6e-8, 65504.0, 65520.0, -3e38, 3.4028235e38, np.inf, -np.inf, np.nan]


def block(wire_format, rows, width, *, matrix=0, row=0, column=0, offset=0, padded=False, **rest):
    row_bytes = wire_format.row_bytes(wire_format.padded_width(width) if padded else width)
    last = {"map": NONE, "divisor": NONE} | rest
    kind, group = wire_format.kind, wire_format.group_size
    return [matrix, row, column, rows, width, kind, group, offset, row_bytes, *last.values()]


def awkward_values(rng, rows, width):
    """Rows of one sort each: Gaussian at any scale, ties, zeros, arbitrary bits, or strewn with corner cases."""
    shape = (rows, width)
    with np.errstate(over="ignore"):
        sorts = [
            rng.standard_normal(shape),
            rng.standard_normal(shape) * 2.0 ** rng.integers(-150, 128, (rows, 1)),
            rng.integers(-32, 33, shape) / 4 * 2.0 ** rng.integers(-135, 125, (rows, 1)),
            rng.choice([0.0, -0.0], shape),
            np.where(rng.random(shape) < 0.05, rng.choice(CORNERS, shape), rng.standard_normal(shape)),
        ]
        sorts = [sort.astype(np.float32) for sort in sorts]
    sorts.append(rng.integers(0, 2**32, shape, dtype=np.uint32).view(np.float32))
    return torch.from_numpy(np.stack(sorts)[rng.integers(len(sorts), size=rows), np.arange(rows)])


def assert_same_floats(actual, expected):
    """Equal to the bit, the sign of zero included, except that any NaN matches any other."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    same = (actual == expected) & (actual.signbit() == expected.signbit()) | actual.isnan() & expected.isnan()
    assert same.all(), f"{actual[~same]} != {expected[~same]}"
