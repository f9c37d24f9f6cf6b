"""A load under another order of pooled columns warns. The expected orders are those of real stock models."""

import json
import random
import re

import pytest
import torch
import torch.distributed as dist
import yaml
from torch import nn
from torchrec import DataType, EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed import sharding_plan as plans
from torchrec.distributed.types import ShardingPlan
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

import recplug
from recplug.checkpoint import folder as disk
from recplug.utils import compat
from tests.ranks import logged_warnings, on_ranks
from tests.release.models import dense_optimizer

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


def load(folder, model):
    """The warning, which is rank 0's alone, or an empty string."""
    with logged_warnings() as said:
        recplug.load_checkpoint(folder, model, weights_only=True)
    assert len(said) <= (dist.get_rank() == 0 or not isinstance(model, DistributedModelParallel))
    said = ["".join(said)]
    dist.broadcast_object_list(said)
    return said[0]


def printed_config(warning):
    return SGD | yaml.safe_load(warning.splitlines()[-1])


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
            warning = load(folder, model if seed % 4 else recplug.shard(model))
            found = re.search(r"had (\[.*?\]), and has", warning)
            order = json.loads(found[1]) if found else compat.output_keys(EmbeddingBagCollection(tables))
            misled += order != expected
            assert order == expected or (hidden and "cannot tell its plan from another" in warning), (
                seed,
                expected,
                order,
            )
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
    warning = load(folder, recplug.shard(Model(tables), SGD))
    assert "may have been saved" in warning
    assert """with 'a' column_wise, it had ["a", "b"]""" in warning
    assert not load(folder, recplug.shard(Model(tables), SGD | {"output_order": ["a", "b"]}))

    save_version_1(folder, stock(Model(tables, rates=fused), in_order("ab")))  # the same order under any such plan
    assert not load(folder, recplug.shard(Model(tables), SGD))
    save_version_1(folder, stock(Model(tables, wrapped=False), in_order("ba")))
    assert not load(folder, recplug.shard(Model(tables, wrapped=False), SGD))

    tables = [table("a"), table("b", pooling=PoolingType.MEAN), table("c")]
    saved = stock(Model(tables), dict.fromkeys("abc", plans.data_parallel()))
    save_version_1(folder, saved)  # as an unsharded model's is, with no fused optimizer
    assert f"with data_parallel tables, it had {json.dumps(keys_of(saved)[0])}" in load(folder, Model(tables))


def test_version_1_warns_only_where_the_order_may_differ(tmp_path):
    on_ranks(2, _doubts, tmp_path)


def _recorded_orders(folder):
    odd = ["no", 'x: "y", #z', "1e3", "caf\u00e9 \U0001f600\n"]
    collections = [table("a", features=odd[:2]), table("b", features=odd[2:])], [table("c"), table("d")]

    def ours(config):
        return recplug.shard(Model(*collections, wrapped=False), config)

    saved = stock(Model(*collections, wrapped=False), in_order("ba"), in_order("dc"))
    recplug.save_checkpoint(folder, saved)
    assert not load(folder, saved)
    config = printed_config(load(folder, ours(SGD | {"output_order": ["d", "c"]})))  # which the line has to keep
    restored = ours(config)
    assert not load(folder, restored)
    assert keys_of(restored) == keys_of(saved) == [odd[2:] + odd[:2], ["d", "c"]]

    recplug.save_checkpoint(folder, restored)
    assert not load(folder, saved)
    assert "`output_order` does not reach it" in load(folder, Model(*collections, wrapped=False))

    recplug.save_checkpoint(folder / str(dist.get_rank()), Model(*collections, wrapped=False))
    dist.barrier()
    assert not load(folder / "0", ours(SGD))
    assert printed_config(load(folder / "0", restored))["output_order"] == [*odd, "c", "d"]


def test_the_printed_line_restores_a_recorded_order(tmp_path):
    on_ranks(2, _recorded_orders, tmp_path)


def _shared_keys(folder):
    first = [table("a"), table("b")]

    def models(*features):
        second = [table(name, features=[feature]) for name, feature in zip("cd", features, strict=True)]
        saved = stock(Model(first, second, wrapped=False), in_order("ba"), in_order("cd"))
        recplug.save_checkpoint(folder, saved)
        return saved, lambda config: recplug.shard(Model(first, second, wrapped=False), config)

    saved, ours = models("e", "b")
    assert keys_of(ours(printed_config(load(folder, ours(SGD))))) == keys_of(saved) == [["b", "a"], ["e", "b"]]
    _, ours = models("a", "b")
    assert "which no `output_order` gives" in load(folder, ours(SGD))


def test_one_line_serves_collections_that_share_keys_or_the_warning_says_that_none_can(tmp_path):
    on_ranks(2, _shared_keys, tmp_path)


def _data_parallel_table(folder):
    tables, key = [table("a"), table("b")], "sparse.0._embedding_bag_collection.embedding_bags.a.weight"

    def ours(entry):
        return recplug.shard(Model(tables, rates={"b": 0.1}), {"tables": {"a": entry}})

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
