"""Memory stays flat while batch sizes vary. scripts/soak runs the long form."""

import ctypes
import os
import random
import resource
from pathlib import Path

import torch.distributed as dist

import recplug
from tests.embedding.twins import T, collection, make_batch
from tests.ranks import on_ranks

STEPS = 2000 if os.environ.get("RECPLUG_SOAK") else 120
TABLES = [T(name, dim=256, rows=1000) for name in "abcd"]


def _resident_mb():
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def _memory_by_quarter():
    shardings = zip("abcd", ("table_wise", "row_wise", "column_wise", "data_parallel"), strict=True)
    tables = {name: {"sharding": sharding} for name, sharding in shardings}
    model = recplug.shard(collection(TABLES), {"comm": {"forward": "mx8"}, "dedup": True, "tables": tables})
    generator, readings = random.Random(dist.get_rank()), []
    for step in range(1, STEPS + 1):
        model(make_batch(TABLES, generator.randrange(1500), step)).values().mean(dim=1).sum().backward()
        if step % (STEPS // 4) == 0:
            readings.append(round(_resident_mb()))
    return readings


def test_memory_is_flat():
    for readings in on_ranks(2, _memory_by_quarter):
        print("MB after each quarter:", readings)
        # A step's buffers take about 15 MB, so keeping even a tenth of them would show.
        assert max(readings) - readings[0] < 40
