"""The same model under the same plan, sharded by stock TorchRec and by recplug."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fbgemm_qcomm_codec import CommType, QCommsConfig, get_qcomm_codecs_registry
from torchrec.distributed.types import ShardingPlan

from recplug import shipped
from recplug.app.bench.workload import Workload
from recplug.config import Optimizer
from recplug.embedding.optim.arguments import optimizer_params
from recplug.embedding.sharder import RecplugSharder
from recplug.errors import ConfigError, did_you_mean
from recplug.planning.planner import plan
from recplug.sharding import shard
from recplug.utils.log_filters import quiet_torchrec

OPTIMIZER = Optimizer(name="rowwise_adagrad", lr=0.01)
_STOCK = {"stock fp32": None, "stock fp16": CommType.FP16, "stock mx4": CommType.MX4}
_MX4 = {"comm": {"forward": "mx4", "backward": "mx4"}}
RECPLUG: dict[str, dict[str, Any] | Path] = {
    "recplug default": {},
    "recplug fp32": {"dedup": False},
    "recplug fp32 manual": {"dedup": False, "optimizer": {"step": "manual"}},
    "recplug fp32 dedup": {"dedup": True},
    "recplug mx4": _MX4 | {"dedup": False},
    "recplug mx4 dedup": _MX4 | {"dedup": True},
    "recplug balanced": shipped.FOLDER / "balanced.yaml",
}
_JOB = "recplug job"


def contender_names(has_job: bool, without: Sequence[str], chosen: Sequence[str]) -> list[str]:
    """The `chosen` contenders, or all if none is chosen, less those in `without`."""
    names = [*_STOCK, *RECPLUG, *([_JOB] if has_job else [])]
    for flag, given in (("--without", without), ("--contender", chosen)):
        if unknown := [name for name in given if name not in names]:
            raise ConfigError(f"{flag}: there is no contender {unknown[0]!r}; {did_you_mean(unknown[0], names)}")
    return [name for name in names if name in (chosen or names) and name not in without]


def check_stock_mx4(names: Sequence[str], workload: Workload) -> None:
    if "stock mx4" in names and workload.batch_size * workload.model.embedding_dim % 32:
        raise ConfigError(
            "stock MX4 crashes unless dim times batch size is a multiple of 32; add --without 'stock mx4'"
        )


def contender(name: str, model: nn.Module, workload: Workload, device: torch.device) -> DistributedModelParallel:
    if name == _JOB:
        return shard(model, workload.sharding)
    fused_params = optimizer_params(OPTIMIZER, device.type)
    if name in _STOCK:
        precision = _STOCK[name]
        with quiet_torchrec():
            codecs = precision and get_qcomm_codecs_registry(QCommsConfig(precision, precision), device=device)
        sharder = EmbeddingBagCollectionSharder(fused_params, codecs)
    else:
        sharder = RecplugSharder(RECPLUG[name], fused_params)
    return DistributedModelParallel(model, device=device, plan=alternating_plan(model, workload), sharders=[sharder])


def alternating_plan(model: nn.Module, workload: Workload) -> ShardingPlan:
    placement = {
        table: {"sharding": "table_wise", "rank": index % dist.get_world_size()}
        for index, table in enumerate(workload.dataset.table_rows)
    }
    return plan(model, {"tables": placement})
