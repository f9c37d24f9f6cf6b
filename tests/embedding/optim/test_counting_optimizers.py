"""Optimizers that count their steps: Adam, and those of FBGEMM that decay a row by the steps since its last one."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec import DataType
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder

import recplug
from recplug.embedding.optim.arguments import RMSPROP
from tests.embedding.twins import T, assert_same_weights, collection, make_batch
from tests.ranks import logged_warnings, on_ranks

TABLES = T("a", rows=60), T("b", rows=40)
PARAMS = {
    "counter": {
        "optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        "weight_decay": 0.5,
        "weight_decay_mode": fbgemm.WeightDecayMode.COUNTER,
        "counter_based_regularization": fbgemm.CounterBasedRegularizationDefinition(
            counter_weight_decay_mode=fbgemm.CounterWeightDecayMode.ADAGRADW, counter_halflife=2
        ),
    }
}
for rmsprop in RMSPROP:
    PARAMS["rmsprop"] = {"optimizer": rmsprop, "ar_alpha": 0.2, "ema_beta": 0.9, "min_shrinkage": 0.2}


def build(name, sharding, stock=False):
    module = torch.nn.Sequential(collection(TABLES, data_type=DataType.FP16))
    config = {"tables": {"*": {"sharding": sharding}}, "output_order": ["a", "b"]}
    params = PARAMS[name] | {"learning_rate": 0.1, "stochastic_rounding": False}  # which stock lacks on CPU
    if not stock:
        return recplug.shard(module, config, fused_params=params)
    plan, sharder = recplug.plan(module, config), EmbeddingBagCollectionSharder(params)
    return DistributedModelParallel(module, plan=plan, sharders=[sharder])


def train(model, steps):
    for step in steps:
        batch = make_batch(TABLES, 6, step)
        pooled = model(batch.permute([batch.keys().index(key) for key in "ab"]))  # stock needs one order
        (pooled["a"].sum() + pooled["b"].square().sum()).backward()
    return recplug.full_state_dict(model)


def state_of(model):
    return {"model": model.state_dict(), "optimizer": model.fused_optimizer.state_dict()}


def _resumed(name, sharding, way, folder):
    saved, new = build(name, sharding, stock=way == "from stock"), build(name, sharding)
    with logged_warnings() as said:
        train(saved, range(4))
    assert not said
    if way != "from stock":  # which would count this as a step
        with torch.no_grad():
            saved(make_batch(TABLES, 6, 9)).values()
    if way == "checkpoint":
        recplug.save_checkpoint(folder, saved)
        recplug.load_checkpoint(folder, new)
    elif way == "from stock":
        dcp.save(state_of(saved), checkpoint_id=folder)
        recplug.load_checkpoint(folder, new)
    else:
        new.load_state_dict(saved.state_dict())
        new.fused_optimizer.load_state_dict(saved.fused_optimizer.state_dict())
    torch.testing.assert_close(train(new, range(4, 8)), train(saved, range(4, 8)), rtol=0, atol=0)


@pytest.mark.parametrize("name", PARAMS)
@pytest.mark.parametrize(
    ("sharding", "way"),
    [
        ("row_wise", "checkpoint"),
        ("data_parallel", "checkpoint"),
        ("table_wise", "state dict"),
        ("row_wise", "from stock"),
    ],
)
def test_a_resumed_run_equals_the_unbroken_one(name, sharding, way, tmp_path):
    on_ranks(2, _resumed, name, sharding, way, tmp_path)


def _adam(entry):
    return recplug.shard(collection(TABLES), {"optimizer": {"name": "adam", "lr": 0.1}, "tables": {"*": entry}})


def _adam_step(model):
    """The same rows at every step, so that a sparse Adam steps like torch's."""
    model(make_batch(TABLES, 9, 0)).values().sin().sum().backward()


def _unfrozen_later(folder, entry):
    model, twin = _adam(entry), collection(TABLES)
    adam = torch.optim.Adam(twin.parameters(), lr=0.1)
    for step in range(5):
        if step == 3:
            recplug.save_checkpoint(folder, model)
            recplug.load_checkpoint(folder, model := _adam({"sharding": "table_wise", "rank": 1}))
        for each in (model.module, twin):
            each.embedding_bags["a"].requires_grad_(step >= 2)
        adam.zero_grad()
        _adam_step(model), _adam_step(twin), adam.step()
        assert_same_weights(model.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("sharding", ["row_wise", "data_parallel"])
def test_tables_of_one_tbe_each_count_their_own_steps_also_across_a_resume(sharding, tmp_path):
    on_ranks(2, _unfrozen_later, tmp_path, {"sharding": sharding})


def _state_without_its_count():
    saved, new = (_adam({"sharding": "table_wise", "rank": 1}) for _ in range(2))
    _adam_step(saved)
    new.load_state_dict(saved.state_dict())
    new.fused_optimizer.load_state_dict(saved.fused_optimizer.state_dict())
    with pytest.raises(recplug.ConfigError, match=r"table 'a' .* without the count of steps.*set_optimizer_step"):
        _adam_step(new)
    new.fused_optimizer.set_optimizer_step(1)
    _adam_step(new), _adam_step(saved)
    torch.testing.assert_close(recplug.full_state_dict(new), recplug.full_state_dict(saved), rtol=0, atol=0)


def test_adams_state_does_not_train_without_its_count():
    on_ranks(2, _state_without_its_count)


def _reset(name):
    model = build(name, "table_wise")
    train(model, range(4))
    (optimizer,) = (each for _, each in model.module[0].fused_optimizer.optimizers)
    optimizer.reset_rows(0, torch.arange(60), torch.ones(60, TABLES[0].dim, dtype=torch.float16))
    state = model.fused_optimizer.state_dict()["state"]["0.embedding_bags.a.weight"]
    assert state.pop("a.iter").local_tensor() == 4
    assert len(state) > 1 and not any(each.local_tensor().any() for each in state.values())


@pytest.mark.parametrize("name", PARAMS)
def test_an_eviction_resets_the_rows_state_and_leaves_the_count(name):
    on_ranks(1, _reset, name)
