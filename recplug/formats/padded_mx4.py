"""Padded MX4 in plain torch: how a row is padded to whole groups, and how a group is encoded. MX8 is padded alike.

Each row of each feature is padded by itself, so a group never spans two samples or two features. A group of `g` values
takes `g / 2` bytes of 4-bit codes and then a scale byte, as in FBGEMM. The exchange leaves out the padding's codes.

This file defines the bytes. The kernels in cpu/ and cuda/ give the same ones, and pad in registers as they pack.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from recplug.formats.spec import WireFormat

NAN_SCALE = 255
INF_BITS = 0x7F800000
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def pad_to_groups(values: Tensor, wire_format: WireFormat) -> Tensor:
    """[rows, width] to [rows, groups, group_size], with zeros at the end of each row."""
    rows, width = values.shape
    return pad(values, (0, wire_format.padded_width(width) - width)).reshape(rows, -1, wire_format.group_size)


def encode_groups(groups: Tensor) -> tuple[Tensor, Tensor]:
    """[..., group_size] fp32 to [..., group_size / 2] code bytes and [..., 1] scale bytes."""
    largest = largest_bits(groups)
    finite = largest < INF_BITS
    # The scale brings the largest magnitude into (3.5, 7]: a mantissa above 1.75 carries into the exponent.
    exponents = (((largest + 2**21 - 1) >> 23) - 127 - 2).clamp(-127, 125)
    scaled = groups.abs() * power_of_two(-exponents)
    magnitudes = groups.new_tensor(_MAGNITUDES)
    # Counting the midpoints at or below a value rounds ties away from zero, and saturates.
    codes = torch.bucketize(scaled, (magnitudes[:-1] + magnitudes[1:]) / 2, right=True, out_int32=True)
    codes = ((codes + 8 * groups.signbit()) * finite).to(torch.uint8)
    return codes[..., 0::2] | codes[..., 1::2] << 4, torch.where(finite, exponents + 127, NAN_SCALE).to(torch.uint8)


def join_groups(code_bytes: Tensor, scales: Tensor, row_bytes: int) -> Tensor:
    """The groups as [rows, row_bytes] uint8. A row shorter than its groups loses the codes of its padding."""
    padded = torch.cat([code_bytes, scales], dim=-1).flatten(1)
    return torch.cat([padded[:, : row_bytes - 1], padded[:, -1:]], dim=1)


def split_groups(encoded: Tensor, wire_format: WireFormat, width: int) -> tuple[Tensor, Tensor]:
    """The inverse of `join_groups`: [rows, row_bytes] to [rows, groups, n] code bytes and [rows, groups, 1] scales."""
    rows, row_bytes = encoded.shape
    unsent = wire_format.padded_row_bytes(width) - row_bytes
    padded = torch.cat([pad(encoded[:, :-1], (0, unsent)), encoded[:, -1:]], dim=1)
    groups = padded.view(rows, -1, wire_format.row_bytes(wire_format.group_size))
    return groups[..., :-1], groups[..., -1:]


def decode_codes(code_bytes: Tensor) -> Tensor:
    """[..., n] code bytes to [..., 2 * n] fp32 values, which have yet to be multiplied by their scale."""
    codes = torch.stack([code_bytes & 15, code_bytes >> 4], dim=-1).flatten(-2)
    magnitudes = torch.tensor(_MAGNITUDES, dtype=torch.float32, device=codes.device)
    return torch.cat([magnitudes, -magnitudes])[codes.int()]


def largest_bits(groups: Tensor) -> Tensor:
    """The bits of each group's largest magnitude. Magnitudes order as their bits do, with Inf and NaN on top."""
    return (groups.view(torch.int32) & 0x7FFFFFFF).amax(dim=-1, keepdim=True).long()


def power_of_two(exponents: Tensor) -> Tensor:
    """2**e in fp32 for e in [-127, 127], built from bits because `exp2` need not be exact."""
    return torch.where(exponents == -127, 1 << 22, (exponents + 127) << 23).int().view(torch.float32)
