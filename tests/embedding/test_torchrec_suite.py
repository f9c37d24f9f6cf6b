"""TorchRec's own test of a sharded model against an unsharded one, run with recplug's sharders."""

import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec import EmbeddingBagConfig, PoolingType
from torchrec.distributed.planner import ParameterConstraints

import recplug
from tests.ranks import on_ranks


def _torchrecs_test(sharding, batches, pooling):
    # The wheel leaves out this module, which the test imports for 2D sharding only.
    with mock.patch.dict(sys.modules, {"torchrec.distributed.tests.test_sequence_model": mock.Mock()}):
        from torchrec.distributed.test_utils import test_model, test_sharding

    def tables(prefix, count, **options):
        names = [f"{prefix}{index}" for index in range(count)]
        return [
            EmbeddingBagConfig(10 * (index + 1), 8 * (index + 2), f"{name}_table", feature_names=[name], **options)
            for index, name in enumerate(names)
        ]

    plain, weighted = (
        tables("feature", 4, pooling=pooling),
        tables("weighted", 2 * (batches != "per_feature")),
    )  # it makes no weights for those
    sharder = recplug.RecplugSharder(fused_params={"learning_rate": 0.1})
    kernel = "dense" if sharding == "data_parallel" else "fused"
    constraint = ParameterConstraints([sharding], [kernel], min_partition=8)
    with mock.patch.object(sharder, "shard", wraps=sharder.shard) as shard:
        test_sharding.sharding_single_rank_test_single_process(
            dist.group.WORLD,
            torch.device("cpu"),
            dist.get_rank(),
            dist.get_world_size(),
            test_model.TestSparseNN,
            {},
            plain,
            [sharder],
            EmbOptimType.EXACT_SGD,
            weighted_tables=weighted or None,
            constraints={table.name: constraint for table in plain + weighted},
            local_size=dist.get_world_size(),
            variable_batch_size=batches == "uneven",
            variable_batch_per_feature=batches == "per_feature",
            global_constant_batch=batches == "per_feature",
            random_seed=0,
        )
    return shard.call_count


@pytest.mark.parametrize(
    "sharding", ["table_wise", "column_wise", "row_wise", "table_row_wise", "table_column_wise", "data_parallel"]
)
@pytest.mark.parametrize(
    ("batches", "pooling"), [("even", PoolingType.SUM), ("uneven", PoolingType.MEAN), ("per_feature", PoolingType.SUM)]
)
def test_sharding_single_rank_test_single_process(sharding, batches, pooling):
    assert on_ranks(2, _torchrecs_test, sharding, batches, pooling) == 2 * [1 if batches == "per_feature" else 2]
