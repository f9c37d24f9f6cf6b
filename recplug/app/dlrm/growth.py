"""Loads another run's checkpoint into a model that may have more features and labels.

All that the dense layers gain starts at zero, so the model's first predictions are that run's.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchrec.distributed import DistributedModelParallel

from recplug.app.dlrm.config import Job
from recplug.app.dlrm.tables import pooled_order
from recplug.app.dlrm.trained import TrainedRun
from recplug.checkpoint.contents import table_name
from recplug.checkpoint.load import load


class _Places(NamedTuple):
    """Where a saved weight's rows (dim 0) or columns (dim 1) lie in the larger one."""

    dim: int
    indices: Tensor


def load_grown(
    run: TrainedRun, job: Job, tables: Sequence[str], model: DistributedModelParallel, optimizer: torch.optim.Optimizer
) -> dict[str, Any]:
    """A collective, which gives the checkpoint's `extra`. A new table keeps its initial weights."""
    new_tables = set(job.data.tables) - set(run.job.data.tables) if job.data.source == "files" else set()
    places = _places(model.module.dlrm, run.job, job, tables, new_tables)
    absent = {each for key, each in model.named_parameters() if table_name(key) in new_tables}
    # For the load, the dense layers take their saved shapes, under an optimizer of their own.
    whole = {weight: weight.data for weight in places}
    for weight, (dim, index) in places.items():
        weight.data = weight.data.narrow(dim, 0, len(index)).clone()
    kind: Any = type(optimizer)
    saved = kind([each for each in optimizer.param_groups[0]["params"] if each not in absent])
    extra = load(run.checkpoint, model, saved, keep_rates=True, grow_tables=True, new_tables=new_tables)
    optimizer.state.update(saved.state)
    for weight, (dim, index) in places.items():
        index, state = index.to(weight.device), optimizer.state[weight]
        for key in [key for key, each in state.items() if torch.is_tensor(each) and each.shape == weight.shape]:
            state[key] = torch.zeros_like(whole[weight]).index_copy_(dim, index, state[key])
        weight.data = whole[weight].zero_().index_copy_(dim, index, weight.data)
    if job.data.dense and not run.job.data.dense:  # whose one column of zeros has weights that never trained
        _linear_layers(model.module.dlrm.dense_arch)[0].weight.data.zero_()
    return extra


def _places(dlrm: Any, old: Job, new: Job, tables: Sequence[str], new_tables: set[str]) -> dict[Tensor, _Places]:
    def among(saved: Sequence[str], names: Sequence[str]) -> Tensor:
        return torch.tensor([names.index(name) for name in saved] if saved and len(names) > 1 else [0])

    (first, *_), (over, *_, last) = _linear_layers(dlrm.dense_arch), _linear_layers(dlrm.over_arch)
    labels = _Places(0, among(old.data.labels, new.data.labels))
    places = {last.weight: labels, last.bias: labels}
    if new.data.dense:
        places[first.weight] = _Places(1, among(list(old.data.dense), list(new.data.dense)))
    features, dim = pooled_order(new, tables), new.model.embedding_dim
    saved = among(pooled_order(old, [name for name in tables if name not in new_tables]), features)
    vectors = torch.cat([torch.zeros(1, dtype=torch.int64), saved + 1])  # the dense features' vector comes first
    if new.model.interaction == "dcn":
        columns, cross = (vectors[:, None] * dim + torch.arange(dim)).flatten(), dlrm.inter_arch.crossnet
        places |= dict.fromkeys([*cross.W_kernels, *cross.bias], _Places(0, columns))
        places |= dict.fromkeys(cross.V_kernels, _Places(1, columns))
    else:
        is_saved = torch.isin(torch.triu_indices(len(features) + 1, len(features) + 1, 1), vectors).all(0)
        columns = torch.cat([torch.arange(dim), dim + is_saved.nonzero()[:, 0]])
    return places | {over.weight: _Places(1, columns)}


def _linear_layers(module: nn.Module) -> list[Any]:
    return [each for each in module.modules() if isinstance(each, nn.Linear)]
