"""The embedding step: a sharded collection's forward and backward."""

from functools import partial

import torch
import torch.distributed as dist
from torch import nn

from recplug.embedding.stats import wire_stats
from recplug.jobs.bench.contenders import contenders
from recplug.jobs.bench.timing import Result, take_turns
from recplug.jobs.bench.workload import Workload, fresh


def bench_embedding(workload: Workload, rounds: int, device: torch.device) -> list[Result]:
    models = contenders(workload.collection, workload, device)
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
    return [Result("embedding", name, timing, name not in sent, sent.get(name)) for name, timing in timings.items()]
