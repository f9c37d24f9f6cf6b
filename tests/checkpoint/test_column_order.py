"""A load gives the model the saved order of pooled columns. The expected orders are those of real stock models."""

import json
import random
import re

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import yaml
from torch import nn
from torchrec import DataType, EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed import sharding_plan as plans
from torchrec.distributed.model_parallel import get_unwrapped_module
from torchrec.distributed.types import ShardingPlan
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.regroup import KTRegroupAsDict
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

import recplug
from recplug.checkpoint import folder as disk
from recplug.checkpoint.column_order import output_orders
from recplug.utils import compat
from tests.ranks import logged_warnings, on_ranks
from tests.release.models import Wrapped, dense_optimizer, output_keys, sharded_wrapped

SGD = {"optimizer": {"name": "sgd", "lr": 0.1}}


def table(name, dim=8, features=None, **options):
    return EmbeddingBagConfig(8, dim, name, feature_names=features or [name], **options)


class Model(nn.Module):
    def __init__(self, *collections, wrapped=True, rates=None):
        super().__init__()
        self.features = list(dict.fromkeys(f for tables in collections for each in tables for f in each.feature_names))
        self.sparse = nn.ModuleList()
        for tables in collections:
            bags = EmbeddingBagCollection(tables, is_weighted=wrapped)
            for name, rate in (rates or {}).items():
                apply_optimizer_in_backward(torch.optim.SGD, bags.embedding_bags[name].parameters(), {"lr": rate})
            processors = PositionWeightedModuleCollection(dict.fromkeys(self.features, 2))
            self.sparse.append(FeatureProcessedEmbeddingBagCollection(bags, processors) if wrapped else bags)

    def forward(self):
        ones = torch.ones(len(self.features), dtype=torch.long)
        return [each(KeyedJaggedTensor(self.features, ones, lengths=ones)) for each in self.sparse]


def stock(model, *placements, per_host=None):
    plan = {
        f"sparse.{index}": plans.construct_module_sharding_plan(
            module, placed, local_size=per_host or dist.get_world_size(), device_type="cpu"
        )
        for index, (module, placed) in enumerate(zip(model.sparse, placements, strict=True))
    }
    return DistributedModelParallel(model, device=torch.device("cpu"), plan=ShardingPlan(plan))


def in_order(names):
    """A plan for 2 ranks, under which stock puts this one table before the others."""
    return {name: plans.table_wise(int(index > 0)) for index, name in enumerate(names)}


@torch.no_grad()
def keys_of(model):
    return [list(result.keys()) for result in model()]


def save_version_1(folder, model, optimizer=None):
    recplug.save_checkpoint(folder, model, optimizer)
    if dist.get_rank() == 0:
        manifest = disk.read_manifest(folder)
        del manifest["output_orders"]
        (folder / disk.MANIFEST).write_bytes(disk.manifest_bytes(manifest | {"format_version": 1}))
    dist.barrier()


def load(folder, model, **options):
    """The refusal, or an empty string."""
    before = recplug.full_state_dict(model)
    try:
        with logged_warnings() as said:
            recplug.load_checkpoint(folder, model, weights_only=True, **options)
    except recplug.InputError as error:
        torch.testing.assert_close(recplug.full_state_dict(model), before, rtol=0, atol=0)
        return str(error)
    assert not said
    return ""


def offered(refusal):
    return [json.loads(order) for order in re.findall(r"^  (\[.*?\]) ", refusal, re.MULTILINE)]


@torch.no_grad()
def values_of(model):
    return [result.values() for result in model()]


def _draw(seed, hidden):
    """Tables for 2 hosts of 2 ranks. A `hidden` placement leaves the same shards as a simpler one."""
    draw, tables, placed, rates = random.Random(seed), [], {}, {}
    for name in "abcdef":
        rank, dim = draw.randrange(4), draw.choice([8, 256, 256])
        choices = [
            *[plans.table_wise(rank)] * 3,
            *[plans.column_wise([rank, draw.randrange(4)])] * 2,
            plans.row_wise(),
            plans.table_row_wise(rank % 2),
            *[plans.grid_shard([rank % 2, 1 - rank % 2])] * 2 * (dim == 256),  # in blocks of 128
            *[plans.column_wise([rank])] * 3 * hidden,
        ]
        replicated = draw.random() < 0.2
        placed[name] = plans.data_parallel() if replicated else draw.choice(choices)
        # A table without a rate gets the dense kernel. Whole on rank 0, it then looks data-parallel.
        if not replicated and (rate := draw.choice([0.1, 0.1, 0.5, None if rank or hidden else 0.1])):
            rates[name] = rate
        options = {
            "pooling": draw.choice([PoolingType.SUM, PoolingType.MEAN]),
            "data_type": draw.choice([DataType.FP32, DataType.FP32, DataType.FP16]),
        }
        tables.append(table(name, dim, [name, "shared"][: draw.choice([1, 1, 2])], **options))
    return tables, placed, rates


def _drawn_plans(folder, seeds, hidden):
    misled = 0
    with compat.stock_hosts(2):
        for seed in seeds:
            tables, placed, rates = _draw(seed, hidden)
            saved = stock(Model(tables, rates=rates), placed, per_host=2)
            expected = compat.output_keys(compat.wrapped_collection(saved.module.sparse[0]))
            save_version_1(folder, saved)
            model = Model(tables, rates=rates)
            refusal = load(folder, model := model if seed % 4 else recplug.shard(model))
            order = offered(refusal)[0] if refusal else next(iter(output_orders(get_unwrapped_module(model)).values()))
            misled += order != expected
            assert order == expected or (hidden and refusal), (seed, expected, order)
    return misled


def test_version_1_gives_stocks_order_under_drawn_plans(tmp_path):
    on_ranks(4, _drawn_plans, tmp_path, range(12), hidden=False)


def test_version_1_says_when_it_cannot_tell_two_plans_apart(tmp_path):
    assert all(on_ranks(4, _drawn_plans, tmp_path, range(100, 105), hidden=True))


def _doubts(folder):
    tables = [table("a"), table("b")]
    fused = dict.fromkeys("ab", 0.1)
    saved = stock(Model(tables, rates=fused), {"a": plans.table_wise(1), "b": plans.column_wise([0])})
    assert keys_of(saved) == [["a", "b"]]
    save_version_1(folder, saved)
    refusal = load(folder, recplug.shard(Model(tables), SGD))
    assert offered(refusal) == [["b", "a"], ["a", "b"]] and "with 'a' column_wise" in refusal
    assert not load(folder, recplug.shard(Model(tables), SGD | {"output_order": ["a", "b"]}))

    save_version_1(folder, stock(Model(tables, rates=fused), in_order("ab")))  # the same order under any such plan
    assert not load(folder, recplug.shard(Model(tables), SGD))
    save_version_1(folder, stock(Model(tables, wrapped=False), in_order("ba")))
    assert not load(folder, recplug.shard(Model(tables, wrapped=False), SGD))

    tables = [table("a"), table("b", pooling=PoolingType.MEAN), table("c")]
    saved = stock(Model(tables), dict.fromkeys("abc", plans.data_parallel()))
    save_version_1(folder, saved)  # as an unsharded model's is, with no fused optimizer
    assert offered(load(folder, Model(tables))) == [["a", "b", "c"], *keys_of(saved)]


def test_version_1_is_refused_only_where_the_order_is_open(tmp_path):
    on_ranks(2, _doubts, tmp_path)


def _recorded_orders(folder, wrapped):
    """The collections have the keys `a` and `b` in opposite orders, which no `output_order` could state."""
    collections = [table("a", 4), table("b", features=["b", "e"])], [table("c", features=["a"]), table("d", 4, ["b"])]
    saved = stock(Model(*collections, wrapped=wrapped), in_order("ba"), in_order("cd"))
    assert keys_of(saved) == [["b", "e", "a"], ["a", "b"]]
    recplug.save_checkpoint(folder / "stock", saved)

    def ours(**config):
        plan = {"a": {"sharding": "row_wise"}, "b": {"sharding": "column_wise"}, "d": {"sharding": "data_parallel"}}
        return recplug.shard(Model(*collections, wrapped=wrapped), SGD | {"tables": plan} | config)

    others = ours(), stock(Model(*collections, wrapped=wrapped), in_order("ab"), in_order("dc"))
    unsharded = Model(*collections, wrapped=wrapped)
    for model in (*others, unsharded):
        values_of(model)  # a model that has run has cached its order
        assert not load(folder / "stock", model)
        assert keys_of(model) == keys_of(saved)
        torch.testing.assert_close(values_of(model), values_of(saved))
    for model in others:  # the order is passed on
        recplug.save_checkpoint(folder / "again", model)
        again = ours()
        assert not load(folder / "again", again)
        torch.testing.assert_close(values_of(again), values_of(saved))
    assert keys_of(recplug.shard(unsharded)) == keys_of(saved)

    assert 'had the order ["b", "e", "a"]' in load(folder / "stock", ours(output_order=["a", "b", "e"]))


@pytest.mark.parametrize("wrapped", [False, True])
def test_any_model_takes_the_recorded_order_unless_its_config_states_another(tmp_path, wrapped):
    on_ranks(2, _recorded_orders, tmp_path, wrapped)


def _training_in_the_saved_order(folder):
    tables, order = [table("a", 4), table("b", features=["b", "c"])], ["c", "a", "b"]  # which splits table b
    config = SGD | {"tables": {"a": {"sharding": "row_wise"}, "b": {"sharding": "grid"}}}
    saved, model = (
        recplug.shard(Model(tables, wrapped=False), config | each) for each in ({"output_order": order}, {})
    )
    recplug.save_checkpoint(folder, saved)
    regroup = model.module.regroup = KTRegroupAsDict([["a"]], ["a"])
    with torch.no_grad():
        regroup([each.wait() for each in model()])
    sent = recplug.wire_stats(model)
    for each in (model, unsharded := Model(tables, wrapped=False)):
        assert not load(folder, each)
    assert recplug.wire_stats(model) == sent
    torch.testing.assert_close(values_of(unsharded), values_of(saved))
    for each in (saved, model):
        (each()[0].values() * torch.arange(20)).sum().backward()
    torch.testing.assert_close(values_of(model), values_of(saved), rtol=0, atol=0)
    with torch.no_grad():
        assert torch.equal(regroup([each.wait() for each in model()])["a"], saved()[0]["a"])


def test_a_model_trains_and_regroups_in_the_order_that_it_has_taken(tmp_path):
    on_ranks(2, _training_in_the_saved_order, tmp_path)


def _stock_managed_tables(folder):
    def build():
        module = Wrapped()
        plan = recplug.plan(module, {"tables": {"*": {"sharding": "row_wise"}}})
        return DistributedModelParallel(module, device=torch.device("cpu"), plan=plan)

    stock_model, saved = build(), sharded_wrapped()
    assert output_keys(stock_model) != output_keys(saved)
    recplug.save_checkpoint(folder, saved)
    assert not load(folder, stock_model)
    assert output_keys(stock_model) == output_keys(saved)


def test_stocks_managed_collection_takes_the_order_too(tmp_path):
    on_ranks(2, _stock_managed_tables, tmp_path)


def _renamed_features(folder):
    saved = stock(Model([table("a"), table("b")], wrapped=False), in_order("ba"))
    recplug.save_checkpoint(folder, saved)
    model = Model([table("a"), table("b", features=["y"])], wrapped=False)
    assert not load(folder, model)
    torch.testing.assert_close(values_of(model), values_of(saved))
    model = Model([table("a", features=["x"]), table("b", features=["y"])], wrapped=False)
    assert 'were called ["b", "a"]' in load(folder, model)
    assert not load(folder, model, output_order=["y", "x"])
    torch.testing.assert_close(values_of(model), values_of(saved))


def test_one_renamed_feature_keeps_its_place_and_two_need_the_order(tmp_path):
    on_ranks(2, _renamed_features, tmp_path)


def _plain_folder(folder):
    tables = [table("a"), table("b"), table("c")]
    saved = stock(Model(tables, wrapped=False), {"a": plans.row_wise(), **in_order("cb")})
    dcp.save({"model": saved.state_dict()}, checkpoint_id=folder)
    [order] = keys_of(saved)
    for model in (Model(tables, wrapped=False), recplug.shard(Model(tables, wrapped=False))):
        assert offered(load(folder, model))[:2] == [order, ["a", "b", "c"]]
        for wrong in (order[:2], [*order, "d"]):
            with pytest.raises(recplug.ConfigError, match="output_order"):
                load(folder, model, output_order=wrong)
        assert not load(folder, model, output_order=order)
        torch.testing.assert_close(values_of(model), values_of(saved))


def test_a_plain_folder_is_refused_with_the_orders_to_choose_from(tmp_path):
    on_ranks(2, _plain_folder, tmp_path)


def _data_parallel_table(folder):
    tables, key = [table("a"), table("b")], "sparse.0._embedding_bag_collection.embedding_bags.a.weight"

    def ours(entry):
        return recplug.shard(Model(tables, rates={"b": 0.1}), {"tables": {"a": entry}, "output_order": ["a", "b"]})

    def step(model, optimizer):
        optimizer.zero_grad()
        model()[0].values().square().sum().backward()
        optimizer.step()
        return model.state_dict()[key].clone()

    saved = stock(Model(tables, rates={"b": 0.1}), {"a": plans.data_parallel(), "b": plans.table_wise(1)})
    step(saved, optimizer := dense_optimizer(saved, 0.1))
    save_version_1(folder, saved, optimizer)
    expected = step(saved, optimizer)

    model = ours({"sharding": "data_parallel"})
    with pytest.raises(recplug.InputError, match=r"dense optimizer has the tables \['a'\]") as error:
        recplug.load_checkpoint(folder, model, dense_optimizer(model, 0.1))
    model = ours(yaml.safe_load(re.search("`(.*?)`", str(error.value))[1]))
    recplug.load_checkpoint(folder, model, optimizer := dense_optimizer(model, 0.1))
    torch.testing.assert_close(step(model, optimizer), expected)


def test_a_data_parallel_table_of_the_dense_optimizer_trains_on_as_the_error_says(tmp_path):
    on_ranks(2, _data_parallel_table, tmp_path)
