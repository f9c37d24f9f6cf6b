"""Chooses int32 for a table's ids and offsets wherever that is safe, and int64 elsewhere.

The choice follows from the plan alone, so all ranks decide alike. input/ids_all_to_all.py narrows the ids before they
are sent, and tbe.py hands them to FBGEMM in the chosen type.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from recplug.embedding.tables import TableSpec, TbeSettings, tbe_width
from recplug.errors import ConfigError
from recplug.utils.arrays import INT32_MAX

# FBGEMM's v2 forward finds a row by id * (width / 4), in 32 unsigned bits if the id is int32. FBGEMM may run v2 though
# recplug chose v1: for a TBE with any table wider than 1024, or under FBGEMM_EXPERIMENTAL_TBE.
_V2_VALUES = 2**34


class IndexType(NamedTuple):
    dtype: torch.dtype
    reason: str

    @property
    def name(self) -> str:
        return str(self.dtype).removeprefix("torch.")


def choose_index_types(tables: Sequence[TableSpec], setting: str, device_type: str) -> dict[str, IndexType]:
    """The type of each table's ids and offsets, on the wire and in its TBE."""
    if setting == "int64":
        return {table.name: IndexType(torch.int64, "the config asks for it") for table in tables}

    unsafe = {table.name: f"its {table.rows:,} rows pass int32" for table in tables if table.rows > INT32_MAX}
    for table in tables if device_type == "cuda" else ():
        if (values := max(shard.rows * tbe_width(shard.width) for shard in table.shards)) >= _V2_VALUES:
            unsafe.setdefault(table.name, f"a shard's {values:,} values pass what FBGEMM's v2 forward reaches by int32")
    # FBGEMM's backward holds a table's offset in its TBE plus the id in the index type. Tables that take int64 have
    # TBEs of their own, and do not count.
    rows_in_tbe: dict[tuple[int | None, TbeSettings], list[tuple[str, int]]] = defaultdict(list)
    for table in tables:
        if table.name not in unsafe:
            for shard in table.shards:
                rows_in_tbe[shard.rank, table.settings].append((table.name, shard.rows))
    for (rank, _), members in rows_in_tbe.items():
        if (rows := sum(rows for _, rows in members)) > INT32_MAX:
            where = "every rank" if rank is None else f"rank {rank}"
            for name, _ in members:
                unsafe.setdefault(name, f"the {rows:,} rows of its TBE on {where} pass int32")

    if unsafe and setting == "int32":
        causes = "; ".join(f"table {name!r}: {reason}" for name, reason in unsafe.items())
        raise ConfigError(f"indices: int32 is unsafe here ({causes}); use auto, which takes int64 for these tables")
    safe = IndexType(torch.int32, "its rows fit")
    return {
        table.name: IndexType(torch.int64, unsafe[table.name]) if table.name in unsafe else safe for table in tables
    }
