"""The backward alone, recplug's beside FBGEMM's, on bags of 8. Each runs in its own layout, after its own lookup."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from recplug.bench.contenders import OPTIMIZER
from recplug.bench.timing import Result, Timing
from recplug.bench.workload import BATCHES, Workload, made_up
from recplug.embedding.lookup.cpu.bag_sums import IndexedBags, step_rows, store_sums
from recplug.embedding.lookup.cpu.reference import Settings
from recplug.embedding.lookup.cpu.transpose import transposed
from recplug.embedding.lookup.optimizers import optimizer_params
from recplug.embedding.lookup.tbe import fused_tbe
from recplug.utils import compat
from recplug.utils.arrays import bounds_of, ints
from recplug.utils.buffers import BufferPool

_BAG_SIZE = 8

# It looks a batch up, and returns that lookup's backward.
Lookup = Callable[[torch.Tensor], Callable[[], object]]


def bench_backward(workload: Workload, rounds: int, device: torch.device) -> list[Result]:
    if device.type != "cpu":
        return []
    # What one of two ranks looks up in a step.
    tables = dict(list(workload.dataset.table_rows.items())[::2])
    bags, dim = 2 * workload.batch_size, workload.model.embedding_dim
    columns = made_up(tables, BATCHES * bags, "zipf", _BAG_SIZE).samples.sparse.values()
    batches = torch.from_numpy(np.hstack([each.ids.reshape(BATCHES, -1) for each in columns])).int()
    offsets = torch.arange(len(tables) * bags + 1, dtype=torch.int32) * _BAG_SIZE
    gradient = torch.randn(len(tables) * bags, dim) / bags
    params = {"embedding_table_index_type": torch.int32, "embedding_table_offset_type": torch.int32}
    params |= optimizer_params(OPTIMIZER, "cpu")
    lookups = {
        name: make(fused_tbe([(rows, dim) for rows in tables.values()], device, **params), offsets, gradient)
        for name, make in (("FBGEMM", _fbgemm), ("recplug", _own))
    }
    times = np.zeros((len(lookups), 2, BATCHES * (rounds + 1)))
    for turn in range(times.shape[2]):
        for index, look_up in enumerate(lookups.values()):
            start = time.perf_counter()
            backward = look_up(batches[turn % BATCHES])
            middle = time.perf_counter()
            backward()
            times[index, :, turn] = middle - start, time.perf_counter() - middle
    quantiles = np.quantile(1000 * times[:, :, BATCHES:], [0.1, 0.5, 0.9], axis=2)
    return [
        Result(section, name, Timing(*quantiles[:, index, stage].tolist()), name == "FBGEMM")
        for stage, section in ((1, "backward"), (0, "its lookup"))
        for index, name in enumerate(lookups)
    ]


def _fbgemm(tbe: Any, offsets: torch.Tensor, gradient: torch.Tensor) -> Lookup:
    def look_up(ids: torch.Tensor) -> Callable[[], object]:
        output = tbe(ids, offsets)
        return lambda: output.backward(gradient.view_as(output))

    return look_up


def _own(tbe: Any, offsets: torch.Tensor, gradient: torch.Tensor) -> Lookup:
    dim, row_bounds = gradient.size(1), bounds_of(ints(spec[0] for spec in tbe.embedding_specs))
    bag_bounds = np.linspace(0, len(gradient), len(row_bounds), dtype=np.int64)
    runs = np.stack([bag_bounds[:-1], np.diff(bag_bounds), row_bounds[:-1]], axis=1)
    weights, pool = compat.tbe_storage(tbe).detach().view(-1, dim), BufferPool(capacity=8)
    settings = Settings(OPTIMIZER.lr, 1e-8, 0, 0, 0, 0, 1, 1, dim)

    def backward(ids: torch.Tensor) -> None:
        rows, readers = transposed(ids, offsets, None, False, bag_bounds, row_bounds, pool)
        step_rows(OPTIMIZER.name, readers, gradient, rows, weights, [tbe.momentum1_host], settings)

    def look_up(ids: torch.Tensor) -> Callable[[], object]:
        store_sums(IndexedBags(ids, offsets, None, runs), weights, torch.empty_like(gradient))
        return lambda: backward(ids)

    return look_up
