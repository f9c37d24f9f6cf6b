"""Managed-collision collections beside TorchRec's own modules: unsharded, one for each rank's share of the raw ids."""

import copy

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint
from torchrec import JaggedTensor, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.modules.mc_modules import (
    DistanceLFU_EvictionPolicy,
    LFU_EvictionPolicy,
    LRU_EvictionPolicy,
    ManagedCollisionCollection,
    MCHManagedCollisionModule,
)

import recplug
from recplug.collisions.slots import owners, spread
from recplug.utils import compat
from recplug.utils.distributed import gather
from tests.embedding.cases import KERNELS
from tests.embedding.twins import Case, T, Twin, assert_same_state, collection, gradient_for, local_parts
from tests.embedding.wrapped import FRESH, managed, raw_batch
from tests.ranks import logged_warnings, on_ranks

TABLES = (T("user", 6, 13, ("user", "friends")), T("item", 6, 12, mean=True))
CPU = torch.device("cpu")


@given(
    st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(-9, 99), min_size=1),
    st.sampled_from([0, 50, 2**40 + 1, 2**63 - 1]),
    st.sampled_from([2, 3, 7]),
    st.sampled_from([1, 4]),
)
def test_an_id_has_the_owner_that_fbgemm_gives_it(ids, input_size, ranks, per_rank):
    ids, buckets = torch.tensor([*ids, -(2**63), 2**63 - 2]), ranks * per_rank
    lengths, *_ = torch.ops.fbgemm.block_bucketize_sparse_features(
        torch.ones_like(ids), ids, False, False, torch.tensor([-(-input_size // buckets)]), ranks,
        keep_orig_idx=True, total_num_blocks=torch.tensor([buckets]),
    )  # fmt: skip
    assert owners(ids, input_size, buckets, ranks).tolist() == lengths.view(ranks, -1).argmax(0).tolist()


@pytest.mark.parametrize("ranks", [2, 3, 4, 8])
def test_ids_of_any_range_and_spacing_are_shared_out_evenly(ranks):
    for stride in (3, *(2**n for n in range(49)), *(10**n for n in range(13))):
        for first in (0, -5 * stride, 10**12 + 7, 2**62):
            counts = spread(first + stride * torch.arange(1000), ranks).bincount(minlength=ranks)
            assert len(counts) == ranks and counts.max() < 1.2 * 1000 / ranks


def ids_in(shard):
    return shard.output_size() - 1 - int(shard.open_slots())


def mean_by_ids(rows, ids):
    """The shards' one row for unknown ids."""
    return torch.from_numpy(np.average(rows.numpy(), 0, ids if any(ids) else None))


class ManagedTwin(Twin):
    """The unsharded collection. Each rank's rows have an MCH module of their own, which sees all ranks' ids at once."""

    def __init__(self, module, case, plan, policy):
        super().__init__(module._embedding_module, case)
        self.evictions, self.shards = dict.fromkeys(plan, 0), {}
        self.last_rows = {}
        for name, placement in plan.items():
            spans = [(each.shard_offsets[0], each.shard_sizes[0]) for each in placement.sharding_spec.shards]
            self.last_rows[name], weight = [r + n - 1 for r, n in spans], next(self.module.children())[name].weight.data
            weight[self.last_rows[name]] = weight[-1].clone()
            self.shards[name] = [
                MCHManagedCollisionModule(n, CPU, policy(), 2, output_global_offset=r) for r, n in spans
            ]
            for shard in self.shards[name]:
                shard._init_history_buffers({"": JaggedTensor(torch.empty(1000), lengths=torch.tensor([1000]))})

    @torch.no_grad()
    def remap(self, batches):
        remapped = [{} for _ in batches]
        for table in self.case.tables:
            parts = [batch[key].values() for batch in batches for key in table.keys]
            ids, shards = torch.cat(parts), self.shards[table.name]
            rows, owner = ids.clone(), spread(ids, len(shards))
            weight, last_rows = next(self.module.children())[table.name].weight, self.last_rows[table.name]
            weight[last_rows] = mean_by_ids(weight[last_rows], list(map(ids_in, shards))).float()
            for rank, shard in enumerate(shards):
                own, known = ids[owner == rank], set(shard._mch_sorted_raw_ids.tolist())
                rows[owner == rank] = shard({"": JaggedTensor(own, lengths=torch.ones_like(own))})[""].values()
                self.evictions[table.name] += len(known - set(shard._mch_sorted_raw_ids.tolist()))
                if (evicted := shard.evict()) is not None:
                    weight[evicted] = FRESH
                    for state in (weight.grad, self.sums.get((table.name, 0))):
                        if state is not None:
                            state[evicted] = 0
            places = [(each, key) for each in remapped for key in table.keys]
            for (each, key), part in zip(places, rows.split(list(map(len, parts))), strict=True):
                each[key] = part
        return [
            KeyedJaggedTensor(batch.keys(), torch.cat(list(each.values())), batch.weights_or_none(), batch.lengths())
            for batch, each in zip(batches, remapped, strict=True)
        ]


def _joined(result):
    return torch.cat([each.values() for each in result.values()]) if isinstance(result, dict) else result.values()


def _train_beside_twin(case, pooled, policy, micro_batches):
    rank, world_size = dist.get_rank(), dist.get_world_size()
    module = managed(case.tables, pooled, policy, case.weighted, returns=True)
    twin = ManagedTwin(module, case, recplug.plan(module, case.config).plan[""], policy)
    model = recplug.shard(module, case.config)
    for step in range(9):
        batches = [raw_batch(case.tables, case.batch_sizes[p], 10 * step + p, case.weighted) for p in range(world_size)]
        result, remapped = model(batches[rank])
        values = _joined(result.wait())
        for peer, batch in enumerate(twin.remap(batches)):
            if not case.batch_sizes[peer]:  # which the unsharded module cannot take
                continue
            expected = twin(batch)[1] if pooled else _joined(twin.module(batch))
            expected.backward(gradient_for(expected, peer, step) / world_size)
            if peer == rank:
                torch.testing.assert_close(values, expected, rtol=1e-4, atol=1e-5)
                assert remapped.keys() == batch.keys() and remapped.values().tolist() == batch.values().tolist()
                assert pooled or result.wait()["item"].weights().tolist() == batch["item"].values().tolist()
        values.backward(gradient_for(values, rank, step))
        if (step + 1) % micro_batches == 0:
            model.fused_optimizer.step()
            twin.step(model.plan.plan[""])
    for name, stats in recplug.collision_stats(model).items():
        capacity = sum(shard.output_size() - 1 for shard in twin.shards[name])
        ids = capacity - sum(int(shard.open_slots()) for shard in twin.shards[name])
        assert (stats.ids, stats.capacity, stats.evictions) == (ids, capacity, twin.evictions[name])
    for key, tensor in twin.module.state_dict().items():
        for part, place in local_parts(model.state_dict()[f"_embedding_module.{key}"]):
            torch.testing.assert_close(part, tensor[place], rtol=1e-4, atol=1e-5)
    return sum(twin.evictions.values())


@pytest.mark.parametrize("world_size", [1, 2, 3])
@pytest.mark.parametrize("pooled", [True, False])
@settings(max_examples=8)
@given(
    st.sampled_from([LFU_EvictionPolicy, LRU_EvictionPolicy, DistanceLFU_EvictionPolicy]),
    st.sampled_from(["rowwise_adagrad", "adagrad", "sgd"]),
    st.sampled_from(KERNELS),
    st.sampled_from([(30, 20, 25), (30, 0, 1)]),
    st.sampled_from([3, 1]),
    st.sampled_from([True, "auto", False]),
    st.booleans(),
)
def test_they_train_and_evict_as_their_twin(world_size, pooled, policy, name, kernel, sizes, micro, dedup, weighted):
    optimizer = {"name": name, "lr": 0.1, "step": "manual" if micro > 1 else "backward"}
    optimizer |= {} if name == "sgd" else {"eps": 0.01}
    case = Case(TABLES, {"optimizer": optimizer, "dedup": dedup, "backward_kernel": kernel}, sizes, weighted and pooled)
    assert min(on_ranks(world_size, _train_beside_twin, case, pooled, policy, micro)) > 0


def _hash_zch(tables, **options):
    inner = collection(tables)
    modules = {each.name: HashZchManagedCollisionModule(each.rows, CPU, 4, **options) for each in tables}
    collisions = ManagedCollisionCollection(modules, inner.embedding_bag_configs())
    return ManagedCollisionEmbeddingBagCollection(inner, collisions, return_remapped_features=True)


class CountsInRemap(MCHManagedCollisionModule):
    def profile(self, features):
        return features

    def remap(self, features, *args, **kwargs):
        return super().remap(super().profile(features))


def _beside_stock(kind):
    tables = [T("user", 8, 32, ("user", "friends")), T("item", 8, 16)]
    hashed = {"input_hash_size": 1000, "input_hash_func": torch.remainder}
    module = _hash_zch(tables) if kind == "hash_zch" else managed(tables, returns=True, interval=1, **hashed)
    for each in module.modules():
        if kind == "custom" and isinstance(each, MCHManagedCollisionModule):
            each.__class__ = CountsInRemap
    sharder = ManagedCollisionEmbeddingBagCollectionSharder(EmbeddingBagCollectionSharder({"learning_rate": 0.1}))
    plan = recplug.plan(module)
    stock = DistributedModelParallel(copy.deepcopy(module), plan=plan, sharders=[sharder])
    model = recplug.shard(module, {"dedup": True}, sharders=[sharder])
    for each in stock.modules():
        if isinstance(
            each, MCHManagedCollisionModule
        ):  # or it would forget the ids that its first batch left no room for
            each._init_history_buffers({"": JaggedTensor(torch.empty(1000), lengths=torch.tensor([1000]))})
    model.train(kind != "hash_zch"), stock.train(kind != "hash_zch")  # FBGEMM can insert ids only on CUDA
    stock(raw_batch(tables, 30, dist.get_rank(), distinct=10))  # whose ids lie evenly, so they stay by stock's rule
    model.load_state_dict(stock.state_dict())
    for step in range(4):
        for name, shard in compat.collision_modules(stock.module).items() if kind != "hash_zch" else ():
            last = stock.state_dict()[f"_embedding_module.embedding_bags.{name}.weight"].local_tensor().data[-1]
            rows, ids = zip(*gather((last.clone(), ids_in(shard))), strict=True)
            last.copy_(mean_by_ids(torch.stack(rows), ids))
        batch = raw_batch(tables, 30 + 10 * step, 10 * step + dist.get_rank(), distinct=10)
        (values, ids), (expected, expected_ids) = model(batch), stock(batch)
        torch.testing.assert_close(values.values(), expected.values())
        assert ids.values().tolist() == expected_ids.values().tolist()
        for each in (values, expected):
            each.values().square().sum().backward()
    assert_same_state(*(dict(sorted(each.state_dict().items())) for each in (model, stock)), rtol=1e-4, atol=1e-4)
    assert recplug.collision_stats(model)["user"].ids >= 10 * (kind != "hash_zch")


@pytest.mark.parametrize("kind", ["mch", "custom", "hash_zch"])
def test_results_and_state_dict_are_stocks(kind):
    on_ranks(2, _beside_stock, kind)


def _one(model, *ids):
    return model(KeyedJaggedTensor(["t"], torch.tensor(ids), lengths=torch.ones(len(ids), dtype=torch.int32)))[
        0
    ].values()


def _evicted_before_its_backward(kernel, pooled):
    config = {"optimizer": {"name": "adam" if kernel == "auto" else "adagrad", "lr": 1}, "backward_kernel": kernel}
    model = recplug.shard(managed([T("t", 4, 2)], pooled, LRU_EvictionPolicy, interval=1), config)

    def look_up(raw):
        return _joined(model(KeyedJaggedTensor(["t"], torch.tensor([raw]), lengths=torch.tensor([1])))[0].wait())

    look_up(5).sum().backward()
    look_up(5).sum().add(0 * look_up(6).detach().sum()).backward()
    assert look_up(6).tolist() == [[FRESH] * 4]
    states = [each for state in model.fused_optimizer.state.values() for each in state.values()]
    assert states and not any(part.any() for each in states for part, _ in local_parts(each))


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("pooled", [True, False])
def test_a_new_id_gets_neither_the_state_nor_the_gradient_of_the_old_one(kernel, pooled):
    on_ranks(1, _evicted_before_its_backward, kernel, pooled)


def _admits_nothing():
    module = managed([T("t", 4, 8)], interval=1, input_hash_size=100)
    model = recplug.shard(module, {"optimizer": {}}).eval()
    with torch.inference_mode():
        _one(model, 1, 60)
    model.train().requires_grad_(False)
    _one(model, 1, 60)
    before = recplug.collision_stats(model)["t"]
    _one(model.requires_grad_(True), 0, 1, 3, 5)  # three of them belong to rank 0
    return before, recplug.collision_stats(model)["t"]


def test_neither_eval_nor_a_frozen_table_admits_an_id():
    for before, after in on_ranks(2, _admits_nothing):
        assert (before.ids, after.ids, after.capacity, after.fullest_shard, after.evictions) == (0, 4, 6, 1, 0)


def _small_ids():
    model = recplug.shard(managed([T("t", 128, 200)], interval=1), {"comm": {"forward": "mx4", "backward": "mx4"}})
    with recplug.wire_errors(model) as errors:
        for _ in range(2):
            _one(model, *range(50)).sin().sum().backward()
    return recplug.wire_stats(model).wire_bytes, errors["t"].backward


def test_rows_are_compressed():
    (sent, error), _ = on_ranks(2, _small_ids)
    assert sent == 2 * 50 * 68 and 0 < error < 0.3


def _eighty_ids(stride, options):
    model = recplug.shard(managed([T("t", 4, 100)], interval=1, returns=True, **options))
    ids = torch.arange(80) * stride
    with logged_warnings() as said:
        rows = model(KeyedJaggedTensor(["t"], ids, lengths=torch.ones_like(ids)))[1].values()
    return said, recplug.collision_stats(model)["t"].ids, len(rows.unique())


@pytest.mark.parametrize(
    ("stride", "options"), [(1, {}), (2**22, {}), (2, {"input_hash_size": 0}), (1, {"input_hash_size": 10**6})]
)
def test_eighty_ids_all_find_room_in_a_hundred_rows(stride, options):
    assert on_ranks(2, _eighty_ids, stride, options) == [([], 80, 80)] * 2


def _fresh_rows():
    module = managed([T("t", 64, 4000)], interval=1, input_hash_size=0)
    module._embedding_module.embedding_bag_configs()[0].init_fn = torch.nn.init.xavier_uniform_
    model, before = recplug.shard(module), torch.get_rng_state()
    values = _one(model, *range(40))
    assert torch.equal(torch.get_rng_state(), before)
    assert len(values.unique(dim=0)) == 40 and values.abs().max().item() == pytest.approx((6 / 4064) ** 0.5, rel=0.01)


def test_new_rows_are_drawn_as_the_whole_tables_are():
    on_ranks(2, _fresh_rows)


def _in_whole_scripts():
    model = recplug.shard(torch.nn.ModuleList(managed([T("t", 4, 8)], interval=2) for _ in range(2)), {"optimizer": {}})
    first, scale = model.module[0], torch.ones(4, requires_grad=True)
    for raw in (5, 5):
        values = checkpoint(lambda raw=raw: _one(first, raw) * scale, use_reentrant=False)
        torch.testing.assert_close(torch.autograd.grad(values.sum(), scale)[0], values[0])
    assert int(first.managed_tables["t"].module._current_iter_tensor) == 2
    assert [stats.ids for stats in recplug.collision_stats(model).values()] == [1, 0]
    _one(first.eval(), 6).sum().backward()
    assert _one(first, 2**63 - 1).tolist() == _one(first, 6).tolist() != _one(first, 5).tolist()
    with logged_warnings() as said:
        pooled, _ = first(KeyedJaggedTensor(["t"], torch.tensor([5]), torch.tensor([9.0]), torch.tensor([1])))
    assert pooled.values().tolist() == [[FRESH] * 4] and "ignores the batch's weights" in said[0]


def test_recomputing_namesakes_the_largest_id_and_stray_weights():
    on_ranks(1, _in_whole_scripts)


def _too_few_rows():
    with pytest.raises(recplug.ConfigError, match="managed table 't' has too few rows"):
        recplug.shard(managed([T("t", rows=3)]))


def test_a_shard_that_could_admit_no_id_is_refused():
    on_ranks(2, _too_few_rows)


def test_another_sharding_is_refused():
    with pytest.raises(recplug.ConfigError, match="table 'item' has managed collisions, so it is row_wise"):
        recplug.plan(managed(TABLES), {"tables": {"item": {"sharding": "table_wise"}}}, world_size=2)
