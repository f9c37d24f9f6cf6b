"""The processes that save or load a checkpoint together."""

import warnings
from collections.abc import Callable
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import nn
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.types import ShardedModule

from recplug.utils import distributed


class Participants:
    """All ranks if the model is spread over them, and else this process alone."""

    def __init__(self, model: nn.Module) -> None:
        kinds = DistributedModelParallel, ShardedModule, nn.parallel.DistributedDataParallel
        self.alone = not any(isinstance(module, kinds) for module in model.modules())
        self.rank, self.count = (0, 1) if self.alone else (distributed.own_rank(), distributed.world_size())

    def each(self, work: Callable[[], Any]) -> Any:
        return work() if self.alone else distributed.all_or_none(work)

    def first(self, work: Callable[[], Any]) -> Any:
        """Rank 0 does the work, and all get its result."""
        return work() if self.alone else distributed.on_rank_0(work)

    def merge(self, own: dict[str, Any]) -> dict[str, Any]:
        return own if self.alone else {key: value for part in distributed.gather(own) for key, value in part.items()}

    def transfer(self, function: Callable[..., Any], **arguments: Any) -> None:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is disabled")
                function({}, no_dist=self.alone, **arguments)
        except dcp.CheckpointException as error:  # raised on every rank, and no Exception
            rank, (cause, _) = min(error.failures.items())
            raise OSError(f"rank {rank}: {cause.__context__ or cause}") from error
