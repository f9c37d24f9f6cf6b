"""Cuts a block table into tiles of equal size, and sorts it into launches. Pure index arithmetic.

A unit is a run of values in one row: a group in an MX format, and `FLOAT_UNIT` values in the others. A tile is
`TILE_VALUES` values' worth of units, `2**SHIFT` of them across, so narrow blocks get tall tiles. One program takes one
tile, and walks the chain of blocks that add up in it.
"""

import math
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from recplug.formats.blocks import (
    ADD,
    COLUMN,
    DIVISOR,
    FIELDS,
    GROUP,
    KIND,
    MAP,
    MATRIX,
    NONE,
    OFFSET,
    ROW,
    ROWS,
    WIDTH,
    Blocks,
)
from recplug.formats.spec import FORMAT_NAMES, WireFormat

# Four warps then hold 32 values a thread, enough loads in flight to hide the reads of the table.
TILE_VALUES = 4096
WARPS = 4
FLOAT_UNIT = 8
# 16 bytes, the widest access, of the narrowest matrix element.
WIDEST_VECTOR = 8

# A launch's copy of a block has these further columns, which every block of a chain shares.
FIRST_TILE, TILES_ACROSS, SHIFT, LINKS, TILED_FIELDS = range(FIELDS, FIELDS + 5)

Chain = list[list[int]]


class Launch(NamedTuple):
    wire_format: WireFormat
    start: int  # where its part of the table begins: for each tile, how far on from there the chain's first block is
    tiles: int
    vector: int  # every column, width and float offset is a multiple of this many values
    matrices: tuple[int, ...]
    mapped: bool  # whether any block has a MAP
    divided: bool  # whether any block has a DIVISOR
    chained: bool  # whether any chain has several blocks
    continued: bool  # whether any chain begins with a block that adds


class Schedule(NamedTuple):
    table: NDArray[np.int64]
    launches: tuple[Launch, ...]


def unit_values(wire_format: WireFormat) -> int:
    return wire_format.group_size if wire_format.grouped else FLOAT_UNIT


def schedule(blocks: Blocks, unpacking: bool) -> Schedule:
    """One launch a format, for checked blocks. A chain that changes format goes on in a later launch."""
    return _schedule(blocks.tobytes(), unpacking)


# With a fixed batch size the same tables recur at every step, and this loop would take longer than the kernel.
@lru_cache(maxsize=64)
def _schedule(block_bytes: bytes, unpacking: bool) -> Schedule:
    parts, launches, start = [np.empty(0, np.int64)], [], 0
    blocks = np.frombuffer(block_bytes, np.int64).reshape(-1, FIELDS).tolist()
    for (_, kind, group), chains in sorted(_chains(blocks, unpacking).items()):
        wire_format = WireFormat(FORMAT_NAMES[kind], group)
        tiles, tiled = _tile(chains, unit_values(wire_format))
        sizes = [tiled[:, COLUMN], tiled[:, WIDTH]]
        if not wire_format.grouped:
            sizes.append(tiled[:, OFFSET] // wire_format.alignment)
        vector = math.gcd(WIDEST_VECTOR, int(np.gcd.reduce(sizes, axis=None)))
        matrices = tuple(set(tiled[:, MATRIX].tolist()))
        mapped, divided = (bool((tiled[:, field] != NONE).any()) for field in (MAP, DIVISOR))
        chained, continued = len(tiled) > len(chains), any(chain[0][ADD] for chain in chains)
        launches.append(Launch(wire_format, start, len(tiles), vector, matrices, mapped, divided, chained, continued))
        parts += [tiles, tiled.ravel()]
        start += tiles.size + tiled.size
    return Schedule(np.concatenate(parts), tuple(launches))


def _chains(blocks: list[list[int]], unpacking: bool) -> dict[tuple[int, int, int], list[Chain]]:
    """The chains of each (turn, kind, group). A turn has to finish before the next begins."""
    chains: dict[tuple[int, int, int], list[Chain]] = defaultdict(list)
    latest: dict[tuple[int, ...], tuple[tuple[int, int, int], Chain]] = {}
    for block in blocks:
        if block[ROWS] == 0 or block[WIDTH] == 0:
            continue
        group = block[GROUP] if WireFormat(FORMAT_NAMES[block[KIND]]).grouped else WireFormat.group_size
        rectangle = block[MATRIX], block[ROW], block[COLUMN], block[ROWS], block[WIDTH], block[MAP]
        launch = 0, block[KIND], group
        if unpacking and block[ADD] and rectangle in latest:
            earlier, chain = latest[rectangle]
            if earlier[1:] == launch[1:]:
                chain.append(block)
                continue
            launch = earlier[0] + 1, block[KIND], group
        chain = [block]
        chains[launch].append(chain)
        latest[rectangle] = launch, chain
    return chains


def _tile(chains: list[Chain], unit: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For each tile, where its chain starts in the launch's part of the table; and the blocks, chain by chain."""
    tile_units = TILE_VALUES // unit
    tiled: list[list[int]] = []
    heads, counts, tiles = [], [], 0
    for chain in chains:
        row_units = -(-chain[0][WIDTH] // unit)
        shift = (min(row_units, tile_units) - 1).bit_length()
        across, down = -(-row_units >> shift), -(-chain[0][ROWS] // (tile_units >> shift))
        heads.append(len(tiled))
        counts.append(across * down)
        tiled += [[*block, tiles, across, shift, len(chain)] for block in chain]
        tiles += across * down
    return np.repeat(tiles + np.array(heads, np.int64) * TILED_FIELDS, counts), np.array(tiled, np.int64)
