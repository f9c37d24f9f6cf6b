"""The same model under the same plan, sharded by stock TorchRec and by recplug."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fbgemm_qcomm_codec import CommType, QCommsConfig, get_qcomm_codecs_registry

from recplug.config import Optimizer
from recplug.embedding.optimizers import optimizer_params
from recplug.embedding.sharder import RecplugSharder
from recplug.jobs.bench.workload import Workload
from recplug.noise import quiet_torchrec
from recplug.planning.planner import plan

OPTIMIZER = Optimizer(name="rowwise_adagrad", lr=0.01)
_STOCK = {"stock fp32": None, "stock fp16": CommType.FP16, "stock mx4": CommType.MX4}
_RECPLUG: dict[str, dict[str, Any]] = {
    "recplug fp32": {},
    "recplug mx4": {"comm": {"forward": "mx4", "backward": "mx4"}},
}
EVERYONE = (*_STOCK, *_RECPLUG)


def contender(name: str, model: nn.Module, workload: Workload, device: torch.device) -> DistributedModelParallel:
    fused_params = optimizer_params(OPTIMIZER, device.type)
    if name in _STOCK:
        precision = _STOCK[name]
        with quiet_torchrec():
            codecs = precision and get_qcomm_codecs_registry(QCommsConfig(precision, precision), device=device)
        sharder = EmbeddingBagCollectionSharder(fused_params, codecs)
    else:
        sharder = RecplugSharder(_RECPLUG[name], fused_params)
    placement = {
        table: {"sharding": "table_wise", "rank": index % dist.get_world_size()}
        for index, table in enumerate(workload.names)
    }
    return DistributedModelParallel(model, device=device, plan=plan(model, {"tables": placement}), sharders=[sharder])
