"""FBGEMM's TBE alone, forward and backward, with int32 ids beside int64."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from recplug.bench.contenders import OPTIMIZER
from recplug.bench.timing import Result, take_turns
from recplug.bench.workload import Workload
from recplug.embedding.lookup.optimizers import optimizer_params
from recplug.embedding.lookup.tbe import fused_tbe


def bench_tbe(workload: Workload, rounds: int, device: torch.device) -> list[Result]:
    # What one of two ranks looks up in a step.
    tables = dict(list(workload.dataset.table_rows.items())[::2])
    share, dim = replace(workload, batch_size=2 * workload.batch_size), workload.model.embedding_dim
    gradient = torch.randn(share.batch_size, len(tables) * dim, device=device) / share.batch_size
    batches = [
        batch.sparse.permute(list(range(0, len(batch.sparse.keys()), 2))) for batch in share.batches(device, rank=0)
    ]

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
