"""torch.distributed.checkpoint's planners for pieces."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from recplug.checkpoint.pieces import Pieces


def _chunks(pieces: Pieces) -> list[dcp.ChunkStorageMetadata]:
    return [dcp.ChunkStorageMetadata(torch.Size(offsets), piece.size()) for offsets, piece in pieces.local.items()]


def _piece(entries: Mapping[str, Pieces], index: MetadataIndex) -> torch.Tensor:
    return entries[index.fqn].local[tuple(index.offset or ())]


class Writer(dcp.DefaultSavePlanner):
    def __init__(self, entries: Mapping[str, Pieces]) -> None:
        super().__init__(flatten_state_dict=False, dedup_save_to_lowest_rank=True)
        self._entries = entries

    def create_local_plan(self) -> dcp.SavePlan:
        items = [
            dcp.WriteItem(
                MetadataIndex(name, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, TensorProperties(dtype=pieces.dtype), torch.Size(pieces.shape)),
            )
            for name, pieces in self._entries.items()
            for chunk in _chunks(pieces)
        ]
        return dcp.SavePlan(items)

    def lookup_object(self, index: MetadataIndex) -> torch.Tensor:
        return _piece(self._entries, index)


class Reader(dcp.DefaultLoadPlanner):
    def __init__(self, entries: Mapping[str, Pieces]) -> None:
        super().__init__(flatten_state_dict=False)
        self._entries = entries

    def create_local_plan(self) -> dcp.LoadPlan:
        assert self.metadata is not None
        saved: Any = self.metadata.state_dict_metadata
        return dcp.LoadPlan(
            [
                item
                for name, pieces in self._entries.items()
                for item in create_read_items_for_chunk_list(name, saved[name], _chunks(pieces))
            ]
        )

    def lookup_tensor(self, index: MetadataIndex) -> torch.Tensor:
        return _piece(self._entries, index)
