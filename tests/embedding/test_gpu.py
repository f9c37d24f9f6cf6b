"""The sharded collection with FBGEMM's CUDA kernels: over NCCL on up to two GPUs, and on two ranks that share one."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    EmbeddingLocation,
    GlobalWeightDecayDefinition,
    SplitTableBatchedEmbeddingBagsCodegen,
    WeightDecayMode,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from torchrec import DataType, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist

import recplug
from recplug.app.doctor import two_ranks
from tests.embedding.cases import TABLES, cases, mixed
from tests.embedding.models import Batch, Model, dense_optimizer
from tests.embedding.twins import (
    Case,
    T,
    assert_same_weights,
    collection,
    gradient_for,
    learned_weights_beside_twin,
    make_batch,
    sequences,
    sequences_beside_twin,
    train_beside_twin,
)
from tests.embedding.wrapped import dynamic, managed, raw_batch, train_processed_beside_twin
from tests.ranks import on_ranks
from tests.serving.searches import every_sharding

pytestmark = pytest.mark.gpu


def gpus():
    return min(torch.cuda.device_count(), 2)


def on_gpus(function, *args):
    return on_ranks(gpus(), function, *args, backend="nccl")


def _on_the_first_gpu(function, *args):
    shard = recplug.shard
    with patch.object(recplug, "shard", lambda module, config: shard(module.cuda(), config)):
        return function(*args)


def sharing_a_gpu(function, *args):
    """NCCL needs a GPU for each rank, and gloo takes CUDA tensors too."""
    return on_ranks(2, _on_the_first_gpu, function, *args, backend="cpu:gloo,cuda:gloo")


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("optimizer", ["sgd", "rowwise_adagrad"])
def test_parity(weighted, optimizer):
    on_gpus(train_beside_twin, replace(mixed(gpus(), optimizer={"name": optimizer, "lr": 0.1}), weighted=weighted))


@pytest.mark.parametrize("sequence", [False, True])
@settings(max_examples=15)
@given(data=st.data())
def test_drawn_plans_on_two_ranks(sequence, data):
    sharing_a_gpu(sequences_beside_twin if sequence else train_beside_twin, data.draw(cases(2, 1, sequence=sequence)))


def test_learned_weights_and_position_weights():
    case = replace(mixed(2, dedup=True), weighted=True)
    sharing_a_gpu(learned_weights_beside_twin, replace(case, config=case.config | {"optimizer": {"lr": 1.0}}), {0})
    sharing_a_gpu(train_processed_beside_twin, case, "collection")


def _managed_steps(pooled, is_dynamic):
    tables, found = [T("a", features=("a", "c")), T("b")], []
    config = {"dedup": True, "optimizer": {"name": "rowwise_adagrad", "lr": 0.1, "eps": 0.01}}
    module = (
        dynamic(tables, "sum" if pooled else "sequence", 2, 2) if is_dynamic else managed(tables, pooled, returns=True)
    )
    model = recplug.shard(module, config)
    for step in range(6):
        result, _ = model(raw_batch(tables, 4, dist.get_rank(), distinct=9).to(model.device))
        values = result.values() if pooled else result["b"].values()
        values.backward(gradient_for(values, dist.get_rank(), step).to(model.device))
        found.append(values.detach().cpu())
    return found


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_managed_tables_equal_the_hosts(pooled, is_dynamic):
    torch.testing.assert_close(
        sharing_a_gpu(_managed_steps, pooled, is_dynamic), on_ranks(2, _managed_steps, pooled, is_dynamic)
    )


OPTIMIZERS = {
    **{
        kind.name: {"optimizer": kind} for kind in map(EmbOptimType, ("exact_adagrad", "adam", "partial_row_wise_adam"))
    },
    **{
        kind.name: {"optimizer": kind, "weight_decay": 0.1}
        for kind in map(EmbOptimType, ("lamb", "partial_row_wise_lamb"))
    },
    **{
        mode.name: {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "weight_decay": 0.1, "weight_decay_mode": mode}
        for mode in (WeightDecayMode.L2, WeightDecayMode.DECOUPLE, WeightDecayMode.DECOUPLE_GLOBAL)
    },
}
OPTIMIZERS["DECOUPLE_GLOBAL"]["global_weight_decay"] = GlobalWeightDecayDefinition()


def _beside_fbgemm(name, sharding, step):
    """One TBE of FBGEMM's, given the batch of all ranks, is what each optimizer has to equal."""
    tables, params = [T("a", rows=9), T("b", rows=30)], OPTIMIZERS[name] | {"learning_rate": 0.1, "eps": 0.01}
    module, ranks = collection(tables).cuda(), dist.get_world_size()
    specs = [(table.rows, table.dim, EmbeddingLocation.DEVICE, ComputeDevice.CUDA) for table in tables]
    tbe = SplitTableBatchedEmbeddingBagsCodegen(specs, **params)
    for weights, own in zip(tbe.split_embedding_weights(), module.parameters(), strict=True):
        weights.copy_(own.detach())
    config = {"tables": {"*": {"sharding": sharding}}, "optimizer": {"step": step}}
    plan, sharders = recplug.plan(module, config), [recplug.RecplugSharder(config, params)]
    model = DistributedModelParallel(module, device=torch.device("cuda", 0), plan=plan, sharders=sharders)
    for count in range(4):
        batches = [make_batch(tables, 5, 10 * count + 2 * rank).to(model.device) for rank in range(ranks)]
        gradients = [gradient_for(torch.empty(5, 16), rank, count).cuda() for rank in range(ranks)]
        model(batches[dist.get_rank()]).values().backward(gradients[dist.get_rank()])
        model.fused_optimizer.step()
        bags = [batch[table.name] for table in tables for batch in batches]
        offsets = torch.nn.functional.pad(torch.cat([each.lengths() for each in bags]).cumsum(0), (1, 0))
        tbe(torch.cat([each.values() for each in bags]), offsets).backward(torch.cat(gradients) / ranks)
    expected = {
        f"embedding_bags.{t.name}.weight": each.cpu()
        for t, each in zip(tables, tbe.split_embedding_weights(), strict=True)
    }
    assert_same_weights(model.state_dict(), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("sharding", "step"), [("table_wise", "backward"), ("row_wise", "manual"), ("data_parallel", "backward")]
)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_equals_fbgemms(name, sharding, step):
    sharing_a_gpu(_beside_fbgemm, name, sharding, step)


@pytest.mark.parametrize("step", ["backward", "manual"])
@pytest.mark.parametrize("kernel", ["fused_uvm", "fused_uvm_caching"])
def test_tables_in_host_memory(kernel, step):
    tables, entry = (T("a", 8, 300), T("padded", 6, 300)), {"sharding": "table_wise", "compute_kernel": kernel}
    optimizer = {"name": "rowwise_adagrad", "lr": 0.1, "eps": 0.01, "max_gradient": 99.0 if step == "manual" else None}
    on_gpus(train_beside_twin, Case(tables, {"tables": {"*": entry}, "optimizer": optimizer}, steps=3))


def _gpu_bytes_of_a_state_dict():
    config = {"tables": {"*": {"sharding": "row_wise", "compute_kernel": "fused_uvm"}}}
    model = recplug.shard(collection([T("t", 6, 2**20)]), config)
    before = torch.cuda.memory_allocated()
    state = model.state_dict()
    assert state["embedding_bags.t.weight"].local_shards()[0].tensor.is_contiguous()
    return torch.cuda.memory_allocated() - before


def test_a_padded_table_in_host_memory_stays_there():
    assert max(on_gpus(_gpu_bytes_of_a_state_dict)) < 2**20


def _resumes(folder, first, second, asynchronous):
    tables = [T("a", 8, 300), T("padded", 6, 40)]

    def started(entry, seed):
        config = {"tables": {"*": entry}, "optimizer": {"name": "adam", "lr": 0.1, "eps": 0.01}}
        model = recplug.shard(Model(tables, seed=seed), config)
        return model, dense_optimizer(model, torch.optim.Adam)

    def train(model, optimizer, steps):
        for step in steps:
            loss, values = model(Batch(make_batch(tables, 9, 10 * step + dist.get_rank())).to(model.device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return values

    train(*(unbroken := started(first, 0)), range(3))
    saving = recplug.save_checkpoint(folder, *unbroken, asynchronous=asynchronous)
    expected = train(*unbroken, range(3, 6))
    assert saving is None or saving.result() is None
    recplug.load_checkpoint(folder, *(resumed := started(second, 1)))
    torch.testing.assert_close(train(*resumed, range(3, 6)), expected, rtol=1e-4, atol=1e-5)


CACHED = {"sharding": "table_wise", "compute_kernel": "fused_uvm_caching"}
RESUMES = [({"sharding": "row_wise"}, {"sharding": "data_parallel"}), (CACHED, {"sharding": "row_wise"}), ({}, CACHED)]


@pytest.mark.parametrize(("run", "asynchronous"), [(on_gpus, True), (sharing_a_gpu, False)])
@pytest.mark.parametrize(("first", "second"), RESUMES)
def test_a_checkpoint_resumes_under_another_plan(tmp_path, run, asynchronous, first, second):
    run(_resumes, tmp_path, first, second, asynchronous)


def _fp16_replicas():
    module = collection([T("t", rows=1, dim=256)], data_type=DataType.FP16)
    torch.nn.init.constant_(module.embedding_bags["t"].weight, 0.5)
    model = recplug.shard(module, {"tables": {"t": {"sharding": "data_parallel"}}, "optimizer": {"lr": 1e-4}})
    batch = KeyedJaggedTensor(["t"], torch.tensor([0]), lengths=torch.tensor([1])).to(model.device)
    for _ in range(100):
        model(batch).values().sum().backward()
    return model.state_dict()["embedding_bags.t.weight"].float().cpu()


def test_small_steps_of_fp16_replicas_add_up_alike():
    first, second = sharing_a_gpu(_fp16_replicas)
    assert torch.equal(first, second) and first.mean().item() == pytest.approx(0.49, abs=1e-3)


def _scaled_step(enabled):
    model = recplug.shard(Model(TABLES), mixed(dist.get_world_size(), optimizer={"lr": 0.1}).config)
    optimizer, scaler = dense_optimizer(model), torch.amp.GradScaler(enabled=enabled)
    for step in range(2):
        optimizer.zero_grad()
        scaler.scale(model(Batch(make_batch(TABLES, 4, step)).to(model.device))[0]).backward()
        scaler.step(optimizer)
        scaler.update()
    return recplug.full_state_dict(model)


def test_a_grad_scaler_changes_no_step():
    torch.testing.assert_close(on_gpus(_scaled_step, True)[0], on_gpus(_scaled_step, False)[0])


def test_the_doctors_check(tmp_path):
    on_gpus(two_ranks._compare, tmp_path)


def _many_ids_of_many_features():
    """Their product passes 2**32. All ids but the last feature's read row 0 of another table."""
    features, count = [f"f{index}" for index in range(1023)], 2**22 + 2**16
    module = sequences([T("a", 4, 2, tuple(features)), T("b", 4, count)])
    torch.nn.init.zeros_(module.embeddings["b"].weight)
    model = recplug.shard(module, {"tables": {"*": {"sharding": "table_wise", "rank": 0}}, "optimizer": {"lr": 1.0}})
    lengths = torch.tensor([0] * 1023 + [count], dtype=torch.int32)
    rows = model(KeyedJaggedTensor([*features, "b"], torch.arange(count), lengths=lengths).to(model.device))[
        "b"
    ].values()
    rows.backward(gradient := torch.arange(count, device=model.device).float()[:, None].repeat(1, 4))
    assert torch.equal(model.module.embeddings["b"].weight.detach(), -gradient)


def test_ids_times_features_may_pass_32_bits():
    on_ranks(1, _many_ids_of_many_features, backend="nccl")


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


def test_top_k_equals_a_sort_of_the_whole_table():
    on_gpus(every_sharding, True)
