"""The sharded collection on CUDA and NCCL, with up to two devices."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torchrec.distributed import TrainPipelineSparseDist

import recplug
from tests.embedding.cases import TABLES, mixed
from tests.embedding.models import Batch, Model, dense_optimizer
from tests.embedding.twins import T, collection, make_batch, train_beside_twin
from tests.ranks import on_ranks

pytestmark = pytest.mark.gpu


def on_gpus(function, *args):
    return on_ranks(gpus(), function, *args, backend="nccl")


def gpus():
    return min(torch.cuda.device_count(), 2)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("optimizer", ["sgd", "rowwise_adagrad"])
def test_parity(weighted, optimizer):
    on_gpus(train_beside_twin, replace(mixed(gpus(), optimizer={"name": optimizer, "lr": 0.1}), weighted=weighted))


def _v2_beside_v1():
    tables = [T("narrow", dim=32, rows=1000), T("tail", dim=160, rows=1000)]
    results = []
    for setting in ("auto", "never"):
        config = {"subwarp": setting, "tables": {"*": {"sharding": "table_wise", "pooling_factor": 20}}}
        model = recplug.shard(collection(tables), config)
        assert all(tbe.module.is_experimental == (setting == "auto") for tbe in model.module.tbes)
        results.append(model(make_batch(tables, 64, dist.get_rank(), longest=40).to(model.device)).values())
    torch.testing.assert_close(*results)


def test_v2_equals_v1():
    on_gpus(_v2_beside_v1)


def _streams_and_syncs():
    config = mixed(dist.get_world_size(), comm={"forward": "mx4", "backward": "bf16"}, optimizer={"lr": 0}).config
    model = recplug.shard(Model(TABLES), config)
    batches = [Batch(make_batch(TABLES, 512, 10 * step + dist.get_rank())) for step in range(6)]
    expected = []
    for step, batch in enumerate(batches):
        sparse = model.module.sparse
        ctx = sparse.create_context()
        looked_up = sparse.compute(ctx, sparse.input_dist(ctx, batch.features.to(model.device)).wait().wait())
        torch.cuda.set_sync_debug_mode("error" if step else "default")  # the first step compiles
        try:
            expected.append(sparse.output_dist(ctx, looked_up).wait().values())
        finally:
            torch.cuda.set_sync_debug_mode("default")
    pipeline, stream = TrainPipelineSparseDist(model, dense_optimizer(model, lr=0), model.device), iter(batches)
    for values in expected:
        assert torch.equal(pipeline.progress(stream), values)


def test_the_exchange_does_not_sync_and_a_pipeline_agrees():
    on_gpus(_streams_and_syncs)
