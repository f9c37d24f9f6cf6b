"""The same model under the same plan, sharded by stock TorchRec and by recplug."""

from collections.abc import Callable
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

_OPTIMIZER = Optimizer(name="rowwise_adagrad", lr=0.01)
_STOCK = {"stock fp32": None, "stock fp16": CommType.FP16, "stock mx4": CommType.MX4}
_RECPLUG: dict[str, dict[str, Any]] = {
    "recplug fp32": {},
    "recplug mx4": {"comm": {"forward": "mx4", "backward": "mx4"}},
}


def contenders(
    build: Callable[[], nn.Module], workload: Workload, device: torch.device
) -> dict[str, DistributedModelParallel]:
    placement = {
        name: {"sharding": "table_wise", "rank": index % dist.get_world_size()}
        for index, name in enumerate(workload.names)
    }
    fused_params = optimizer_params(_OPTIMIZER, device.type)
    sharders = {}
    for name, precision in _STOCK.items():
        with quiet_torchrec():
            codecs = precision and get_qcomm_codecs_registry(QCommsConfig(precision, precision), device=device)
        sharders[name] = EmbeddingBagCollectionSharder(fused_params, codecs)
    sharders |= {name: RecplugSharder(config, fused_params) for name, config in _RECPLUG.items()}
    models = {}
    for name, sharder in sharders.items():
        model = build()
        placed = plan(model, {"tables": placement})
        models[name] = DistributedModelParallel(model, device=device, plan=placed, sharders=[sharder])
    return models
