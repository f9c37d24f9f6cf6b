"""Pack and unpack in plain torch, on any device. This is the definition that every other kernel has to match.

They match to the bit, but for one freedom: a wire row with more than `blocks.IN_ORDER` members may add them in any
fixed order, in fp32, and Triton's kernels do. On CUDA this code leaves the order of every sum to torch. Results repeat.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from recplug.formats import padded_mx4
from recplug.formats.blocks import NONE, Blocks, RowMap
from recplug.formats.padded_mx4 import INF_BITS, NAN_SCALE, largest_bits, power_of_two
from recplug.formats.spec import FORMAT_NAMES, WireFormat

FLOAT_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


@torch.no_grad()
def pack(matrices: Sequence[Tensor], blocks: Blocks, wire: Tensor, row_map: RowMap | None = None) -> None:
    for matrix, row, column, rows, width, kind, group, offset, row_bytes, mapped, divided in blocks.tolist():
        if rows == 0 or width == 0:
            continue
        source = matrices[matrix][row:, column : column + width]
        if mapped == NONE:
            values = source[:rows].float()
        else:
            assert row_map is not None
            members, wire_rows = _members(row_map, mapped, rows)
            # -0 is the one start that leaves every sum as it is, a lone -0 included. A sum of nothing is +0.
            values = torch.zeros(rows, width, dtype=torch.float32, device=wire.device).index_fill_(0, wire_rows, -0.0)
            if values.is_cuda:  # where index_add_ uses atomics, and this sorts
                values.index_put_((wire_rows,), source[members].float(), accumulate=True)
            else:
                values.index_add_(0, wire_rows, source[members].float())
        if divided != NONE:
            assert row_map is not None
            values = values / row_map.divisors[divided : divided + rows, None]
        encoded = _encode(values, WireFormat(FORMAT_NAMES[kind], group), row_bytes)
        wire[offset : offset + rows * row_bytes] = encoded.flatten()


@torch.no_grad()
def unpack(
    wire: Tensor, blocks: Blocks, matrices: Sequence[Tensor], row_map: RowMap | None = None, divisor: float = 1.0
) -> None:
    for matrix, row, column, rows, width, kind, group, offset, row_bytes, mapped, divided in blocks.tolist():
        if rows == 0 or width == 0:
            continue
        encoded = wire[offset : offset + rows * row_bytes].view(rows, row_bytes)
        values = _decode(encoded, WireFormat(FORMAT_NAMES[kind], group), width)
        if divided != NONE:
            assert row_map is not None
            values = values / row_map.divisors[divided : divided + rows, None]
        if divisor != 1:
            # Given a Python number, CUDA multiplies by its reciprocal, which rounds differently.
            values = values / values.new_full((1,), divisor)
        target = matrices[matrix][row:, column : column + width]
        members: Tensor | slice = slice(rows)
        if mapped != NONE:
            assert row_map is not None
            members, wire_rows = _members(row_map, mapped, rows)
            values = values[wire_rows]
        target[members] = values.to(target.dtype)


def _members(row_map: RowMap, first: int, rows: int) -> tuple[Tensor, Tensor]:
    """A block's matrix rows, and the wire row that stands for each."""
    starts = row_map.starts[first : first + rows + 1]
    return row_map.members[int(starts[0]) : int(starts[-1])], torch.repeat_interleave(starts.diff())


def _encode(values: Tensor, wire_format: WireFormat, row_bytes: int) -> Tensor:
    """[rows, width] fp32 to [rows, row_bytes] uint8."""
    if not wire_format.grouped:
        # A cast's NaN differs between devices, and even along one tensor, so every NaN is sent as the same one.
        cast = values.to(FLOAT_DTYPES[wire_format.name]).masked_fill(values.isnan(), torch.nan)
        return cast.flatten().view(torch.uint8).view(-1, row_bytes)
    encode_groups = padded_mx4.encode_groups if wire_format.name == "mx4" else _encode_mx8
    return padded_mx4.join_groups(*encode_groups(padded_mx4.pad_to_groups(values, wire_format)), row_bytes)


def _decode(encoded: Tensor, wire_format: WireFormat, width: int) -> Tensor:
    """[rows, row_bytes] uint8 to [rows, width] fp32."""
    if not wire_format.grouped:
        # A view as floats has to be aligned in its storage, and the wire may start anywhere in that.
        return encoded.clone().view(FLOAT_DTYPES[wire_format.name]).float()
    code_bytes, scales = padded_mx4.split_groups(encoded, wire_format, width)
    values = (
        padded_mx4.decode_codes(code_bytes) if wire_format.name == "mx4" else code_bytes.view(torch.int8).float() / 64
    )
    return (values * power_of_two(scales.int() - 127)).masked_fill(scales == NAN_SCALE, torch.nan).flatten(1)[:, :width]


def _encode_mx8(groups: Tensor) -> tuple[Tensor, Tensor]:
    largest = largest_bits(groups)
    finite = largest < INF_BITS
    # From 127.5 / 64 a mantissa would round past the largest code, so there it carries into the exponent.
    exponents = (((largest + 2**16) >> 23) - 127).clamp(max=127)
    codes = (groups * power_of_two(-exponents) * 64).round().clamp(-127, 127).masked_fill(~finite, 0)
    return codes.to(torch.int8).view(torch.uint8), torch.where(finite, exponents + 127, NAN_SCALE).to(torch.uint8)
