"""Training steps on all ranks: a sharded collection's forward and backward alone, and in a DLRM."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import cycle

import numpy as np
import torch
from torch import nn
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.optim.optimizers import in_backward_optimizer_filter

from recplug.bench import meters
from recplug.bench.contenders import contender
from recplug.bench.timing import Result, take_turns
from recplug.bench.workload import BATCHES, Workload, fresh
from recplug.dlrm.model import ClickModel
from recplug.embedding.base import ShardedCollection
from recplug.embedding.stats import wire_stats

Step = Callable[[int], object]
Maker = Callable[[str, Workload, torch.device], tuple[nn.Module, Step]]


def bench_embedding(names: Sequence[str], workload: Workload, rounds: int, device: torch.device) -> list[Result]:
    return bench_steps("embedding", _embedding_step, names, workload, rounds, device)


def bench_multi_hot(names: Sequence[str], workload: Workload, rounds: int, device: torch.device) -> list[Result]:
    return (
        bench_steps("multi-hot", _embedding_step, names, workload.multi_hot(), rounds, device)
        if workload.bag_sizes
        else []
    )


def bench_weighted(names: Sequence[str], workload: Workload, rounds: int, device: torch.device) -> list[Result]:
    lossless = [name for name in names if name in ("stock fp32", "recplug fp32")]
    return bench_steps("weighted", _embedding_step, lossless, workload.with_weighted_bags(8), rounds, device)


def bench_dlrm(names: Sequence[str], workload: Workload, rounds: int, device: torch.device) -> list[Result]:
    return bench_steps("dlrm", _dlrm_step, names, workload, rounds, device)


def _embedding_step(name: str, workload: Workload, device: torch.device) -> tuple[nn.Module, Step]:
    model = contender(name, workload.collection(), workload, device)
    return model, embedding_step(model, workload, device)


def embedding_step(model: DistributedModelParallel, workload: Workload, device: torch.device) -> Step:
    batches = workload.batches(device)
    gradient = torch.randn(workload.batch_size, workload.width, device=device) / workload.batch_size
    manual = _has_manual_tables(model)

    def step(count: int) -> None:
        model(fresh(batches[count % BATCHES]).sparse).values().backward(gradient)
        if manual:
            model.fused_optimizer.step()

    return step


def _has_manual_tables(model: nn.Module) -> bool:
    collections = (each for each in model.modules() if isinstance(each, ShardedCollection))
    return any(table.manual for each in collections for table in each.layout.tables)


def _dlrm_step(name: str, workload: Workload, device: torch.device) -> tuple[nn.Module, Step]:
    torch.manual_seed(0)
    model = contender(name, ClickModel(workload.model, workload.dataset), workload, device)
    return model, dlrm_step(model, workload, device)


def dlrm_step(model: DistributedModelParallel, workload: Workload, device: torch.device) -> Step:
    optimizer = torch.optim.SGD([each for _, each in in_backward_optimizer_filter(model.named_parameters())], lr=0.01)
    if _has_manual_tables(model):
        optimizer.register_step_post_hook(lambda *_: model.fused_optimizer.step())
    pipeline, stream = TrainPipelineSparseDist(model, optimizer, device), map(fresh, cycle(workload.batches(device)))
    return lambda _: pipeline.progress(stream)


def bench_steps(
    section: str, make: Maker, names: Sequence[str], workload: Workload, rounds: int, device: torch.device
) -> list[Result]:
    steps, measured = {}, {}
    for name in names:
        # A small twin loads the code and compiles the kernels, which would otherwise count as memory.
        _every_batch(make(name, _small(workload), device)[1])()
        model, steps[name] = make(name, workload, device)
        peak = meters.peak_bytes(_every_batch(steps[name]), device)
        wire = None if name.startswith("stock") else meters.total(wire_stats(model).wire_bytes, device) // BATCHES
        link = meters.link_bytes(_every_batch(steps[name]), device)
        measured[name] = wire, link and link // BATCHES, peak
    timings = take_turns(steps, rounds, device, together=True)
    return [Result(section, name, timings[name], name.startswith("stock"), *measured[name]) for name in names]


def _every_batch(step: Step) -> Callable[[], object]:
    return lambda: [step(count) for count in range(BATCHES)]


def _small(workload: Workload) -> Workload:
    rows, samples = 8, workload.dataset.samples.take(np.arange(min(len(workload.dataset.samples), 64)))
    sparse = {name: replace(bags, ids=bags.ids % rows) for name, bags in samples.sparse.items()}
    dataset = replace(workload.dataset, samples=replace(samples, sparse=sparse), table_rows=dict.fromkeys(sparse, rows))
    return replace(workload, dataset=dataset, batch_size=32)
