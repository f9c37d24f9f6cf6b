"""Gives TorchRec's delta tracker the rows that each lookup has read, as TorchRec's own collections do."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NoReturn

import torch
from torch import nn
from torchrec import KeyedJaggedTensor
from torchrec.distributed.model_tracker.model_delta_tracker import ModelDeltaTrackerTrec

from recplug.embedding.lookup.tbe import Tbe, TbeInput
from recplug.embedding.tables import TableSpec
from recplug.errors import ConfigError
from recplug.utils import compat


class TrackerFeed:
    """Calls a collection's post-lookup function once for each feature of each shard.

    The function gets the shard's own row numbers, each as a bag of its own. Dedup may have removed repeats.
    """

    def __init__(self, record: Callable[..., None], tables: Sequence[TableSpec]) -> None:
        self._record, self._needs_rows = record, False
        self._keys = {table.name: list(table.features) for table in tables}
        tracker: Any = getattr(record, "__self__", None)
        if not isinstance(tracker, ModelDeltaTrackerTrec):
            return
        self._needs_rows = compat.tracking_mode(tracker) == "EMBEDDING"
        readers = Counter(feature for features in tracker.fqn_to_feature_names().values() for feature in features)
        for table in tables:
            if self._needs_rows and len({shard.rank for shard in table.shards}) < len(table.shards):
                raise ConfigError(
                    f"table {table.name!r} has several shards on one rank, and TrackingMode.EMBEDDING keeps one "
                    "vector for an id; give each shard a rank of its own, or use TrackingMode.ID_ONLY"
                )
            # The tracker would put all ids of a feature that several tables read under the first of them.
            for index, feature in enumerate(table.features):
                if readers[feature] > 1 and table.name in tracker.table_to_fqn:
                    self._keys[table.name][index] = key = f"{feature}@{table.name}"
                    tracker.feature_to_fqn[key] = tracker.table_to_fqn[table.name]

    def record(self, collection: nn.Module, tbe: Tbe, bags: TbeInput, output: torch.Tensor) -> None:
        """`output` is the TBE's. Only a sequence's has a row for each id, which the function then gets too."""
        features = [
            (key, shard.width)
            for table, shard in zip(tbe.tables, tbe.shards, strict=True)
            for key in self._keys[table.name]
        ]
        end = 0
        for (key, width), count in zip(features, bags.id_counts.tolist(), strict=True):
            own, end = slice(end, end + count), end + count
            if count or not self._needs_rows:  # the tracker divides by the number of ids
                ids = bags.ids[own].to(torch.int64, copy=True)
                rows = output.detach()[:0] if tbe.pooled else output.detach()[own, :width]
                batch = KeyedJaggedTensor([key], ids, lengths=torch.ones_like(ids), length_per_key=[count])
                self._record(batch, rows.clone(memory_format=torch.contiguous_format), collection, None)


@cache
def refuse_state_trackers() -> None:
    """The tracker itself has to ask, since in those modes it calls nothing on a rank that has no shard."""

    def check(tracker: ModelDeltaTrackerTrec) -> None:
        is_ours = any(hasattr(each, "tracker_feed") for each in tracker.get_tracked_modules().values())
        if is_ours and compat.tracking_mode(tracker) not in ("ID_ONLY", "EMBEDDING"):
            raise ConfigError(
                "the delta tracker's modes for optimizer state take a TBE to hold one table, with FBGEMM's own state, "
                "and recplug's TBEs need not; use TrackingMode.ID_ONLY or TrackingMode.EMBEDDING"
            )

    compat.check_delta_trackers(ModelDeltaTrackerTrec, check)


def refuse_raw_id_tracker(record: Callable[..., None]) -> NoReturn:
    raise ConfigError(
        "recplug remaps ids outside TorchRec's ManagedCollisionCollection, so a RawIdTracker would see none; use the "
        "delta tracker for rows, or recplug.publish with recplug.DynamicIds for raw ids"
    )
