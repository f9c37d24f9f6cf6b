"""Cuts a work list into tiles of equal size, and sorts them into one launch for each format. Pure index arithmetic.

A unit is a run of values in one row: a group in an MX format, and `_FLOAT_UNIT` values in the others. A tile is
`TILE_VALUES` values' worth of units, `2**SHIFT` of them across, so narrow blocks get tall tiles. One program takes one
tile.

A large world has thousands of blocks, whose rows change at every step, so the two passes over them are compiled.
"""

from typing import Any, NamedTuple

import numpy as np

from recplug.formats.blocks import COLUMN, DIVISOR, FIELDS, GROUP, KIND, MAP, MATRIX, NONE, OFFSET, ROWS, WIDTH
from recplug.formats.spec import FORMAT_NAMES, GROUP_SIZES, WireFormat
from recplug.kernels.checks import ADDRESS, ELEMENT, ELEMENT_BYTES, HEIGHT, STRIDE_BYTES, Work, native_if_possible
from recplug.utils.arrays import Ints

# Four warps then hold 16 values a thread. With twice as many, a kernel with a row map takes over 128 registers.
TILE_VALUES = 2048
WARPS = 4
_FLOAT_UNIT = 8
# 16 bytes, the widest access, of the narrowest matrix element.
WIDEST_VECTOR = 8

# The table's copy of a block has these further columns. ORDINAL counts the blocks with a MAP that come before it.
FIRST_TILE, TILES_ACROSS, SHIFT, ORDINAL, _TILED_FIELDS = range(FIELDS, FIELDS + 5)


def unit_values(wire_format: WireFormat) -> int:
    return wire_format.group_size if wire_format.grouped else _FLOAT_UNIT


# Each of these may have a launch. A float format is the same whatever its GROUP.
_FORMATS = [
    WireFormat(name, size)
    for name in FORMAT_NAMES
    for size in (GROUP_SIZES if WireFormat(name).grouped else [WireFormat.group_size])
]
_FORMAT_OF = np.zeros((len(FORMAT_NAMES), max(GROUP_SIZES) + 1), np.int64)  # by KIND and GROUP
for _index, _format in enumerate(_FORMATS):
    _FORMAT_OF[_format.kind, _format.group_size if _format.grouped else slice(None)] = _index
# The base-2 logarithms of the values in a unit, of the units in a tile, and of the bytes of a float on the wire.
_UNIT_SHIFTS = np.array([unit_values(each).bit_length() - 1 for each in _FORMATS])
_TILE_SHIFTS = TILE_VALUES.bit_length() - 1 - _UNIT_SHIFTS
_FLOAT_SHIFTS = np.array([NONE if each.grouped else each.alignment.bit_length() - 1 for each in _FORMATS])
# What `_survey` finds out about a launch.
_TILES, _SIZES, _ELEMENTS, _MAPPED, _DIVIDED, _FINDINGS = range(6)


class Launch(NamedTuple):
    wire_format: WireFormat
    start: int  # where the table says, for each tile, where its block is
    tiles: int
    vector: int  # every access to a matrix, and every float OFFSET, is aligned to this many values
    elements: int  # a bit for the kind of each dtype among its matrices
    mapped: bool  # whether any block has a MAP
    divided: bool  # whether any block has a DIVISOR


class MappedBlocks(NamedTuple):
    """The blocks that have a MAP, in any format."""

    start: int  # where the table says, for each, where it is
    blocks: int
    widest: int
    tallest: int  # of their matrices


class Schedule(NamedTuple):
    table: Ints  # `Work.matrices`, the blocks that are not empty, and the lists that point to them
    launches: list[Launch]
    mapped: MappedBlocks


def schedule(work: Work) -> Schedule:
    findings, tilings = np.zeros((len(_FORMATS), _FINDINGS), np.int64), np.empty((len(work.blocks), 5), np.int64)
    count, mapped, widest, tallest = _survey(work.matrices, work.blocks, findings, tilings)
    mapped_start = work.matrices.size + count * _TILED_FIELDS
    end, launches, starts = mapped_start + mapped, [], np.zeros(len(_FORMATS), np.int64)
    for index, (tiles, sizes, elements, has_map, has_divisor) in enumerate(findings.tolist()):
        if tiles:
            vector = min(sizes & -sizes, WIDEST_VECTOR)
            launches.append(Launch(_FORMATS[index], end, tiles, vector, elements, bool(has_map), bool(has_divisor)))
            starts[index], end = end, end + tiles
    table = np.empty(end, np.int64)
    table[: work.matrices.size] = work.matrices.ravel()
    _fill(table, work.blocks, tilings[:count], starts, work.matrices.size, mapped_start)
    return Schedule(table, launches, MappedBlocks(mapped_start, mapped, int(widest), int(tallest)))


@native_if_possible
def _survey(matrices: Any, blocks: Any, findings: Any, tilings: Any) -> tuple[int, int, int, int]:
    """Notes the tiling of each block that is not empty. Returns their number, and the sizes of `MappedBlocks`."""
    count = mapped = widest = tallest = 0
    for index in range(len(blocks)):
        rows, width, matrix = blocks[index, ROWS], blocks[index, WIDTH], blocks[index, MATRIX]
        if rows == 0 or width == 0:
            continue
        launch = _FORMAT_OF[blocks[index, KIND], blocks[index, GROUP]]
        last_unit, shift = (width - 1) >> _UNIT_SHIFTS[launch], 0
        while last_unit >> shift and shift < _TILE_SHIFTS[launch]:
            shift += 1
        across = (last_unit >> shift) + 1
        tiles = across * (((rows - 1) >> (_TILE_SHIFTS[launch] - shift)) + 1)
        tilings[count, 0], tilings[count, 1], tilings[count, 2] = index, findings[launch, _TILES], tiles
        tilings[count, 3], tilings[count, 4] = across, shift
        count += 1

        # The lowest bit of all these sizes is the largest power of two that divides them. 2 and 4 halve to their logs.
        sizes = (matrices[matrix, ADDRESS] | matrices[matrix, STRIDE_BYTES]) >> (matrices[matrix, ELEMENT_BYTES] >> 1)
        if _FLOAT_SHIFTS[launch] != NONE:
            sizes |= blocks[index, OFFSET] >> _FLOAT_SHIFTS[launch]
        findings[launch, _SIZES] |= sizes | blocks[index, COLUMN] | width
        findings[launch, _TILES] += tiles
        findings[launch, _ELEMENTS] |= 1 << matrices[matrix, ELEMENT]
        findings[launch, _MAPPED] |= blocks[index, MAP] - NONE
        findings[launch, _DIVIDED] |= blocks[index, DIVISOR] - NONE
        if blocks[index, MAP] != NONE:
            mapped += 1
            widest = width if width > widest else widest
            tallest = matrices[matrix, HEIGHT] if matrices[matrix, HEIGHT] > tallest else tallest
    return count, mapped, widest, tallest


@native_if_possible
def _fill(table: Any, blocks: Any, tilings: Any, starts: Any, place: int, mapped_start: int) -> None:
    ordinal = 0
    for each in range(len(tilings)):
        index, first_tile, tiles = tilings[each, 0], tilings[each, 1], tilings[each, 2]
        for field in range(FIELDS):
            table[np.uint64(place + field)] = blocks[index, field]
        table[place + FIRST_TILE], table[place + ORDINAL] = first_tile, ordinal
        table[place + TILES_ACROSS], table[place + SHIFT] = tilings[each, 3], tilings[each, 4]
        start = starts[_FORMAT_OF[blocks[index, KIND], blocks[index, GROUP]]] + first_tile
        for tile in range(start, start + tiles):
            table[np.uint64(tile)] = place
        if blocks[index, MAP] != NONE:
            table[mapped_start + ordinal] = place
            ordinal += 1
        place += _TILED_FIELDS
