"""The processes that save or load a checkpoint together."""

import warnings
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from recplug.utils import compat, distributed


def _group_of_dtensors(model: nn.Module) -> Any:
    """For a model that only FSDP2 has sharded. A mesh of several dimensions has no one group, so all ranks join."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()  # a forward may have left whole parameters in place of the DTensors
    meshes = {each.device_mesh for each in model.parameters() if isinstance(each, DTensor)}
    if len(meshes) == 1 and (mesh := next(iter(meshes))).ndim == 1:
        return mesh.get_group()
    return dist.group.WORLD if meshes else None


class Participants:
    """The ranks of the model's process group if it is spread over one, and else this process alone."""

    def __init__(self, model: nn.Module) -> None:
        self.group = group = compat.group_of_model(model) or _group_of_dtensors(model)
        self.alone = group is None
        self.rank: int = 0 if self.alone else group.rank()
        self.count: int = 1 if self.alone else group.size()
        self.device = distributed.collective_device(group)

    def each(self, work: Callable[[], Any]) -> Any:
        return work() if self.alone else distributed.all_or_none(work, self.group)

    def first(self, work: Callable[[], Any]) -> Any:
        """Rank 0 does the work, and all get its result."""
        return work() if self.alone else distributed.on_rank_0(work, self.group)

    def merge(self, own: dict[Any, Any]) -> dict[Any, Any]:
        parts = [own] if self.alone else distributed.gather(own, self.group)
        return {key: value for part in parts for key, value in part.items()}

    def transfer(self, function: Callable[..., Any], **arguments: Any) -> None:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is disabled")
                function({}, no_dist=self.alone, process_group=self.group, **arguments)
        except dcp.CheckpointException as error:  # raised on every rank, and no Exception
            rank, (cause, _) = min(error.failures.items())
            raise OSError(f"rank {rank}: {cause.__context__ or cause}") from error
