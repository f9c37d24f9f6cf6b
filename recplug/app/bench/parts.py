"""The sections that time one part on one rank. Those of the step take what one of two ranks looks up in it."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from fbgemm_gpu.quantize_utils import fp32_to_mx4, mx4_to_fp32
from torchrec.metrics.rec_metric import RecComputeMode, RecMetric, RecTaskInfo
from torchrec.metrics.tensor_weighted_avg import TensorWeightedAvgMetric

from recplug.app.bench.contenders import OPTIMIZER
from recplug.app.bench.meters import Result, Timing, take_turns
from recplug.app.bench.workload import BATCHES, Workload, made_up
from recplug.embedding.lookup.tbe import fused_tbe
from recplug.embedding.optim.arguments import optimizer_params
from recplug.kernels.cpu.bag_sums import IndexedBags, step_rows, store_sums
from recplug.kernels.cpu.transpose import transposed
from recplug.kernels.optimizers import Settings
from recplug.kernels.pack import decode, encode
from recplug.metrics.twa import TWAMetric
from recplug.utils import compat
from recplug.utils.arrays import bounds_of, ints
from recplug.utils.buffers import BufferPool

_TASKS = 32
_SAMPLES = 4096
_MODES = {"fused": RecComputeMode.FUSED_TASKS_COMPUTATION, "per task": RecComputeMode.UNFUSED_TASKS_COMPUTATION}
_BAG_SIZE = 8

# It looks a batch up, and returns that lookup's backward.
Lookup = Callable[[torch.Tensor], Callable[[], object]]


def bench_codec(workload: Workload, rounds: int, device: torch.device) -> list[Result]:
    """MX encode plus decode, beside FBGEMM's MX4 and a plain copy."""
    width = -(-workload.width // 64) * 32  # in whole groups, which FBGEMM needs
    values = torch.randn(2 * workload.batch_size, width, device=device)
    steps = {
        "x.clone()": lambda _: values.clone(),
        "FBGEMM mx4": lambda _: mx4_to_fp32(fp32_to_mx4(values)),
        "recplug mx4": lambda _: decode(encode(values, "mx4"), "mx4", width),
        "recplug mx8": lambda _: decode(encode(values, "mx8"), "mx8", width),
    }
    timings = take_turns(steps, rounds, device)
    return [Result("codec", name, timing, not name.startswith("recplug")) for name, timing in timings.items()]


def bench_tbe(workload: Workload, rounds: int, device: torch.device) -> list[Result]:
    """FBGEMM's TBE alone, forward and backward, with int32 ids beside int64."""
    tables = dict(list(workload.dataset.table_rows.items())[::2])
    share, dim = replace(workload, batch_size=2 * workload.batch_size), workload.model.embedding_dim
    gradient = torch.randn(share.batch_size, len(tables) * dim, device=device) / share.batch_size
    places = [list(workload.dataset.samples.sparse).index(name) for name in tables]
    batches = [batch.sparse.permute(places) for batch in share.batches(device, rank=0)]

    def step(tbe: Any, inputs: list[tuple[torch.Tensor, torch.Tensor]], count: int) -> None:
        tbe(*inputs[count % len(inputs)]).backward(gradient)

    steps = {}
    for name, dtype in (("int64", torch.int64), ("int32", torch.int32)):
        types = {"embedding_table_index_type": dtype, "embedding_table_offset_type": dtype}
        shapes = [(rows, dim) for rows in tables.values()]
        tbe = fused_tbe(shapes, device, **types, **optimizer_params(OPTIMIZER, device.type))
        steps[name] = partial(step, tbe, [(batch.values().to(dtype), batch.offsets().to(dtype)) for batch in batches])
    timings = take_turns(steps, rounds, device)
    return [Result("tbe", name, timing, name == "int64") for name, timing in timings.items()]


def bench_backward(workload: Workload, rounds: int, device: torch.device) -> list[Result]:
    """The backward alone, recplug's beside FBGEMM's. Each runs in its own layout, after its own lookup."""
    if device.type != "cpu":
        return []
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


def bench_twa(workload: Workload, rounds: int, device: torch.device) -> list[Result]:
    """One update of many TWA tasks, beside TorchRec's TensorWeightedAvgMetric."""
    tasks = [RecTaskInfo(name=f"task{index}", tensor_name=f"task{index}") for index in range(_TASKS)]
    predictions, labels, weights, tensors = (
        {task.name: torch.rand(_SAMPLES, device=device) for task in tasks} for _ in range(4)
    )

    def update(metric: RecMetric, _: int) -> None:
        metric.update(predictions=predictions, labels=labels, weights=weights, required_inputs=dict(tensors))

    steps = {
        f"{maker} {name}": partial(update, kind(1, 0, _SAMPLES, tasks, mode, 10 * _SAMPLES).to(device))
        for maker, kind in (("stock", TensorWeightedAvgMetric), ("recplug", TWAMetric))
        for name, mode in _MODES.items()
    }
    timings = take_turns(steps, 10 * rounds, device)
    return [Result("twa", name, timing, name.startswith("stock")) for name, timing in timings.items()]
