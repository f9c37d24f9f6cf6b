"""torch.distributed.checkpoint's planners for shards."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from recplug.checkpoint.local_shards import LocalShards


def _chunks(shards: LocalShards) -> list[dcp.ChunkStorageMetadata]:
    return [dcp.ChunkStorageMetadata(torch.Size(offsets), shard.size()) for offsets, shard in shards.local.items()]


def _local_shard(entries: Mapping[str, LocalShards], index: MetadataIndex) -> torch.Tensor:
    return entries[index.fqn].local[tuple(index.offset or ())]


class SavePlanner(dcp.DefaultSavePlanner):
    def __init__(self, entries: Mapping[str, LocalShards]) -> None:
        super().__init__(flatten_state_dict=False, dedup_save_to_lowest_rank=True)
        self._entries = entries

    def create_local_plan(self) -> dcp.SavePlan:
        items = [
            dcp.WriteItem(
                MetadataIndex(name, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, TensorProperties(dtype=shards.dtype), torch.Size(shards.shape)),
            )
            for name, shards in self._entries.items()
            for chunk in _chunks(shards)
        ]
        return dcp.SavePlan(items)

    def lookup_object(self, index: MetadataIndex) -> torch.Tensor:
        return _local_shard(self._entries, index)


class LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, entries: Mapping[str, LocalShards]) -> None:
        super().__init__(flatten_state_dict=False)
        self._entries = entries

    def create_local_plan(self) -> dcp.LoadPlan:
        assert self.metadata is not None
        saved: Any = self.metadata.state_dict_metadata
        return dcp.LoadPlan(
            [
                item
                for name, shards in self._entries.items()
                for item in create_read_items_for_chunk_list(name, saved[name], _chunks(shards))
            ]
        )

    def lookup_tensor(self, index: MetadataIndex) -> torch.Tensor:
        return _local_shard(self._entries, index)
