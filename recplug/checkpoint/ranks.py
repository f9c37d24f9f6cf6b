"""The processes that save or load a checkpoint together."""

import warnings
from collections.abc import Callable
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import nn

from recplug.utils import compat, distributed


class Participants:
    """The ranks of the model's process group if it is spread over one, and else this process alone."""

    def __init__(self, model: nn.Module) -> None:
        self.group = group = compat.group_of_model(model)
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
