"""What recplug asks of FBGEMM's TBEs, where only their CUDA form would show a fault. See cuda_tbe.py."""

import logging
from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    CounterBasedRegularizationDefinition,
    GlobalWeightDecayDefinition,
    WeightDecayMode,
)
from torchrec import DataType, EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor

import recplug
from recplug.embedding.lookup import tbe as lookup
from recplug.embedding.optim.arguments import KINDS, RMSPROP, ROWWISE
from tests import cuda_tbe
from tests.as_device import DEVICE, as_device
from tests.embedding.twins import (
    Case,
    T,
    assert_same_weights,
    collection,
    gradient_for,
    learned_weights_beside_twin,
    local_parts,
    make_batch,
    sequences,
    sequences_beside_twin,
    train_beside_twin,
)
from tests.ranks import on_ranks

REPLICATED = {"tables": {"t": {"sharding": "data_parallel"}}, "backward_kernel": "fbgemm"}
CACHED = {"sharding": "table_wise", "compute_kernel": "fused_uvm_caching"}


def one_bag(*ids):
    return KeyedJaggedTensor(["t"], torch.tensor(ids, dtype=torch.int64), lengths=torch.tensor([len(ids)]))


def _rows_stepped(rows):
    model = recplug.shard(collection([T("t", rows=rows)]), REPLICATED)
    values = model(one_bag(3, 7 + dist.get_rank())).values()
    (tbe,) = model.module.tbes
    with mock.patch.object(tbe.module, "forward", wraps=tbe.module.forward) as lookup:
        values.sum().backward()
    return [call.args[0].tolist() for call in lookup.call_args_list]


@pytest.mark.parametrize("rows", [20, 20_000])
def test_a_replica_steps_no_unread_row(rows):
    """LAMB divides by the norm of a row's update, which is 0 for a row that has never been read."""
    assert on_ranks(2, _rows_stepped, rows) == [[[3, 7, 8]]] * 2


def _rounds_stochastically(frozen):
    module = collection([T("t"), T("sharded")], data_type=DataType.FP16).requires_grad_(not frozen)
    config = {"tables": {"t": {"sharding": "data_parallel"}, "sharded": {"sharding": "row_wise"}}}
    model = recplug.shard(module, config | {"optimizer": {"name": "adagrad"}}).requires_grad_()
    return {tbe.tables[0].name: tbe.module.optimizer_args.stochastic_rounding for tbe in model.module.tbes}


@pytest.mark.parametrize("frozen", [False, True])
def test_replicas_are_not_rounded_by_fbgemms_generator(frozen):
    assert on_ranks(2, _rounds_stochastically, frozen) == [{"t": False, "sharded": True}] * 2


@as_device("torch")
def _prefetches_and_lookups():
    module = EmbeddingCollection([EmbeddingConfig(name="t", num_embeddings=20, embedding_dim=8)])
    config = {"tables": {"t": CACHED | {"sharding": "row_wise"}}}
    sharded = recplug.shard(module, config, fused_params={"prefetch_pipeline": True}).module
    (tbe,) = sharded.tbes
    with (
        mock.patch.object(tbe.module, "prefetch") as prefetch,
        mock.patch.object(tbe.module, "forward", wraps=tbe.module.forward) as lookup,
    ):
        for ids in ([1], [], [15], [2, 16]):
            ctx = sharded.create_context()
            received = sharded.input_dist(ctx, one_bag(*ids).to(DEVICE)).wait().wait()
            sharded.prefetch(received)
            sharded.compute(ctx, received)
    return [[call.args[0].tolist() for call in calls.call_args_list] for calls in (prefetch, lookup)]


def test_a_sequence_tbe_prefetches_only_what_it_looks_up():
    """FBGEMM queues the cache slots of each prefetch, and each forward takes the oldest."""
    assert on_ranks(2, _prefetches_and_lookups) == [[[[1, 1], [2, 2]]] * 2, [[[5, 5], [6, 6]]] * 2]


def _on_device(function, *args):
    with as_device("torch"):
        return function(*args)


def _step(model, tables, count):
    rank = dist.get_rank()
    values = model(make_batch(tables, 4, 10 * count + 2 * rank).to(DEVICE)).values()
    values.backward(gradient_for(values, rank, count).to(DEVICE))


DECAYS = {"optimizer": ROWWISE, "weight_decay": 0.5}
GLOBAL_DECAY = DECAYS | {
    "weight_decay_mode": WeightDecayMode.DECOUPLE_GLOBAL,
    "global_weight_decay": GlobalWeightDecayDefinition(),
}
OPTIMIZERS = {
    **{name: {"optimizer": kind} for name, kind in KINDS.items() if kind != EmbOptimType.LARS_SGD},
    **{kind.name.lower(): {"optimizer": kind} for kind in RMSPROP},
    "global decay": GLOBAL_DECAY,
    "counter": DECAYS
    | {
        "weight_decay_mode": WeightDecayMode.COUNTER,
        "counter_based_regularization": CounterBasedRegularizationDefinition(),
    },
}
# Those that keep whole rows, on which a row-wise optimizer's step depends.
PLACES = [
    {"sharding": "row_wise"},
    {"sharding": "data_parallel"},
    {"sharding": "table_row_wise", "compute_kernel": "fused_uvm"},
    CACHED | {"optimizer": {"max_gradient": 99.0}},  # which steps by row
]


def _resumed_beside_one_tbe(name, folder):
    """Two steps, a checkpoint, and a third step with each table in another place."""
    params = OPTIMIZERS[name] | {"learning_rate": 0.1, "eps": 0.01}
    places = PLACES[:2] if name in ("counter", "rowwise_rmsprop_ar") else PLACES
    tables = [T(f"t{index}", rows=12) for index in range(len(places))]

    def started(places, seed):
        config = {"tables": {table.name: place for table, place in zip(tables, places, strict=True)}}
        return recplug.shard(collection(tables, seed=seed), config, fused_params=params)

    with as_device("torch"):
        model = started(places, 0)
        for count in range(2):
            _step(model, tables, count)
        recplug.save_checkpoint(folder, model)
        recplug.load_checkpoint(folder, model := started(places[1:] + places[:1], 1))
        _step(model, tables, 2)
        state = model.state_dict()
    with cuda_tbe.cuda_tbes(DEVICE):
        tbe, whole = lookup.fused_tbe([(12, 8)] * len(tables), DEVICE, **params), collection(tables).state_dict()
        for weights, own in zip(tbe.split_embedding_weights(), whole.values(), strict=True):
            weights.copy_(own)
        for count in range(3):
            batches = [make_batch(tables, 4, 10 * count + 2 * rank) for rank in range(2)]
            bags = [batch[table.name] for table in tables for batch in batches]
            offsets = torch.nn.functional.pad(torch.cat([each.lengths() for each in bags]).cumsum(0), (1, 0))
            values = tbe(torch.cat([each.values() for each in bags]), offsets)
            values.backward(torch.cat([gradient_for(values[:4], rank, count) for rank in range(2)]) / 2)
    assert_same_weights(state, dict(zip(whole, tbe.split_embedding_weights(), strict=True)), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_resumes_and_equals_one_tbe(name, tmp_path):
    on_ranks(2, _resumed_beside_one_tbe, name, tmp_path)


def _split_by_columns(folder):
    tables, shardings = [T(name, 12, 40) for name in "abc"], ("column_wise", "grid", "table_column_wise")
    entries = {name: CACHED | {"sharding": each} for name, each in zip("abc", shardings, strict=True)}
    config = {"tables": entries, "optimizer": {"name": "adam", "lr": 0.1}}
    _step(saved := recplug.shard(collection(tables), config), tables, 0)
    recplug.save_checkpoint(folder, saved)
    _step(loaded := recplug.shard(collection(tables, seed=1), config), tables, 1)  # which fills its caches
    recplug.load_checkpoint(folder, loaded)
    for model in (saved, loaded):
        _step(model, tables, 2)
    torch.testing.assert_close(recplug.full_state_dict(loaded), recplug.full_state_dict(saved), rtol=0, atol=0)


def test_cached_column_shards_resume(tmp_path):
    on_ranks(2, _on_device, _split_by_columns, tmp_path)


KERNELS = "fused", "fused_uvm", "fused_uvm_caching"
SIDE_BY_SIDE = Case(
    tuple(T(kernel, rows=40) for kernel in KERNELS),
    {"tables": {kernel: {"sharding": "row_wise", "compute_kernel": kernel} for kernel in KERNELS}},
)


@pytest.mark.parametrize(
    "check",
    [
        (train_beside_twin, SIDE_BY_SIDE),
        (sequences_beside_twin, SIDE_BY_SIDE),
        (learned_weights_beside_twin, replace(SIDE_BY_SIDE, weighted=True), {0}),
    ],
    ids=["pooled", "sequences", "learned weights"],
)
def test_tables_in_both_memories_equal_the_unsharded_module(check):
    on_ranks(2, _on_device, *check)


def _local(model):
    return [part.cpu() for entry in model.state_dict().values() for part, _ in local_parts(entry)]


def _write_into_state_dict(model, tables):
    for entry in model.state_dict().values():
        entry.local_shards()[0].tensor.fill_(1)


def _save_before_backward(model, tables):
    values = model(make_batch(tables, 4, 0).to(DEVICE)).values()
    model.state_dict()
    values.sum().backward()


def _reset(model, tables):
    torch.manual_seed(1)
    model.module.reset_parameters()


BEHIND_THE_CACHE = {
    "a write into the state dict": _write_into_state_dict,
    "a state dict before backward": _save_before_backward,
    "an optimizer's state dict": lambda model, _: (model.module.optimizers[0].state_dict(), model.state_dict()),
    "a load of other keys": lambda model, _: model.load_state_dict({}, strict=False),
    "a reset": _reset,
}


def _disturbed(name, kernel):
    tables = [T("a", rows=9), T("padded", 6, 9)]
    config = {"tables": {"*": CACHED | {"compute_kernel": kernel}}, "optimizer": {"name": "adagrad", "lr": 0.1}}
    _step(model := recplug.shard(collection(tables), config), tables, 0)
    BEHIND_THE_CACHE[name](model, tables)
    _step(model, tables, 1)
    return _local(model)


@pytest.mark.parametrize("name", BEHIND_THE_CACHE)
def test_a_cache_changes_no_result(name):
    found, expected = (on_ranks(1, _on_device, _disturbed, name, kernel) for kernel in ("fused_uvm_caching", "fused"))
    torch.testing.assert_close(found, expected)


def _thawed(frozen):
    config = SIDE_BY_SIDE.config | {"optimizer": {"name": "adam", "lr": 0.1}}
    model = recplug.shard(collection(SIDE_BY_SIDE.tables).requires_grad_(not frozen), config).requires_grad_()
    _step(model, SIDE_BY_SIDE.tables, 0)
    return _local(model)


def test_tables_in_both_memories_can_be_unfrozen():
    torch.testing.assert_close(*(on_ranks(1, _on_device, _thawed, frozen) for frozen in (True, False)))


def _copies_in_host_memory():
    tables = [T(kernel, dim=6) for kernel in KERNELS]
    model = recplug.shard(collection(tables), SIDE_BY_SIDE.config | {"optimizer": {"name": "adagrad"}})
    states = [each for own in model.fused_optimizer.state_dict()["state"].values() for each in own.values()]
    shards = [entry.local_shards()[0].tensor for entry in (*model.state_dict().values(), *states)]
    assert all(each.is_contiguous() for each in shards)
    return [torch.ops.fbgemm.is_uvm_tensor(each) for each in shards]


def test_a_padded_table_in_host_memory_is_copied_there():
    assert on_ranks(1, _on_device, _copies_in_host_memory) == [[False, True, True] * 2]


def _with_prefetch_pipeline():
    tables, config = [T("a"), T("b")], {"tables": {"a": CACHED, "b": {"sharding": "data_parallel"}}}
    models = [recplug.shard(collection(tables), config, fused_params={"prefetch_pipeline": on}) for on in (False, True)]
    for model in models:
        _step(model, tables, 0)
    torch.testing.assert_close(*map(_local, models))
    values = model(batch := make_batch(tables, 4, 0).to(DEVICE)).values()
    with torch.no_grad():
        model(batch)
    with pytest.raises(recplug.ConfigError, match="'a' has prefetch_pipeline"):
        values.sum().backward()


def test_prefetch_pipeline_binds_only_tables_with_a_cache():
    on_ranks(1, _on_device, _with_prefetch_pipeline)


def _evaluated_under_global_decay():
    model = recplug.shard(collection([T("t")]), REPLICATED, fused_params=GLOBAL_DECAY)
    for row in range(3):
        model(one_bag(row).to(DEVICE)).values().sum().backward()
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(one_bag(0).to(DEVICE)).values().cpu(), _local(model)[0][:1])


def test_a_replica_does_not_decay_in_an_evaluation():
    on_ranks(1, _on_device, _evaluated_under_global_decay)


def _counts_in_the_state_dict():
    tables = [T("a"), T("frozen")]
    model = recplug.shard(collection(tables), {"tables": {"*": CACHED}}, fused_params=GLOBAL_DECAY)
    _step(model, tables, 0)
    model.module.embedding_bags["frozen"].requires_grad_(False)
    _step(model, tables, 1)
    state = {name: each for own in model.fused_optimizer.state_dict()["state"].values() for name, each in own.items()}
    return [state[f"{table.name}.iter"].local_shards()[0].tensor.item() for table in tables]


def test_each_table_has_its_count_of_steps_on_the_host():
    assert on_ranks(1, _on_device, _counts_in_the_state_dict) == [[2, 1]]


def _small_fp16_steps():
    module = collection([T("t", rows=1, dim=1024)], data_type=DataType.FP16)
    torch.nn.init.constant_(module.embedding_bags["t"].weight, 0.5)
    model = recplug.shard(module, REPLICATED | {"optimizer": {"lr": 1e-4}})
    model(one_bag(0).to(DEVICE)).values().sum().backward()
    return _local(model)[0].float()


def test_fp16_replicas_take_small_steps_alike():
    first, second = on_ranks(2, _on_device, _small_fp16_steps)
    assert torch.equal(first, second) and first.mean().item() == pytest.approx(0.4999, abs=2e-5)


def _refusals():
    with pytest.raises(recplug.ConfigError, match="DECOUPLE_GLOBAL only for pooled tables"):
        recplug.shard(sequences([T("t")]), fused_params=GLOBAL_DECAY)
    with pytest.raises(recplug.ConfigError, match="a shard of 2052 columns"):
        recplug.shard(collection([T("t", dim=2052)]), REPLICATED)


def test_what_the_cuda_kernels_lack_is_refused():
    on_ranks(1, _on_device, _refusals)


def _many_ids(check, sharding, widened):
    case = Case((T("a", features=("a", "b", "c")),), {"tables": {"a": {"sharding": sharding}}}, steps=1)
    with (
        mock.patch.object(cuda_tbe, "INT32_MAX", 20),
        mock.patch.object(lookup, "INT32_MAX", 20 if widened else 2**31),
        nullcontext() if widened else pytest.raises(AssertionError, match="overflows the ids' type"),
    ):
        _on_device(check, case)


@pytest.mark.parametrize("widened", [False, True])
@pytest.mark.parametrize(
    ("check", "sharding"), [(sequences_beside_twin, "table_wise"), (train_beside_twin, "data_parallel")]
)
def test_ids_times_features_may_pass_int32(check, sharding, widened):
    on_ranks(1, _many_ids, check, sharding, widened)


def _offsets_of_one_long_feature():
    keys = tuple(f"f{index}" for index in range(64))
    model = recplug.shard(sequences([T("t", features=keys)]), REPLICATED | {"dedup": False})
    batch = KeyedJaggedTensor(list(keys), torch.arange(640) % 23, lengths=torch.tensor([0] * 63 + [640]))
    (tbe,) = model.module.tbes
    with mock.patch.object(tbe.module, "forward", wraps=tbe.module.forward) as forward:
        assert torch.equal(model(batch).wait()["f63"].values(), _local(model)[0][batch.values()])
    return len(forward.call_args.args[1])


def test_a_sequence_has_no_more_offsets_than_ids():
    assert on_ranks(1, _offsets_of_one_long_feature) == [641]


def _types_and_log_lines():
    model = recplug.shard(collection([T("t")]), {"tables": {"t": CACHED}})
    invoker = cuda_tbe.invokers.lookup_sgd
    with (
        mock.patch.object(invoker, "invoke", wraps=invoker.invoke) as invoke,
        mock.patch.object(logging, "info") as log,
    ):
        model(one_bag(3).to(DEVICE)).values()
    given = invoke.call_args.args[0]
    return given.indices.dtype, given.offsets.dtype, log.call_count


def test_int32_reaches_the_operator_without_a_log_line():
    assert on_ranks(1, _on_device, _types_and_log_lines) == [(torch.int32, torch.int32, 0)]
