import math
import weakref
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torchrec import DataType, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.sharding_plan import (
    column_wise,
    construct_module_sharding_plan,
    data_parallel,
    row_wise,
    table_wise,
)
from torchrec.distributed.types import ShardingPlan
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.modules.mc_modules import ManagedCollisionCollection

import recplug
from recplug import ConfigError, InputError
from tests.as_device import as_device
from tests.embedding.twins import T, assert_same_state, collection, local_parts
from tests.embedding.wrapped import dynamic, managed
from tests.ranks import on_ranks
from tests.serving.models import Ranker, batch, step
from tests.serving.searches import assert_best, every_sharding, holding, own_queries, whole_numbers

SHARDINGS = ("row_wise", "table_wise", "column_wise", "data_parallel")
BY_NAME = {"tables": {name: {"sharding": name} for name in SHARDINGS}}


def under_each_sharding(weight, config=None, **options):
    return recplug.shard(holding(dict.fromkeys(SHARDINGS, weight), **options), BY_NAME | (config or {}))


def from_rank_0(value):
    dist.broadcast_object_list(values := [value])
    return values[0]


@pytest.mark.parametrize("pooled", [True, False])
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_every_sharding_equals_a_sort_of_the_whole_table(ranks, pooled):
    on_ranks(ranks, every_sharding, pooled)


def _padded_halves():
    weight, queries = whole_numbers(100, 10, 0), own_queries(10)
    model = under_each_sharding(weight, data_type=DataType.FP16)
    for name in SHARDINGS:  # 4,097 times a weight is no half
        assert_best(recplug.top_k(model, name, 4097 * queries, 100), 4097 * queries, weight, 100)


def test_fp16_tables_of_a_padded_width_give_all_their_rows():
    on_ranks(2, _padded_halves)


def _many_queries():
    for rows, counts, k in (150, (1, 3000, 1400), 3), (4200, (0, 2, 1), 4100), (50, (0, 0, 0), 3):
        weight, queries = whole_numbers(rows, 12, 0), own_queries(12, counts)
        model = under_each_sharding(weight)
        for name in SHARDINGS:
            assert_best(recplug.top_k(model, name, queries, k), queries, weight, k)


def test_many_queries_a_large_k_and_no_queries_at_all():
    on_ranks(3, _many_queries)


def _in_fp32():
    torch.manual_seed(0)
    weight, queries = torch.randn(3000, 64).repeat(3, 1), torch.randn(2, 17, 64)[dist.get_rank()]
    model = under_each_sharding(weight, {"comm": {"forward": "mx4", "backward": "mx4", "eval": "mx4"}})
    torch.set_float32_matmul_precision("medium")
    try:
        for name in SHARDINGS:
            with torch.autocast("cpu"):
                scores, ids = recplug.top_k(model, name, queries, 6)
            assert_best((scores, ids % 3000), queries, weight, 6, torch.arange(9000) % 3000, tolerance=1e-5)
            assert (ids // 3000).tolist() == [[0, 1, 2] * 2] * 17
        assert torch.backends.mkldnn.matmul.fp32_precision == "bf16"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_nothing_lossy_applies_and_equal_rows_tie_wherever_they_lie():
    on_ranks(2, _in_fp32)


def test_an_inherited_precision_does_not_outlast_its_block():
    torch.backends.mkldnn.matmul.fp32_precision = "none"  # as at the start
    with torch.backends.flags(fp32_precision="tf32"):
        recplug.top_k(collection([T("item")]), "item", torch.ones(8), 1)
        assert torch.backends.mkldnn.matmul.fp32_precision == "tf32"
    assert torch.backends.mkldnn.matmul.fp32_precision == "none"
    assert torch.get_float32_matmul_precision() == "highest"


def _between_steps():
    tables = {"a": {"sharding": "data_parallel"}, "b": {"sharding": "column_wise"}, "c": {"sharding": "table_wise"}}
    tables["history"] = {"sharding": "row_wise"}
    config = {"tables": tables, "optimizer": {"name": "rowwise_adagrad", "lr": 0.5, "step": "manual"}}
    model, untouched = (recplug.shard(Ranker(), config) for _ in range(2))
    for number in range(2):
        for each in (model, untouched):
            step(each, number)
        whole, seed = from_rank_0(recplug.full_state_dict(model)), torch.get_rng_state()
        for name in tables:  # while the tables' gradients wait
            (weight,) = (value for key, value in whole.items() if key.endswith(f".{name}.weight"))
            queries = own_queries(weight.size(1), (3, 2)).requires_grad_()
            found = recplug.top_k(torch.compile(model, backend="eager") if number else model, name, queries, 5)
            assert_best(found, queries.detach(), weight, 5, tolerance=1e-5)
            assert not found[0].requires_grad
        assert model.training and torch.equal(torch.get_rng_state(), seed)
        for each in (model, untouched):
            each.fused_optimizer.step()
    assert_same_state(model.state_dict(), untouched.state_dict(), rtol=0, atol=0)
    assert recplug.wire_stats(model) == recplug.wire_stats(untouched)
    assert torch.equal(model(batch(9)), untouched(batch(9)))


def test_it_follows_training_and_leaves_it_as_it_was_also_when_compiled():
    on_ranks(2, _between_steps)


def _on_a_subgroup():
    group, weight, queries = dist.new_group([1, 2]), whole_numbers(50, 8, 0), own_queries(8, (0, 3, 2))
    if dist.get_rank():
        model = recplug.shard(holding(dict.fromkeys(SHARDINGS, weight)), BY_NAME, process_group=group)
        for name in SHARDINGS:
            assert_best(recplug.top_k(model, name, queries, 7), queries, weight, 7)


def test_a_subgroup_searches_without_the_other_ranks():
    on_ranks(3, _on_a_subgroup)


def _stock():
    weight, queries = whole_numbers(50, 256, 0), own_queries(256, (3, 2))
    module = holding(dict.fromkeys(SHARDINGS, weight))
    places = dict(zip(SHARDINGS, (row_wise(), table_wise(1), column_wise([1, 0]), data_parallel()), strict=True))
    plan = ShardingPlan({"": construct_module_sharding_plan(module, places, device_type="cpu")})
    model = DistributedModelParallel(module, plan=plan, device=torch.device("cpu"))
    for entry in model.state_dict().values():
        for part, place in local_parts(entry):
            part.copy_(weight[place])
    for name in SHARDINGS:
        assert_best(recplug.top_k(model, name, queries, 7), queries, weight, 7)


def test_a_model_that_torchrec_has_sharded():
    on_ranks(2, _stock)


def test_an_unsharded_model_takes_queries_of_any_shape_and_float_type():
    weight, queries = whole_numbers(50, 8, 0), whole_numbers(6, 8, 1)
    model = nn.ModuleDict({"one": holding({"item": -weight}), "other": holding({"item": weight}, pooled=False)})
    for each in (queries[0], queries.view(2, 3, 8).bfloat16(), queries.double()[::2], queries.view(2, 3, 8)[:, :0]):
        with torch.inference_mode():
            assert_best(recplug.top_k(model, "other.embeddings.item.weight", each, 4), each, weight, 4)
    with pytest.raises(ConfigError, match=r"several collections have a table 'item'.*one\.embedding_bags\.item"):
        recplug.top_k(model, "item", queries, 4)


MANAGED = {
    "MCH": partial(managed, interval=1),
    "MCH sequence": partial(managed, pooled=False, interval=1),
    "dynamic": dynamic,
    "dynamic sequence": partial(dynamic, kind="sequence"),
}


def copy_of_ids(model):
    entries = (value for key, value in model.state_dict().items() if not key.endswith(".weight"))
    return [part.tolist() for entry in entries for part, _ in local_parts(entry)]


def _raw_ids(kind, shard=True):
    """The reference is what the model looks up for each id."""
    model, ids = MANAGED[kind]([T("item", rows=13_000)]), (torch.arange(-2500, 2500) * 1_000_000_007 * 999_983)
    model = recplug.shard(model, {"optimizer": {"lr": 0}}) if shard else model
    device = model.device if shard else "cpu"
    features = KeyedJaggedTensor(["item"], ids, lengths=torch.ones_like(ids)).to(device)
    with pytest.raises(ConfigError, match="k is 1, and table 'item' has 0 raw ids"):
        recplug.top_k(model, "item", torch.ones(1, 8), 1)
    for _ in range(2):
        model(features)
    (entry,) = (value for key, value in model.state_dict().items() if key.endswith("item.weight"))
    for part, _ in local_parts(entry):
        part.copy_(whole_numbers(len(part), 8, dist.get_rank()))  # so the rows without an id score as well as any
    looked_up = model.eval()(features)[0]
    weight = (looked_up["item"].values() if "sequence" in kind else looked_up.values()).detach().cpu()
    queries, before = own_queries(8, (2, 0, 1)), copy_of_ids(model.train())
    for k in (9, len(ids)):
        assert_best(recplug.top_k(model, "item", queries.to(device), k), queries, weight, k, ids)
    with pytest.raises(ConfigError, match="k is 5001, and table 'item' has 5000 raw ids"):
        recplug.top_k(model, "item", queries, 5001)
    assert copy_of_ids(model) == before


@pytest.mark.parametrize(
    ("ranks", "kind", "shard"),
    [
        (3, "MCH", True),
        (2, "MCH sequence", True),
        (2, "dynamic", True),
        (3, "dynamic sequence", True),
        (1, "MCH", False),
    ],
)
def test_a_managed_table_gives_raw_ids_and_no_row_without_one(ranks, kind, shard):
    on_ranks(ranks, _raw_ids, kind, shard)


def test_a_table_whose_raw_ids_or_floats_are_lost_is_refused():
    inner, quantized = collection([T("item", rows=8)]), collection([T("item")])
    modules = {"item": HashZchManagedCollisionModule(8, torch.device("cpu"), 2)}
    collisions = ManagedCollisionCollection(modules, inner.embedding_bag_configs())
    quantized.embedding_bags["item"].weight = nn.Parameter(torch.ones(23, 8, dtype=torch.uint8), requires_grad=False)
    for model, message in (
        (ManagedCollisionEmbeddingBagCollection(inner, collisions), "cannot read the raw ids of table 'item'"),
        (managed([T("item")], input_hash_func=lambda ids, size: ids % size), "keeps only hashes of its raw ids"),
        (quantized, "table 'item' is quantized"),
    ):
        with pytest.raises(ConfigError, match=message):
            recplug.top_k(model, "item", torch.ones(1, 8), 1)


def _mistakes():
    weight, queries = whole_numbers(50, 8, 0), torch.ones(2, 8)
    model, good = under_each_sharding(weight), {"table": "row_wise", "queries": queries, "k": 3}
    for change, error, message in (
        ({"table": "row_wize"}, ConfigError, "no table 'row_wize'.*row_wise"),
        ({"table": "table_wise"}, ConfigError, r"ranks disagree on top_k.*rank 1 for k=3 of \S*table_wise"),
        ({"k": 4}, ConfigError, "rank 0 asks for k=3.*rank 1 for k=4"),
        *(({"k": k}, ConfigError, "`k` has to be an integer of at least 1") for k in (0, 2.0, True, None)),
        ({"queries": torch.ones(2, 9)}, InputError, r"needs the shape \[\.\.\., 8\], not \[2, 9\]"),
        ({"queries": torch.ones(0, 9)}, InputError, "has dim 8"),
        ({"queries": queries.long()}, InputError, "a tensor of floats, not torch.int64"),
        ({"queries": None}, InputError, "a tensor of floats"),
        ({"queries": queries * math.nan}, InputError, "`queries` has a NaN"),
        ({"queries": queries * 3e38}, InputError, "its scores overflow"),
    ):
        with pytest.raises(error, match=message):
            recplug.top_k(model, **good | (change if dist.get_rank() == 1 else {}))
    with pytest.raises(ConfigError, match="k is 51, and table 'row_wise' has 50 rows"):
        recplug.top_k(model, **good | {"k": 51})
    assert_best(recplug.top_k(model, **good), queries, weight, 3)


def test_one_ranks_mistake_is_an_error_on_all_and_the_next_call_works():
    on_ranks(3, _mistakes)


def _a_nan_in_the_table():
    weight = whole_numbers(9000, 8, 0)
    weight[8000, 5] = math.nan
    model = under_each_sharding(weight)
    for name in SHARDINGS:
        with pytest.raises(InputError, match=f"table '{name}' has a NaN"):
            recplug.top_k(model, name, own_queries(8).to(model.device), 3)


def test_a_nan_in_the_table_is_an_error_also_on_a_rank_without_queries():
    on_ranks(2, _a_nan_in_the_table)


def _as_on_a_gpu():
    with as_device("torch"):
        every_sharding(True)
        _a_nan_in_the_table()
        _raw_ids("dynamic")


def test_a_gpus_branches_give_the_same():
    on_ranks(2, _as_on_a_gpu)


class CountedBytes(TorchDispatchMode):
    """The most bytes that were alive at once, in the storages that operators have made inside."""

    alive = peak = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        def storages(values):
            return {each.untyped_storage() for each in tree_leaves(values) if isinstance(each, torch.Tensor)}

        result = operator(*args, **(kwargs or {}))
        for storage in storages(result) - storages([args, kwargs]):
            self.add(storage.nbytes())
            weakref.finalize(storage, self.add, -storage.nbytes())
        return result

    def add(self, size):
        self.alive += size
        self.peak = max(self.peak, self.alive)


def _peak_bytes(sharding):
    module = collection([T("item", dim=32, rows=1_000_000)], device=torch.device("meta"), init_fn=nn.init.zeros_)
    model = recplug.shard(module, {"tables": {"item": {"sharding": sharding}}})
    for part, (rows, _) in local_parts(model.state_dict()["embedding_bags.item.weight"]):
        ids = torch.arange(rows.start, rows.stop)
        part[ids % 10_000 == 9_999] = ids[ids % 10_000 == 9_999, None] // 10_000 + 1.0
    with CountedBytes() as counted:
        scores, ids = recplug.top_k(model, "item", torch.ones(16, 32), 100)
    assert scores.tolist() == [list(range(3200, 0, -32))] * 16
    assert ids.tolist() == [list(range(999_999, 0, -10_000))] * 16
    return counted.peak


@pytest.mark.parametrize("sharding", SHARDINGS[:3])
def test_a_million_rows_take_under_a_tenth_of_one_ranks_score_matrix(sharding):
    assert 16 * 4096 * 4 < max(on_ranks(2, _peak_bytes, sharding)) < 16 * 1_000_000 * 4 / 10
