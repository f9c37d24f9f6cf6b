import itertools
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel

import recplug
from recplug.app.dlrm.tables import hashed_and_managed
from recplug.config import load_config
from recplug.planning.report import report_plan
from tests.ranks import on_ranks

ROWS = 100_000
LENGTHS = {"a": 1, "long_1": 300, "b": 1, "c": 1, "long_2": 300, "d": 1, "e": 1}


def tables(names=LENGTHS, rows=ROWS, dim=64, device="meta"):
    configs = [EmbeddingBagConfig(rows, dim, name, feature_names=[name]) for name in names]
    return EmbeddingBagCollection(configs, device=torch.device(device))


def kjt(**bags):
    ids = [each for feature in bags.values() for bag in feature for each in bag]
    lengths = [len(bag) for feature in bags.values() for bag in feature]
    return KeyedJaggedTensor(list(bags), torch.tensor(ids), lengths=torch.tensor(lengths, dtype=torch.int64))


def drawn(kind, seed, samples=128, rows=ROWS):
    generator, ids = np.random.default_rng(seed), []
    odds = np.arange(1, rows + 1) ** (0.0 if kind == "even" else -1.1)
    for number, length in enumerate(LENGTHS.values()):
        order = np.random.default_rng(number).permutation(rows) if kind == "zipf" else np.arange(rows)
        ids.append(generator.choice(order, samples * length, p=odds / odds.sum()))
    lengths = torch.tensor(list(LENGTHS.values())).repeat_interleave(samples)
    return KeyedJaggedTensor(list(LENGTHS), torch.from_numpy(np.concatenate(ids)), lengths=lengths)


def lookups(plan, batch, world_size):
    counts = np.zeros(world_size)
    for name, placement in plan.plan[""].items():
        ids = batch[name].values()
        if placement.sharding_type == "data_parallel":
            counts += len(ids) / world_size
            continue
        for rank, shard in zip(placement.ranks, placement.sharding_spec.shards, strict=True):
            first = shard.shard_offsets[0]
            counts[rank] += int(((ids >= first) & (ids < first + shard.shard_sizes[0])).sum())
    return counts


@pytest.mark.parametrize("world_size", [2, 3])
@pytest.mark.parametrize("kind", ["even", "zipf", "zipf, most frequent first"])
@pytest.mark.parametrize("dim", [16, 128])
def test_long_bags_are_spread_over_the_ranks(kind, world_size, dim):
    plan = recplug.plan(tables(dim=dim), batches=[drawn(kind, 0), drawn(kind, 1)], world_size=world_size)
    counts = lookups(plan, drawn(kind, 2), world_size)
    assert counts.max() <= 1.15 * counts.mean()


def _train_under_a_measured_plan(folder):
    rank, rows = dist.get_rank(), 20_000
    batches = [drawn("sorted", seed, 32, rows) for seed in range(3)]
    torch.manual_seed(0)
    whole, module = tables(rows=rows, device="cpu"), tables(rows=rows, device="cpu")
    module.load_state_dict(whole.state_dict())
    plan = recplug.plan(module, batches=batches[rank])
    model = recplug.shard(module, {"optimizer": {"lr": 0.01}}, batches=iter([batches[rank]]))
    assert str(model.plan) == str(plan)
    model(batches[rank]).values().sum().backward()
    (sum(whole(batch).values().sum() for batch in batches) / 3).backward()
    torch.optim.SGD(whole.parameters(), lr=0.01).step()
    recplug.save_checkpoint(folder, model)
    other = recplug.shard(tables(rows=rows), {"tables": {"*": {"sharding": "row_wise"}}})
    recplug.load_checkpoint(folder, other)
    recplug.load_checkpoint(folder, model)
    for each in (model, other):
        torch.testing.assert_close(each(batches[0]).values(), whole(batches[0]).values(), rtol=1e-3, atol=1e-3)
    heights = [shard.shard_sizes[0] for shard in plan.plan[""]["long_1"].sharding_spec.shards]
    return heights, lookups(plan, batches[0], 3)


def test_ranks_agree_on_unequal_shards_that_train_and_load(tmp_path):
    (heights, counts), *others = on_ranks(3, _train_under_a_measured_plan, tmp_path / "saved")
    assert all(each == heights for each, _ in others)
    assert heights[0] < heights[1] < heights[2]
    assert counts.max() <= 1.15 * counts.mean()


def report(batches, config=None, model=None, ranks=2, device="cpu"):
    return report_plan(model or tables("a", rows=10), load_config(config), np.full(ranks, 4), device, batches)


@dataclass
class Batch:
    dense: torch.Tensor
    sparse: KeyedJaggedTensor


ONE, DENSE = kjt(a=[[1, 2], [1, 2], [2, 1], [3, 7]], unused=[[], [], [], []]), torch.zeros(4)


@pytest.mark.parametrize(
    "batches",
    [
        ONE,
        [ONE, ONE],
        itertools.repeat(ONE),
        Batch(DENSE, ONE),
        [Batch(DENSE, ONE)],
        (DENSE, ONE),
        [(DENSE, {"ids": ONE})],
        ONE.to_dict(),
        [kjt(a=[]), ONE],
    ],
)
def test_what_is_measured_in_each_kind_of_batch(batches):
    traffic = report(batches).tables[0].traffic
    assert (traffic.ids_per_bag, traffic.distinct_bags, traffic.batch_rows) == (2, 3 / 4, 4)
    assert traffic.shares([5, 5]) == pytest.approx([5 / 6, 1 / 6], abs=0.002)


@pytest.mark.parametrize(("bad_ids", "ids_per_bag"), [("drop", 1), ("modulo", 2)])
def test_bad_ids_count_as_the_config_treats_them(bad_ids, ids_per_bag):
    assert report(kjt(a=[[1, 10], [-1, 2]]), {"bad_ids": bad_ids}).tables[0].traffic.ids_per_bag == ids_per_bag


def test_a_managed_table_takes_raw_ids():
    model = torch.nn.ModuleList([hashed_and_managed({"a": (10, 8)}, ["a"])[1]])
    assert report(kjt(a=[[2**62, -5, 7]]), model=model).lookups.tolist() == [12, 12]


def test_subwarp_follows_the_batches_unless_a_pooling_factor_is_declared():
    def kernel(batches, **entry):
        config = {"tables": {"a": {"sharding": "table_wise", **entry}}}
        return report(batches, config, device="cuda").tables[0].table.kernel.name

    long = kjt(a=[range(10)])
    assert [kernel(None), kernel(ONE), kernel(long), kernel(long, pooling_factor=2)] == ["v1", "v1", "v2", "v1"]
    assert kernel(ONE, pooling_factor=20) == "v2"


def test_the_written_config_keeps_the_cuts_and_the_kernels():
    first = report(drawn("sorted", 0), model=tables(), ranks=3, device="cuda")
    assert "shard_rows" in first.as_config()["tables"]["long_1"]
    again = report(None, first.as_config(), tables(), 3, "cuda")
    assert [each.table for each in again.tables] == [each.table for each in first.tables]


def test_shard_rows_have_to_add_up():
    with pytest.raises(recplug.ConfigError, match=r"10 rows for 2 rank.*give 9 to 2"):
        report(None, {"tables": {"a": {"sharding": "row_wise", "shard_rows": [4, 5]}}})


def _refusals():
    good, messages = kjt(a=[[1]]), []
    uneven = KeyedJaggedTensor(["a"], torch.tensor([1]), lengths=torch.tensor([2]))
    for by_rank in [
        ([], []),
        (None, iter(())),
        *((good, [good, bad]) for bad in (kjt(aa=[[1]]), kjt(a=[[10]]), uneven, 3)),
    ]:
        with pytest.raises(recplug.InputError) as raised:
            recplug.shard(tables("a", rows=10), batches=by_rank[dist.get_rank()])
        messages.append(str(raised.value))
    assert isinstance(recplug.shard(tables("a", rows=10), batches=[good][: dist.get_rank()]), DistributedModelParallel)
    return messages


def test_bad_batches_on_one_rank_are_refused_on_all():
    expected = ["no batch", "no batch", "lacks the feature 'a'", "has the id 10", "add up to 2", "no KeyedJaggedTensor"]
    for messages in on_ranks(2, _refusals):
        assert all(part in message for part, message in zip(expected, messages, strict=True)), messages


def test_small_tables_are_not_replicated_on_cpu_for_a_gain_below_the_cost_of_their_exchange():
    ids = torch.randint(300, (3 * 1024 * 30,), generator=torch.Generator().manual_seed(0))
    batch = KeyedJaggedTensor(list("abc"), ids, lengths=torch.full((3 * 1024,), 30))
    plan = recplug.plan(tables("abc", rows=300, dim=32), batches=batch, world_size=2)
    assert {each.sharding_type for each in plan.plan[""].values()} == {"table_wise"}
