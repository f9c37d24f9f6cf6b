"""TorchRec's delta tracker, on recplug's collections and on TorchRec's own under the same plan."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torchrec import EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.model_tracker.types import DeltaTrackerConfig, TrackingMode

import recplug
from tests.embedding.twins import T, collection, make_batch
from tests.ranks import on_ranks

TABLES = [T("first", rows=51, features=("x", "y")), T("second", rows=60, features=("z",))]


class Tracked(nn.Module):
    def __init__(self, pooled, tables=TABLES):
        super().__init__()
        configs = [EmbeddingConfig(each.rows, each.dim, each.name, feature_names=each.keys) for each in tables]
        self.sparse = collection(tables) if pooled else EmbeddingCollection(configs)
        self.scale, self.pooled = nn.Parameter(torch.ones(1)), pooled

    def forward(self, batch):
        result = self.sparse(batch)
        return self.scale * sum(each.values().sum() for each in ([result] if self.pooled else result.values()))


def _as_stock(pooled, sharding, mode, dedup):
    config = {"tables": {"*": {"sharding": sharding}}, "dedup": dedup}
    ours = recplug.shard(Tracked(pooled), config)
    sharders = [EmbeddingBagCollectionSharder(), EmbeddingCollectionSharder()]
    stock = DistributedModelParallel(Tracked(pooled), device=torch.device("cpu"), plan=ours.plan, sharders=sharders)
    stock.load_state_dict(ours.state_dict())
    tracking = DeltaTrackerConfig(mode, consumers=["often", "rarely"], auto_compact=True)
    trackers = [model.init_torchrec_delta_tracker(tracking) for model in (ours, stock)]
    seen = 0
    for step in range(4):
        batch = make_batch(TABLES, 12, 20 * step + 2 * dist.get_rank())
        for model in (ours, stock):
            model(KeyedJaggedTensor.from_jt_dict({key: batch[key] for key in "xyz"})).backward()
        for consumer in ["often", "rarely"][: 1 + step % 2]:
            found, expected = (
                {key: vars(rows) for key, rows in each.get_unique(consumer).items()} for each in trackers
            )
            torch.testing.assert_close(found, expected)
            seen += sum(len(rows["ids"]) for rows in found.values())
    return seen


@pytest.mark.parametrize(
    ("pooled", "sharding", "mode", "dedup"),
    [
        (True, "table_wise", TrackingMode.ID_ONLY, True),
        (True, "row_wise", TrackingMode.ID_ONLY, False),
        (True, "column_wise", TrackingMode.ID_ONLY, False),
        (True, "data_parallel", TrackingMode.ID_ONLY, False),
        (False, "row_wise", TrackingMode.EMBEDDING, True),
        (False, "table_wise", TrackingMode.EMBEDDING, False),
        (False, "column_wise", TrackingMode.EMBEDDING, False),
    ],
)
def test_the_tracker_reports_what_it_does_under_stock(pooled, sharding, mode, dedup):
    assert sum(on_ranks(2, _as_stock, pooled, sharding, mode, dedup)) > 50


def _shared_feature():
    tables = [T("first", features=("x",)), T("second", dim=6, features=("x",))]
    model, batch = recplug.shard(Tracked(True, tables)), make_batch(tables, 6, 0)
    tracker = model.init_torchrec_delta_tracker(DeltaTrackerConfig())
    model(batch)
    expected = {f"sparse.embedding_bags.{name}": batch["x"].values().unique() for name in ("first", "second")}
    torch.testing.assert_close(tracker.get_unique_ids(), expected)


def test_each_table_of_a_shared_feature_has_its_ids():
    on_ranks(1, _shared_feature)


def _refused(mode, placement):
    model = recplug.shard(Tracked(True), {"tables": {"*": placement}})
    with pytest.raises(recplug.ConfigError, match="modes for optimizer state"):
        model.init_torchrec_delta_tracker(DeltaTrackerConfig(mode))


@pytest.mark.parametrize("mode", [TrackingMode.MOMENTUM_LAST, TrackingMode.MOMENTUM_DIFF, TrackingMode.ROWWISE_ADAGRAD])
@pytest.mark.parametrize("placement", [{"sharding": "column_wise", "ranks": [1, 1]}, {"sharding": "data_parallel"}])
def test_the_modes_for_optimizer_state_are_refused_on_every_rank(mode, placement):
    on_ranks(2, _refused, mode, placement)


def _two_shards_on_a_rank():
    model = recplug.shard(Tracked(False), {"tables": {"first": {"sharding": "column_wise", "ranks": [1, 1]}}})
    with pytest.raises(recplug.ConfigError, match="'first' has several shards on one rank"):
        model.init_torchrec_delta_tracker(DeltaTrackerConfig(TrackingMode.EMBEDDING))


def test_vectors_are_refused_where_a_rank_has_two_parts_of_each():
    on_ranks(2, _two_shards_on_a_rank)
