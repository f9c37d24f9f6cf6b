"""The ranks that save or load a checkpoint together, and the shards of a tensor that each of them has."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from recplug.errors import ConfigError
from recplug.utils import compat, distributed
from recplug.utils.compat import ShardedTensor, dtype_of, shape_of

# A load reads each saved shard that it touches as a whole, so no shard is larger than this.
CHUNK_BYTES = 1 << 26
_POLL_SECONDS = 0.25

ShardsByOffset = dict[tuple[int, ...], torch.Tensor]  # a rank's shards, by offsets


class Participants:
    """The ranks of the model's process group if it is spread over one, and else this process alone."""

    def __init__(self, model: nn.Module) -> None:
        self.group = group = compat.group_of_model(model) or _group_of_dtensors(model)
        self.alone = group is None
        self.rank: int = 0 if self.alone else group.rank()
        self.count: int = 1 if self.alone else group.size()
        self.device = distributed.collective_device(group)

    def each(self, work: Callable[[], Any]) -> Any:
        """Every rank does the work, and gets its own result. If any fails, all raise."""
        return work() if self.alone else distributed.all_or_none(work, self.group)

    def first(self, work: Callable[[], Any]) -> Any:
        """Rank 0 does the work, and all get its result."""
        return work() if self.alone else distributed.on_rank_0(work, self.group)

    def wait_for(self, is_done_after: Callable[[float], bool]) -> None:
        """The ranks meet in short turns, so that a slow one does not pass for frozen, and a dead one is noticed."""
        while not all(self.merge({self.rank: is_done_after(_POLL_SECONDS)}).values()):
            pass

    def patiently(self, work: Callable[[], Any]) -> Any:
        """As `each`, for work that may take one rank longer than the process group's timeout."""
        if self.count == 1:
            return self.each(work)
        done, outcome, lost = threading.Event(), Future[Any](), list[Exception]()
        gpu = torch.cuda.current_device() if self.device.type == "cuda" else -1

        def meet() -> None:
            try:
                with torch.cuda.device(gpu):  # which each thread has to choose for itself
                    self.wait_for(done.wait)
            except Exception as error:
                lost.append(error)

        meeting = threading.Thread(target=meet, name="recplug-waiting", daemon=True)
        meeting.start()
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)
        finally:
            done.set()
        meeting.join()
        if lost:
            raise lost[0]
        return self.each(outcome.result)

    def merge(self, own: dict[Any, Any]) -> dict[Any, Any]:
        """The union of all ranks' dicts, on every rank."""
        parts = [own] if self.alone else distributed.gather(own, self.group)
        return {key: value for part in parts for key, value in part.items()}

    def collect(self, own: Any) -> list[Any]:
        """Every rank's value on rank 0, and an empty list on the others."""
        values = [] if self.rank else [own] * self.count
        if self.count > 1:
            dist.gather_object(own, values or None, group=self.group, group_dst=0)
        return values

    def scatter(self, values: Any) -> Any:
        """This rank's item of rank 0's list."""
        if self.count == 1:
            return values[0]
        own = [None]
        dist.scatter_object_list(own, values, group=self.group, group_src=0)
        return own[0]

    def conclude(self, work: Callable[[], Any], finish: Callable[[list[Any]], None]) -> None:
        """Every rank does its work, and then rank 0 finishes with all the results. If any fails, all raise."""
        results = self.collect(self.patiently(work))
        self.patiently(lambda: None if self.rank else finish(results))


def _group_of_dtensors(model: nn.Module) -> Any:
    """For a model that only FSDP2 has sharded. A mesh of several dimensions has no one group, so all ranks join."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()  # a forward may have left whole parameters in place of the DTensors
    meshes = {each.device_mesh for each in model.parameters() if isinstance(each, DTensor)}
    if len(meshes) == 1 and (mesh := next(iter(meshes))).ndim == 1:
        return mesh.get_group()
    return dist.group.WORLD if meshes else None


@dataclass(frozen=True)
class LocalShards:
    """A rank's shards of a tensor. A ShardedTensor would not do: under a new plan, several ranks may need one shard."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    local: ShardsByOffset

    @classmethod
    def of(cls, name: str, tensor: Any) -> "LocalShards":
        """The shards alias the tensor."""
        if isinstance(tensor, ShardedTensor):
            local = {tuple(shard.metadata.shard_offsets): shard.tensor for shard in tensor.local_shards()}
        elif _is_plain_dtensor(tensor):
            local = {tuple(chunk.offsets): tensor.to_local() for chunk in tensor.__create_chunk_list__()}
        elif isinstance(tensor, torch.Tensor) and not isinstance(tensor, DTensor) and not tensor.is_meta:
            local = {(0,) * tensor.dim(): tensor}
        else:
            found = "on the meta device" if getattr(tensor, "is_meta", False) else f"a {type(tensor).__name__}"
            raise ConfigError(
                f"{name} is {found}; a checkpoint holds only allocated tensors, ShardedTensors, and DTensors with one "
                "finished shard on each rank, as FSDP2's are"
            )
        shape = shape_of(tensor)
        filled = {offsets: shard.detach() for offsets, shard in local.items() if shard.numel() or 0 in shape}
        return cls(shape, dtype_of(tensor), filled)


def _is_plain_dtensor(tensor: Any) -> bool:
    """Not one that awaits a reduction, nor a table under TorchRec's `output_dtensor`, which wraps a list of shards."""
    if not isinstance(tensor, DTensor) or tensor.is_meta or any(each.is_partial() for each in tensor.placements):
        return False
    return not hasattr(tensor.to_local(), "local_shards")


def in_small_chunks(shards: LocalShards) -> LocalShards:
    local = {}
    for offsets, shard in shards.local.items():
        if shard.nbytes <= CHUNK_BYTES or not offsets:
            local[offsets] = shard
            continue
        rows = max(CHUNK_BYTES // shard[0].nbytes, 1)
        local |= {(offsets[0] + index * rows, *offsets[1:]): part for index, part in enumerate(shard.split(rows))}
    return LocalShards(shards.shape, shards.dtype, local)
