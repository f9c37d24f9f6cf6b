"""The sharded collection inside TorchRec: pipelines, optimizers, plans and state dicts."""

import copy
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import DataType, EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder, ShardedEmbeddingBagCollection
from torchrec.modules.pec_embedding_modules import PECEmbeddingCollection

import recplug
from tests.embedding.cases import TABLES, mixed
from tests.embedding.models import Batch, Model, dense_optimizer
from tests.embedding.twins import Twin, assert_same_state, assert_same_weights, collection, local_parts, make_batch
from tests.ranks import on_ranks

MX4 = {"forward": "mx4", "backward": "mx4"}


def _batches(count=4):
    rank = dist.get_rank()
    return [Batch(make_batch(TABLES, 2 + rank + step, 10 * step + rank)) for step in range(count)]


def _three_ways_to_run():
    config = mixed(dist.get_world_size(), comm=MX4).config
    plain, staged, piped = (recplug.shard(Model(TABLES), config) for _ in range(3))
    optimizer = dense_optimizer(plain)
    pipeline = TrainPipelineSparseDist(piped, dense_optimizer(piped), torch.device("cpu"))
    batches = _batches()

    sparse = staged.module.sparse
    ctx = sparse.create_context()
    looked_up = sparse.compute(ctx, sparse.input_dist(ctx, batches[0].features).wait().wait())
    assert torch.equal(sparse.output_dist(ctx, looked_up).wait().values(), staged(batches[0])[1])

    stream = iter(batches)
    for batch in batches:
        optimizer.zero_grad()
        loss, values = plain(batch)
        loss.backward()
        optimizer.step()
        assert torch.equal(pipeline.progress(stream), values)
    assert piped.module.sparse.is_pipelined
    assert_same_state(piped.state_dict(), plain.state_dict(), rtol=0, atol=0)
    stats = recplug.wire_stats(piped)
    assert stats == recplug.wire_stats(plain)
    return stats


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_forward_output_dist_and_pipeline_share_the_exchange(world_size):
    stats = on_ranks(world_size, _three_ways_to_run)[0]
    assert (0 < stats.wire_bytes < stats.fp32_wire_bytes / 5) == (world_size > 1)


def _state_dict_is_stock():
    config = mixed(dist.get_world_size(), optimizer={"name": "rowwise_adagrad"}).config
    ours = recplug.shard(Model(TABLES), config)
    assert isinstance(ours.module.sparse, ShardedEmbeddingBagCollection)
    stock = DistributedModelParallel(
        Model(TABLES, seed=1), plan=copy.deepcopy(ours.plan), sharders=[EmbeddingBagCollectionSharder()]
    )
    state = ours.state_dict()  # taken before the step, so it shows the step only if it aliases the weights
    # Even seeds give int64 ids: stock TorchRec aborts when ranks differ in that.
    first, second = (Batch(make_batch(TABLES, 4, seed + 2 * dist.get_rank())) for seed in (0, 10))
    ours(first)[0].backward()
    stock.load_state_dict(copy.copy(state))
    assert_same_state(stock.state_dict(), ours.state_dict(), rtol=0, atol=0)

    expected = stock.module.sparse(second.features).wait().to_dict()
    fresh = recplug.shard(Model(TABLES, seed=2), config)
    fresh.load_state_dict(stock.state_dict())
    for model in (ours, fresh):
        torch.testing.assert_close(model.module.sparse(second.features).wait().to_dict(), expected)


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_state_dict_is_stock_and_live(world_size):
    on_ranks(world_size, _state_dict_is_stock)


def _optimizer_from(source):
    case = mixed(2, optimizer={"name": "adagrad", "lr": 0.5})
    module = collection(TABLES)
    twin = Twin(module, case)
    config, fused_params = {"tables": case.config["tables"]}, None
    if source == "fused_params":
        fused_params = {"optimizer": EmbOptimType.EXACT_ADAGRAD, "learning_rate": 0.5}
    elif source == "in_backward":
        _apply_optimizer_in_backward(torch.optim.Adagrad, module.parameters(), {"lr": 0.5, "eps": 1e-8})
    elif source == "config_over_in_backward":
        _apply_optimizer_in_backward(torch.optim.Adagrad, module.parameters(), {"lr": 9.0, "eps": 9.0})
        config = case.config
    else:
        config["optimizer"] = {"name": "adagrad", "lr": 1.0}
    sharder = recplug.RecplugSharder(config, fused_params)
    model = DistributedModelParallel(module, plan=recplug.plan(module, config), sharders=[sharder])
    if source == "scheduler":
        for group in model.fused_optimizer.param_groups:
            group["lr"] /= 2
        model.fused_optimizer.step()
    careless = torch.optim.SGD(model.parameters(), lr=1.0)  # it must find nothing to step again
    batch = make_batch(TABLES, 6, seed=0)
    model(batch).values().square().sum().backward()
    careless.step()
    twin(batch)[1].square().sum().backward()
    twin.step(model.plan.plan[""])
    assert_same_weights(model.state_dict(), twin.module.state_dict(), rtol=1e-4, atol=1e-4)
    return sorted(model.fused_optimizer.state_dict()["state"]["embedding_bags.copied.weight"])


@pytest.mark.parametrize("source", ["fused_params", "in_backward", "config_over_in_backward", "scheduler"])
def test_every_table_steps_once(source):
    assert on_ranks(2, _optimizer_from, source) == [["copied.momentum1"]] * 2


def _step_prioritized_collection():
    tables = EmbeddingCollection([EmbeddingConfig(name="t", num_embeddings=4, embedding_dim=4, feature_names=["t"])])
    torch.nn.init.ones_(tables.embeddings["t"].weight)
    config = {"optimizer": {"lr": 0.5}, "tables": {"t": {"sharding": "row_wise"}}}
    model = recplug.shard(PECEmbeddingCollection(tables), config)
    model(KeyedJaggedTensor(["t"], torch.tensor([0, 3]), lengths=torch.tensor([2])))["t"].values().sum().backward()
    (weight,) = model.state_dict().values()
    return weight.local_tensor()[:, 0].tolist()


def test_a_prioritized_collection_gets_the_optimizer():
    """TorchRec 1.9 has a default sharder for this wrapper. Under 1.8, recplug shards the collection inside it."""
    assert on_ranks(2, _step_prioritized_collection) == [[0.5, 1], [1, 0.5]]


def _replicas(device):
    model = recplug.shard(Model(TABLES, device=device, seed=dist.get_rank()), mixed(2).config)
    model(_batches(1)[0])[0].backward()
    return model.module.sparse.embedding_bags["copied"].weight.detach().clone()


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_replicas_agree_though_ranks_have_their_own_seeds(device):
    first, second = on_ranks(2, _replicas, torch.device(device))
    assert torch.equal(first, second) and 0 < first.abs().max() < 1


def _half_precision(data_type, output_dtype):
    module = collection(TABLES, data_type=data_type)
    twin = Twin(module, mixed(2))
    twin.module.float()
    sharder = recplug.RecplugSharder(mixed(2).config, {"output_dtype": output_dtype, "learning_rate": 0.1})
    model = DistributedModelParallel(module, plan=recplug.plan(module, mixed(2).config), sharders=[sharder])
    batch = make_batch(TABLES, 6, seed=0)
    values, (_, expected) = model(batch).values(), twin(batch)
    assert values.dtype == output_dtype.as_dtype()
    torch.testing.assert_close(values.float(), expected, rtol=1e-2, atol=1e-2)
    values.sum().backward()
    (10 * expected.sum()).backward()
    twin.step(model.plan.plan[""])
    assert_same_weights(model.state_dict(), twin.module.state_dict(), rtol=1e-2, atol=1e-2, check_dtype=False)


@pytest.mark.parametrize(
    ("data_type", "output_dtype"),
    [(DataType.FP16, SparseType.FP32), (DataType.FP32, SparseType.FP16), (DataType.FP16, SparseType.FP16)],
)
def test_half_precision_weights_and_outputs(data_type, output_dtype):
    on_ranks(2, _half_precision, data_type, output_dtype)


def _kept_outputs():
    """Outputs this large come from a pool."""
    tables = TABLES[-1:]
    module = collection(tables)
    twin = copy.deepcopy(module)
    model = recplug.shard(module, {"optimizer": {"lr": 0}, "tables": {"*": {"sharding": "table_wise", "rank": 0}}})
    batches = [make_batch(tables, 2048, seed) for seed in range(8)]
    kept = []
    for batch in batches:
        values = model(batch).values()
        values.mul_(2).sum().backward()
        kept.append(values.detach()[::100])
    for view, batch in zip(kept, batches, strict=True):
        torch.testing.assert_close(view, 2 * twin(batch).values()[::100])


def test_an_output_can_be_changed_in_place_and_kept():
    on_ranks(2, _kept_outputs)


def _changed_tables(frozen):
    module = collection(TABLES)
    before = copy.deepcopy(module.state_dict())
    for name in frozen:
        module.embedding_bags[name].requires_grad_(False)
    model = recplug.shard(module, mixed(1, optimizer={"name": "adagrad"}).config)
    batch = make_batch(TABLES, 6, seed=0)
    with torch.inference_mode():
        inferred = model(batch).values()
    values = model(batch).values()
    assert torch.equal(values, inferred)
    values.sum().backward()
    return {
        key.split(".")[1]
        for key, tensor in model.state_dict().items()
        if any(not torch.equal(part, before[key][place]) for part, place in local_parts(tensor))
    }


@pytest.mark.parametrize("frozen", [{"wide", "copied", "first"}, {table.name for table in TABLES}])
def test_frozen_tables_stay_and_inference_mode_works(frozen):
    assert on_ranks(1, _changed_tables, frozen) == [{table.name for table in TABLES} - frozen]


def _is_freed():
    model = recplug.shard(collection(TABLES), mixed(1).config)
    model(make_batch(TABLES, 6, seed=0)).values().sum().backward()
    tables = [weakref.ref(parameter) for tbe in model.module.tbes for parameter in tbe.module.parameters()]
    del model
    gc.collect()
    return [table() is None for table in tables]


def test_a_dropped_model_frees_its_tables():
    (freed,) = on_ranks(1, _is_freed)
    assert freed and all(freed)
