"""TWA against NumPy in float64, and against stock TorchRec where that is right."""

import math

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torchrec.metrics.rec_metric import RecTaskInfo
from torchrec.metrics.tensor_weighted_avg import TensorWeightedAvgMetric

import recplug
from tests.metrics.modes import MODES
from tests.ranks import on_ranks

DTYPES = {"a": torch.float32, "b": torch.float16, "c": torch.int64, "d": torch.float64}
TASKS = st.lists(st.tuples(st.sampled_from(list(DTYPES)), st.booleans()), min_size=1, max_size=5).map(
    lambda pairs: [RecTaskInfo(name=f"t{i}", tensor_name=name, weighted=w) for i, (name, w) in enumerate(pairs)]
)
SIZES = st.lists(st.integers(0, 9), max_size=14)


def make_updates(tasks, sizes, seed):
    rng = np.random.default_rng(seed)
    updates = []
    for size in sizes:
        tensors = {}
        for name, dtype in DTYPES.items():
            values = torch.from_numpy(rng.normal(size=size) * (2**40 if name == "c" else 100)).to(dtype)
            tensors[name] = values[:, None] if rng.random() < 0.5 else values
        weights = {task.name: torch.from_numpy(rng.random(size) * (rng.random(size) < 0.7)).float() for task in tasks}
        updates.append({"predictions": weights, "labels": weights, "weights": weights, "required_inputs": tensors})
    return updates


def numpy_mean(task, updates):
    values = [update["required_inputs"][task.tensor_name].double().numpy().ravel() for update in updates]
    values = np.concatenate([[], *values])
    weights = np.concatenate([[], *(update["weights"][task.name].numpy() for update in updates)])
    weights = weights if task.weighted else np.ones_like(weights)
    return np.average(values, weights=weights) if weights.sum() else math.nan


def _compute(tasks, sizes_by_rank, window, seed, mode):
    rank = dist.get_rank()
    metric = recplug.TWAMetric(len(sizes_by_rank), rank, 1, tasks, mode, window, compute_on_all_ranks=True)
    metric.compute()  # a rank with no update after this must still take part in the next one
    for update in make_updates(tasks, sizes_by_rank[rank], seed + rank):
        metric.update(**update)
    values = metric.compute()
    assert all(value.shape == () and value.dtype == torch.float64 for value in values.values())
    return {key: value.item() for key, value in values.items()}


@pytest.mark.parametrize("world_size", [1, 2])
@given(TASKS, st.tuples(SIZES, SIZES), st.integers(1, 60), st.integers(0, 1000))
def test_agrees_with_numpy(world_size, tasks, sizes, window, seed):
    sizes = sizes[:world_size]
    lifetime, latest = [], []
    for rank, own in enumerate(sizes):
        updates = make_updates(tasks, own, seed + rank)
        lifetime += updates
        latest += [update for i, update in enumerate(updates) if sum(own[i:]) <= math.ceil(window / world_size)]
    expected = {
        f"twa-{task.name}|{span}_twa": numpy_mean(task, updates)
        for task in tasks
        for span, updates in (("lifetime", lifetime), ("window", latest))
    }
    for mode in MODES:
        for values in on_ranks(world_size, _compute, tasks, sizes, window, seed, mode):
            assert list(values) == list(expected)
            assert values == pytest.approx(expected, rel=1e-9, nan_ok=True)


def _beside_stock(mode, seed):
    rank, world_size = dist.get_rank(), dist.get_world_size()
    tasks = [RecTaskInfo(name=name, tensor_name=name, weighted=name != "b") for name in "abc"]
    metrics = [kind(world_size, rank, 8, tasks, mode, 1000) for kind in (recplug.TWAMetric, TensorWeightedAvgMetric)]
    torch.manual_seed(seed + rank)
    for size in (8, 3 + rank, 5):
        weights, tensors = ({name: torch.rand(size) for name in "abc"} for _ in range(2))
        for metric in metrics:
            metric.update(predictions=weights, labels=weights, weights=weights, required_inputs=dict(tensors))
    for method in ("compute", "local_compute"):
        ours, stock = ({key: float(value) for key, value in getattr(each, method)().items()} for each in metrics)
        assert ours == pytest.approx({key.replace("weighted_avg", "twa"): value for key, value in stock.items()})
    return len(metrics[0].compute())


@pytest.mark.parametrize("world_size", [1, 2])
@given(st.sampled_from(MODES), st.integers(0, 5))
def test_agrees_with_stock(world_size, mode, seed):
    assert on_ranks(world_size, _beside_stock, mode, seed) == [6, 0][:world_size]
