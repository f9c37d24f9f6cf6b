"""MX8 against gfloat's OCP MXINT8."""

import numpy as np
import pytest
import torch
from gfloat import decode_float, round_ndarray
from gfloat.formats import format_info_ocp_int8 as int8

import recplug


def test_every_code_decodes_as_ocp_has_it():
    q = torch.zeros(256, 9, dtype=torch.uint8)
    q[:, 0], q[:, 8] = torch.arange(256), 127 + 3
    assert recplug.decode(q, "mx8", 1, 8)[:, 0].tolist() == [8 * decode_float(int8, code).fval for code in range(256)]


def test_it_rounds_to_nearest_with_ties_to_even():
    values = np.arange(-1016, 1017) / 512
    x = torch.tensor([[value, 1.0] for value in values], dtype=torch.float32)
    decoded = recplug.decode(recplug.encode(x, "mx8"), "mx8", 2)[:, 0]
    assert decoded.tolist() == round_ndarray(int8, values).tolist()


@pytest.mark.parametrize(
    ("largest", "scale", "decoded"),
    [
        (1.0, 127, 1.0),
        (127.49 / 64, 127, 127 / 64),
        (127.5 / 64, 128, 2.0),
        (2.0**127, 254, 2.0**127),
        (2.0**-130, 0, 2.0**-130),
    ],
)
def test_the_scale_is_the_least_at_which_nothing_saturates(largest, scale, decoded):
    q = recplug.encode(torch.tensor([-largest]), "mx8")
    assert (len(q), q[-1].item(), recplug.decode(q, "mx8", 1).item()) == (33, scale, -decoded)


def test_the_error_is_within_half_a_step():
    x = torch.randn(500, 32, generator=torch.Generator().manual_seed(0)) * torch.logspace(-30, 30, 500)[:, None]
    errors = (recplug.decode(recplug.encode(x, "mx8"), "mx8", 32) - x).abs()
    assert (errors <= x.abs().amax(1, keepdim=True) / 127.5).all()
