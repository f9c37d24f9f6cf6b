"""Folders of plain torch.distributed.checkpoint, from stock models that go on training beside ours."""

import fsspec
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad
from torchrec.optim.warmup import WarmupOptimizer, WarmupPolicy, WarmupStage

import recplug
from tests.checkpoint.training import whole
from tests.embedding.models import Batch, Model, dense_optimizer
from tests.embedding.twins import T, make_batch
from tests.ranks import logged_warnings, on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

TABLES = T("a", dim=16), T("b", rows=5), T("c")
STOCK_PLAN = {"a": "column_wise", "b": "data_parallel", "c": "row_wise"}
FUSED = {"adagrad": EmbOptimType.EXACT_ADAGRAD, "rowwise_adagrad": EmbOptimType.EXACT_ROWWISE_ADAGRAD}
B = "sparse.embedding_bags.b.weight"


def adagrad(parameters, lr):
    return torch.optim.Adagrad(parameters, lr=lr, eps=0.01)


def batch_of(seed):
    """Stock needs one order of keys and one type of ids."""
    batch = make_batch(TABLES, 16, 2 * seed)
    return batch.permute([batch.keys().index(table.name) for table in TABLES])


def step(model, optimizer, seed):
    """Every rank has the same batch, so the step does not depend on the world size."""
    optimizer.zero_grad()
    model(Batch(batch_of(seed)))[0].backward()
    optimizer.step()


def keyed(model, kind, lr):
    return KeyedOptimizerWrapper(dict(in_backward_optimizer_filter(model.named_parameters())), lambda p: kind(p, lr))


def optimizer_for(layout, model, kind, lr):
    if layout in ("combined", "with groups"):
        return CombinedOptimizer([("tables", model.fused_optimizer), ("rest", keyed(model, kind, lr))])
    if layout == "one for tables":
        dense = dict(in_backward_optimizer_filter(model.named_parameters()))
        tables = {B: dense.pop(B)} if B in dense else {}
        parts = [KeyedOptimizerWrapper(tables, lambda p: RowWiseAdagrad(p, lr=lr, eps=0.01))] if tables else []
        return CombinedOptimizer([*parts, KeyedOptimizerWrapper(dense, lambda p: kind(p, lr))])
    if layout == "warm-up":
        return WarmupOptimizer(keyed(model, kind, lr), [WarmupStage(WarmupPolicy.LINEAR, 9, 0.1)], lr)
    return kind(model.parameters(), lr) if layout == "all parameters" else dense_optimizer(model, kind, lr)


class App:
    def __init__(self, model, optimizer):
        self.model, self.optimizer = model, optimizer

    def state_dict(self):
        parts = {"net": self.model, "tables": self.model.fused_optimizer, "rest": self.optimizer}
        return {name: part.state_dict() for name, part in parts.items()} | {"seen": [torch.tensor(7), {"rows": 3}]}

    def load_state_dict(self, state):
        raise NotImplementedError


def _stock(folder, layout, name="adagrad", kind=adagrad):
    """Returns its order of columns, and its weights at the save and one step later."""
    module = Model(TABLES)
    plan = recplug.plan(module, {"tables": {table: {"sharding": each} for table, each in STOCK_PLAN.items()}})
    sharder = EmbeddingBagCollectionSharder({"optimizer": FUSED[name], "learning_rate": 0.1, "eps": 0.01})
    model = DistributedModelParallel(module, plan=plan, sharders=[sharder])
    optimizer = optimizer_for(layout, model, kind, 0.1)
    step(model, optimizer, 0)
    if layout == "alone":
        state = model.state_dict()
    elif layout == "combined":
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 1}
    elif layout == "with groups":
        optimizer.save_param_groups(True)
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    elif layout == "stateful":
        state = {"app": App(model, optimizer)}
    else:
        state = {"m": model.state_dict(), "f": model.fused_optimizer.state_dict(), "o": optimizer.state_dict()}
    dcp.save(state, checkpoint_id=folder)
    order, saved = module.sparse(batch_of(0)).keys(), whole(model)
    step(model, optimizer, 1)
    return order, saved, whole(model)


def ours(order, name="adagrad", tables=TABLES, **entries):
    plan = {"a": {"sharding": "column_wise", "ranks": [1, 0]}, "b": {"sharding": "data_parallel"}} | entries
    config = {"optimizer": {"name": name, "lr": 0.1, "eps": 0.01}, "tables": plan}
    return recplug.shard(Model(tables, seed=1), config | ({"output_order": order} if order else {}))


def _load_and_go_on(folder, order, layout, name="adagrad", kind=adagrad, lr=0.1, **entries):
    model = ours(order, name, **entries)
    optimizer = optimizer_for(layout, model, kind, lr)
    with logged_warnings() as said:
        extra = recplug.load_checkpoint(folder, model, optimizer)
    step(model, optimizer, 1)
    return extra, said, whole(model)


ROW_WISE = {"sharding": "row_wise"}
EXTERNAL = {"sharding": "data_parallel", "optimizer": {"name": "external"}}


@pytest.mark.parametrize(
    ("layout", "world_size", "options", "extra"),
    [
        ("combined", 3, {"a": ROW_WISE, "b": ROW_WISE}, {"step": 1}),
        ("numbered", 2, {"lr": 9}, {}),
        ("all parameters", 2, {"lr": 9}, {}),
        ("stateful", 3, {"lr": 9, "b": EXTERNAL}, {"app": {"seen": [7, {"rows": 3}]}}),
        ("warm-up", 2, {"b": EXTERNAL}, {}),
    ],
)
def test_training_goes_on_as_under_stock(tmp_path, layout, world_size, options, extra):
    order, _, expected = on_ranks(2, _stock, tmp_path, layout)[0]
    for found in on_ranks(world_size, _load_and_go_on, tmp_path, order, layout, **options):
        assert found[:2] == (extra, [])
        torch.testing.assert_close(found[2], expected, rtol=1e-4, atol=1e-4)


def test_a_combined_optimizers_state_dict_may_have_groups(tmp_path):
    order, _, expected = on_ranks(2, _stock, tmp_path, "with groups")[0]
    _, said, found = on_ranks(2, _load_and_go_on, tmp_path, order, "with groups")[0]
    assert all("keeps its learning rates" in each for each in said)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_row_wise_adagrad_goes_on_under_another_plan(tmp_path):
    order, _, expected = on_ranks(2, _stock, tmp_path, "one for tables", "rowwise_adagrad")[0]
    plan = {"b": ROW_WISE, "c": {"sharding": "table_wise", "rank": 2}}
    for _, said, found in on_ranks(3, _load_and_go_on, tmp_path, order, "one for tables", "rowwise_adagrad", **plan):
        assert said == []
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def _state_in_larger_tables(folder, order):
    model = ours(order, "rowwise_adagrad", (T("a", 16, 40), T("b", rows=9), T("c")), a=ROW_WISE)
    recplug.load_checkpoint(folder, model, grow_tables=True)
    state = model.fused_optimizer.state_dict()["state"]
    return state["sparse.embedding_bags.a.weight"]["a.momentum1"].local_shards()[0].tensor, state[B]["b.momentum1"]


def test_row_state_is_the_mean_over_saved_columns_also_in_a_larger_table(tmp_path):
    order, *_ = on_ranks(2, _stock, tmp_path, "combined", "rowwise_adagrad")[0]
    a, b = torch.zeros(2 * 23), torch.zeros(5, 8)
    names = "optimizer.state.tables.sparse.embedding_bags.a.weight.a.momentum1", f"optimizer.state.rest.{B}.sum"
    dcp.load(dict(zip(names, (a, b), strict=True)), checkpoint_id=tmp_path, no_dist=True)
    (first, found_b), (second, _) = on_ranks(2, _state_in_larger_tables, tmp_path, order)
    assert a.any() and b.any()
    torch.testing.assert_close(torch.cat([first, second]), torch.cat([a.view(2, 23).mean(0), torch.zeros(17)]))
    torch.testing.assert_close(found_b, torch.cat([b.mean(1), torch.zeros(4)]))


def _load(folder, order, kind, name="adagrad", keep_rates=False, **entries):
    model = ours(order, name, **entries)
    before, error = whole(model), None
    with logged_warnings() as said:
        try:
            recplug.load_checkpoint(
                folder, model, kind and dense_optimizer(model, kind), keep_learning_rates=keep_rates
            )
        except recplug.InputError as refusal:
            error = str(refusal)
            torch.testing.assert_close(whole(model), before, rtol=0, atol=0)
    return error, "\n".join(said), whole(model)


def test_a_state_dict_alone_loads_and_warns_of_what_it_lacks(tmp_path):
    order, saved, _ = on_ranks(2, _stock, tmp_path, "alone")[0]
    for error, *_ in on_ranks(2, _load, tmp_path, order, torch.optim.Adam):
        assert "no optimizer state for sparse.embedding_bags.a.weight" in error and "weights_only=True" in error
    _, said, found = on_ranks(2, _load, tmp_path, order, torch.optim.Adam, keep_rates=True)[0]
    torch.testing.assert_close(found, saved, rtol=0, atol=0)
    assert "no optimizer state for dense.bias, dense.weight" in said


def test_other_optimizers_and_damage_are_named(tmp_path):
    order, *_ = on_ranks(2, _stock, tmp_path, "numbered", kind=torch.optim.Adam)[0]
    for error, *_ in on_ranks(2, _load, tmp_path, order, None):
        assert f"has ['exp_avg', 'exp_avg_sq'] for {B}" in error and "name: external" in error
    for error, *_ in on_ranks(2, _load, tmp_path, order, torch.optim.Adagrad, b=EXTERNAL):
        assert "is not that of this Adagrad" in error
    for error, *_ in on_ranks(2, _load, tmp_path, order, None, "rowwise_adagrad", b=EXTERNAL):
        assert "the optimizer state of sparse.embedding_bags.a.weight is ['momentum1']" in error
    data = tmp_path / "__1_0.distcp"
    data.write_bytes(data.read_bytes()[:-1])
    for error, *_ in on_ranks(2, _load, tmp_path, order, None):
        assert "__1_0.distcp is truncated" in error


def _adam_tables_from_get_state_dict(folder):
    """Tables that were all in a dense Adam. Every row is read, so a sparse Adam steps like it."""
    tables = [T("b", rows=2)]
    batch, plain = Batch(make_batch(tables, 16, 0)), Model(tables)
    optimizer = torch.optim.Adam(plain.parameters(), lr=0.05)
    model = recplug.shard(Model(tables, seed=1), {"optimizer": {"name": "adam"}})
    own = dense_optimizer(model, torch.optim.Adam, lr=9)

    def train(model, optimizer):
        optimizer.zero_grad()
        model(batch)[0].backward()
        optimizer.step()

    train(plain, optimizer)
    for flatten in (False, True):
        options = StateDictOptions(flatten_optimizer_state_dict=flatten)
        weights, state = get_state_dict(plain, optimizer, options=options)
        dcp.save({**weights, "optimizer": state, "step": torch.tensor(1)}, checkpoint_id=folder / str(flatten))
        dist.barrier()
        with logged_warnings() as said:
            assert recplug.load_checkpoint(folder / str(flatten), model, own) == {"step": 1}
        train(plain, optimizer)
        train(model, own)
        assert said == []
        torch.testing.assert_close(whole(model), dict(plain.state_dict()), rtol=1e-4, atol=1e-5)


def test_get_state_dict_with_adams_count_of_steps(tmp_path):
    on_ranks(2, _adam_tables_from_get_state_dict, tmp_path)


def test_a_plain_folder_at_a_url(tmp_path):
    saved, model = nn.Linear(2, 3), nn.Linear(2, 3)
    dcp.save({"model": saved.state_dict(), "ema": model.state_dict()}, checkpoint_id=tmp_path, no_dist=True)
    ema, url = {key: each.tolist() for key, each in model.state_dict().items()}, f"memory://{tmp_path.name}"
    for path in tmp_path.iterdir():
        fsspec.filesystem("memory").pipe_file(f"{url}/{path.name}", path.read_bytes())
    extra = recplug.load_checkpoint(url, model)
    assert {key: each.tolist() for key, each in extra["ema"].items()} == ema
    torch.testing.assert_close(model.state_dict(), saved.state_dict())


def _numbered(model):
    optimizer = torch.optim.Adagrad(list(model.parameters())[::-1])
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (lambda model: {"other": torch.ones(1)}, "none of its keys, such as 0.bias, 0.weight, but other"),
        (lambda model: {"a": model.state_dict(), "b": model.state_dict()}, r"under each of \['a.', 'b.'\]"),
        (lambda model: {"model": model.state_dict() | {"1.bias": torch.ones(1)}}, "only the checkpoint has 1.bias"),
        (lambda model: {"model": {"0.bias": torch.ones(3)}}, "only the model has 0.weight"),
        (_numbered, "'optimizer' numbers its 2 parameters"),
    ],
)
def test_what_cannot_be_matched_is_refused(tmp_path, state, message):
    dcp.save(state(nn.Sequential(nn.Linear(2, 3))), checkpoint_id=tmp_path, no_dist=True)
    model = nn.Sequential(nn.Linear(2, 3))
    before = {key: each.clone() for key, each in model.state_dict().items()}
    with pytest.raises(recplug.InputError, match=message):
        recplug.load_checkpoint(tmp_path, model, torch.optim.Adagrad(model.parameters()))
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)


def test_a_changed_weight_is_found_before_the_model_changes(tmp_path):
    model = nn.Linear(1, 1)
    dcp.save({"bias": torch.ones(1), "weight": (weight := torch.tensor([[1.2345]]))}, checkpoint_id=tmp_path)
    data, before = tmp_path / "__0_0.distcp", model.bias.item()
    data.write_bytes(data.read_bytes().replace(weight.numpy().tobytes(), bytes(4)))
    with pytest.raises(recplug.InputError, match=r"__0_0\.distcp is damaged: its checksum differs"):
        recplug.load_checkpoint(tmp_path, model)
    assert model.bias.item() == before


def test_settings_that_one_group_cannot_take_are_refused(tmp_path):
    model = nn.Linear(1, 1)
    saved = torch.optim.SGD([{"params": [model.weight], "lr": 0.5}, {"params": [model.bias], "lr": 0.25}])
    dcp.save(dict(zip("mo", get_state_dict(model, saved), strict=True)), checkpoint_id=tmp_path)
    with pytest.raises(recplug.InputError, match="bias, weight had different settings"):
        recplug.load_checkpoint(tmp_path, model, optimizer := torch.optim.SGD(model.parameters(), lr=9))
    recplug.load_checkpoint(tmp_path, model, optimizer, keep_learning_rates=True)
    assert optimizer.param_groups[0]["lr"] == 9


def test_a_plain_checkpoint_beside_our_own_is_refused(tmp_path):
    model = torch.nn.Linear(1, 1)
    recplug.save_checkpoint(tmp_path, model, extra={"step": 1})
    dcp.save({"model": model.state_dict(), "step": 2}, checkpoint_id=tmp_path)
    with pytest.raises(recplug.InputError, match=r"either may be the newer; remove \.metadata"):
        recplug.load_checkpoint(tmp_path, model)
    (tmp_path / ".metadata").unlink()
    assert recplug.load_checkpoint(tmp_path, model) == {"step": 1}
