"""The embedding step: a sharded collection's forward and backward."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist
from torch import nn

from recplug.embedding.stats import wire_stats
from recplug.jobs.bench.contenders import EVERYONE, contender
from recplug.jobs.bench.timing import Result, take_turns
from recplug.jobs.bench.workload import Workload, fresh


def bench_embedding(workload: Workload, rounds: int, device: torch.device) -> list[Result]:
    return _bench("embedding", EVERYONE, workload, rounds, device)


def bench_weighted(workload: Workload, rounds: int, device: torch.device) -> list[Result]:
    return _bench("weighted", ("stock fp32", "recplug fp32"), replace(workload, bag=8, weighted=True), rounds, device)


def _bench(section: str, names: Sequence[str], workload: Workload, rounds: int, device: torch.device) -> list[Result]:
    models = {name: contender(name, workload.collection(), workload, device) for name in names}
    batches = workload.batches(dist.get_rank(), device)
    gradient = torch.randn(workload.batch_size, workload.tables * workload.dim, device=device) / workload.batch_size

    def step(model: nn.Module, count: int) -> None:
        model(fresh(batches[count % len(batches)])).values().backward(gradient)

    sent = {}
    for name, model in models.items():
        if name.startswith("recplug"):
            step(model, 0)
            total = torch.tensor(wire_stats(model).wire_bytes, device=device)
            dist.all_reduce(total)
            sent[name] = int(total)
    timings = take_turns({name: partial(step, model) for name, model in models.items()}, rounds, device, together=True)
    return [Result(section, name, timing, name not in sent, sent.get(name)) for name, timing in timings.items()]
