"""`encode` and `decode` against FBGEMM, gfloat, ml_dtypes and NumPy."""

import gfloat
import ml_dtypes
import numpy as np
import pytest
import torch
from fbgemm_gpu.quantize_utils import fp32_to_mx4, mx4_to_fp32
from gfloat.formats import format_info_ocp_e2m1, format_info_ocp_e8m0

import recplug
from recplug.formats import reference
from recplug.formats.spec import FORMAT_NAMES
from recplug.kernels import pack
from tests.formats.cases import assert_same_floats, awkward_values


@pytest.fixture(autouse=True, params=["numba", "reference"])
def kernel(request, monkeypatch):
    if request.param == "reference":
        monkeypatch.setattr(pack, "pack", reference.pack)
        monkeypatch.setattr(pack, "unpack", reference.unpack)


def gaussian(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("group_size", [8, 16, 32])
@pytest.mark.parametrize("width", [5, 16, 100, 128])
def test_mx4_has_fbgemms_bytes(group_size, width):
    x = gaussian(250, width) * 2.0 ** torch.arange(-125, 125)[:, None]
    x[7], x[8] = 0.0, -0.0
    theirs = fp32_to_mx4(torch.nn.functional.pad(x, (0, -width % group_size)), group_size).view(250, -1)
    assert torch.equal(recplug.encode(x, "mx4", group_size), theirs)
    expected = mx4_to_fp32(theirs, group_size).view(250, -1)[:, :width]
    assert torch.equal(recplug.decode(theirs, "mx4", width, group_size), expected)  # FBGEMM decodes -0 as 0


@pytest.mark.parametrize("group_size", [8, 16, 32])
def test_every_code_under_every_scale_decodes_as_gfloat_has_it(group_size):
    code_bytes = np.arange(256).reshape(-1, group_size // 2)
    q = np.array([[[*codes, scale] for codes in code_bytes] for scale in range(256)], np.uint8).reshape(256, -1)
    codes = np.stack([code_bytes % 16, code_bytes // 16], axis=-1).ravel()
    scales = gfloat.decode_ndarray(format_info_ocp_e8m0, np.arange(256))
    expected = torch.from_numpy(scales[:, None] * gfloat.decode_ndarray(format_info_ocp_e2m1, codes)).float()
    assert_same_floats(recplug.decode(torch.from_numpy(q), "mx4", 512, group_size), expected)


def test_mx4_rounds_to_nearest_with_ties_away_as_gfloat_does():
    grid = np.arange(-55, 56, dtype=np.float32) / 8
    values = np.concatenate([grid, np.nextafter(grid, np.float32(9)), np.nextafter(grid, np.float32(-9))])
    x = torch.from_numpy(np.stack([values, np.full_like(values, 4)], axis=1))  # the 4 holds the scale at 1
    expected = gfloat.round_ndarray(format_info_ocp_e2m1, values.astype(float), gfloat.RoundMode.TiesToAway, sat=True)
    assert recplug.decode(recplug.encode(x, "mx4"), "mx4", 2)[:, 0].tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("largest", "scale_byte", "decoded"),
    [
        (0.0, 0, 0.0),
        (1e-45, 0, 0.0),
        (2.0**-128, 0, 2.0**-128),
        (2.0**-124, 1, 2.0**-124),
        (7.0, 127, 6.0),
        (7.0 + 2.0**-21, 128, 8.0),
        (3.4028235e38, 252, 6 * 2.0**125),
    ],
)
def test_the_scale_at_its_boundaries(largest, scale_byte, decoded):
    q = recplug.encode(torch.tensor([0.0, -largest]), "mx4")
    assert q[-1] == scale_byte
    assert recplug.decode(q, "mx4", 2).tolist() == [0, -decoded]


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_group_with_nan_or_inf_decodes_to_nan(bad):
    x = torch.ones(20)
    x[9] = bad
    q = recplug.encode(x, "mx4", 8)
    assert q[5:10].tolist() == [0, 0, 0, 0, 255]
    assert_same_floats(recplug.decode(q, "mx4", 20, 8), torch.tensor([1] * 8 + [torch.nan] * 8 + [1] * 4))


@pytest.mark.parametrize(("name", "dtype"), [("fp32", np.float32), ("fp16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_float_formats_are_plain_casts(name, dtype):
    x = awkward_values(np.random.default_rng(0), 600, 77)
    with np.errstate(over="ignore", invalid="ignore"):
        cast = x.numpy().astype(dtype)
        expected = torch.from_numpy(cast.astype(np.float32))
    q = recplug.encode(x, name)
    assert_same_floats(torch.from_numpy(q.numpy().view(dtype).astype(np.float32)), expected)
    assert_same_floats(recplug.decode(q, name, 77), expected)


@pytest.mark.parametrize(("name", "dtype"), [("fp16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_every_16_bit_code_decodes(name, dtype):
    codes = np.arange(2**16, dtype=np.uint16)
    with np.errstate(invalid="ignore"):
        expected = torch.from_numpy(codes.view(dtype).astype(np.float32))
    assert_same_floats(recplug.decode(torch.from_numpy(codes.view(np.uint8)), name, 2**16), expected)


def test_fp16_overflow_is_inf():
    q = recplug.encode(torch.tensor([1e5, -torch.inf, 65519.0]), "fp16")
    assert recplug.decode(q, "fp16", 3).tolist() == [torch.inf, -torch.inf, 65504]


@pytest.mark.parametrize("name", FORMAT_NAMES)
@pytest.mark.parametrize(
    "x",
    [
        gaussian(10),
        gaussian(2, 3, 40),
        gaussian(40, 6).T,
        gaussian(4, 3, 50)[::2, :, 5:45],
        gaussian(6, 40)[:, ::2],
        gaussian(1, 1).expand(3, 9),
        gaussian(3, 1),
        gaussian(3, 9).half(),
        gaussian(3, 9).bfloat16(),
        gaussian(3, 9).requires_grad_(),
        gaussian(0, 9),
        gaussian(2, 0, 9),
        gaussian(3, 0),
    ],
    ids=lambda x: f"{tuple(x.shape)}-{x.stride()}-{x.dtype}",
)
def test_any_shape_and_layout_is_taken_row_by_row(x, name):
    width = x.shape[-1]
    row_bytes = {
        "fp32": 4 * width,
        "fp16": 2 * width,
        "bf16": 2 * width,
        "mx4": -(-width // 32) * 17,
        "mx8": -(-width // 32) * 33,
    }[name]
    q = recplug.encode(x, name)
    assert (q.shape, q.dtype) == ((*x.shape[:-1], row_bytes), torch.uint8)
    decoded = recplug.decode(q.repeat_interleave(2, dim=-1)[..., ::2], name, width)
    assert (decoded.shape, decoded.dtype) == (x.shape, torch.float32)
    for index in np.ndindex(x.shape[:-1]):
        alone = recplug.encode(torch.tensor(x[index].tolist()), name)
        assert torch.equal(q[index], alone)
        assert torch.equal(decoded[index], recplug.decode(alone, name, width))


@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        ("encode", (torch.ones(4).double(), "mx4"), "InputError", "not torch.float64"),
        ("encode", (torch.ones(4).long(), "mx4"), "InputError", "not torch.int64"),
        ("encode", (np.ones(4), "mx4"), "InputError", "takes a torch.Tensor"),
        ("encode", (torch.tensor(1.0), "mx4"), "InputError", "last dimension"),
        ("encode", (torch.ones(4).to_sparse(), "mx4"), "InputError", "dense"),
        ("encode", (torch.ones(4), "MX4"), "ConfigError", "did you mean 'mx4'"),
        ("encode", (torch.ones(4), "mx4", 12), "ConfigError", "8, 16 or 32"),
        ("decode", (torch.ones(17), "mx4", 32), "InputError", "uint8, not torch.float32"),
        ("decode", (torch.ones(17).byte(), "mx4", 33), "InputError", "takes 34 bytes, but the rows have 17"),
        ("decode", (torch.ones(17).byte(), "mx4", 32, 16), "InputError", "groups of 16 takes 18 bytes"),
        ("decode", (torch.ones(0).byte(), "mx4", -1), "InputError", "width must be"),
        ("decode", (torch.ones(17).byte(), "mx4", 32.0), "InputError", "width must be"),
    ],
)
def test_bad_arguments_are_refused(function, arguments, error, message):
    with pytest.raises(getattr(recplug, error), match=message):
        getattr(recplug, function)(*arguments)
