"""What a user does to a table's parameter holds, or is refused by name."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import SparseType
from torch import nn
from torch.ao.quantization import quantize_dynamic
from torch.distributed.utils import _sync_module_states
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrizations
from torchrec import DataType, EmbeddingBagCollection
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.shard import shard_modules
from torchrec.inference.modules import quantize_embeddings

import recplug
from tests.embedding.models import Batch, Model
from tests.embedding.twins import Case, T, Twin, assert_same_weights, collection, make_batch
from tests.ranks import logged_warnings, on_ranks

TABLES = T("a"), T("b"), T("c", dim=6), T("d", dim=12)
SHARDINGS = ["table_wise", "row_wise", "data_parallel"]


def config(sharding):
    return {"optimizer": {"name": "adagrad", "lr": 0.1, "eps": 0.01}, "tables": {"*": {"sharding": sharding}}}


class Towers(nn.Module):
    def __init__(self, nested):
        super().__init__()
        self.left = collection(TABLES)
        self.right = nn.Sequential(self.left) if nested else self.left
        self.head = nn.Linear(34, 1)

    def forward(self, left, right):
        return self.head(self.left(left).values() * self.right(right).values()).sum()


def _one_collection_under_two_names(sharding, nested):
    twin = copy.deepcopy(module := Towers(nested))
    model = recplug.shard(module, config(sharding))
    optimizer = torch.optim.Adagrad(twin.left.parameters(), lr=0.1, eps=0.01)
    for step in range(2):
        batches = [[make_batch(TABLES, 5, 10 * step + 2 * rank + side) for side in (0, 1)] for rank in (0, 1)]
        model(*batches[dist.get_rank()]).backward()
        optimizer.zero_grad()
        (sum(twin(*each) for each in batches) / 2).backward()
        optimizer.step()
    assert_same_weights(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("sharding", SHARDINGS)
@pytest.mark.parametrize("nested", [False, True])
def test_one_collection_under_two_names_stays_tied_and_steps_once(sharding, nested):
    on_ranks(2, _one_collection_under_two_names, sharding, nested)


def _changed_before(change):
    model = nn.ModuleDict({"one": collection(TABLES), "two": collection(TABLES[:1]), "out": nn.Linear(8, 23)})
    bags = model["one"].embedding_bags
    if change == "tied inside":
        bags["b"].weight = bags["a"].weight
    elif change == "tied across":
        model["two"].embedding_bags["a"].weight = bags["a"].weight
    elif change == "tied to a layer":
        model["out"].weight = bags["a"].weight
    elif change == "tied by data":
        model["out"].weight.data = bags["a"].weight.data
    elif change == "parametrized":
        parametrizations.weight_norm(bags["a"])
    elif change == "padding_idx":
        bags["a"].padding_idx = 0
    elif change == "bfloat16":
        bags["a"].bfloat16()
    elif change == "BF16":
        model["one"] = collection(TABLES, data_type=DataType.BF16)
    with pytest.raises(recplug.ConfigError) as raised:
        recplug.shard(model, config("table_wise"))
    return str(raised.value)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        *((f"tied {how}", "is tied") for how in ("inside", "across", "to a layer", "by data")),
        ("parametrized", "has a hook or a parametrization"),
        ("padding_idx", "has padding_idx"),
        ("bfloat16", "has weights of type torch.bfloat16"),
        ("BF16", "has weights of type BF16"),
    ],
)
def test_what_sharding_would_lose_is_refused_by_name(change, problem):
    assert all(each.startswith(f"table 'a' {problem}") for each in on_ranks(2, _changed_before, change))


def test_a_plan_for_a_collection_under_two_names_is_refused():
    with pytest.raises(recplug.ConfigError, match=r"right and left are the same module.*recplug\.shard"):
        recplug.plan(Towers(nested=False), world_size=2)


def _registered():
    """TorchRec plans, and shows a sharder only its collection."""

    def tied():
        model = nn.ModuleDict({"one": collection(TABLES[:1]), "out": nn.Linear(8, 23)})
        model["out"].weight = model["one"].embedding_bags["a"].weight
        return model

    recplug.register()
    try:
        for shard in (DistributedModelParallel, shard_modules):
            with pytest.raises(recplug.ConfigError, match=r"table 'a' is tied.*out\.weight"):
                shard(tied())
        with pytest.raises(recplug.ConfigError, match="left and right are the same module"):
            DistributedModelParallel(Towers(nested=False))
        towers = DistributedModelParallel(Towers(nested=True)).module
        assert towers.left is towers.right[0] and recplug.wire_stats(towers).wire_bytes == 0
    finally:
        recplug.unregister()


def test_ties_across_modules_are_seen_under_register():
    on_ranks(2, _registered)


def _dense_ties_and_subclasses():
    class Own(EmbeddingBagCollection):
        pass

    layers = [nn.Linear(4, 4, device="meta") for _ in range(2)]
    layers[1].weight = layers[0].weight
    with logged_warnings() as said:
        module = nn.Sequential(*layers, collection(TABLES), Own(collection(TABLES).embedding_bag_configs()))
        recplug.shard(module, {"optimizer": {}})
    return layers[1].weight is layers[0].weight and not layers[0].weight.is_meta, said


def test_dense_ties_on_the_meta_device_stay_and_a_subclass_is_announced():
    ((tied, (said,)),) = on_ranks(1, _dense_ties_and_subclasses)
    assert tied and said.startswith("3 is a Own") and "not sharded" in said


def _freezing(sharding, folder):
    module = collection(TABLES)
    module.embedding_bags["b"].requires_grad_(False)
    fresh = copy.deepcopy(module)
    twin, model = Twin(module, Case(TABLES, config(sharding))), recplug.shard(module, config(sharding))
    batch = make_batch(TABLES, 6, seed=0)

    def step(model):
        model(batch).values().square().sum().backward()

    for frozen in ("b", "abc", "", "d"):
        for each in (model.module, twin.module):
            for name, bag in each.embedding_bags.items():
                bag.weight.requires_grad = name not in frozen
        step(model)
        twin(batch)[1].square().sum().backward()
        twin.step(model.plan.plan[""])
        assert_same_weights(model.state_dict(), twin.module.state_dict())

    # The state of a table that was unfrozen on the way comes back in a model that starts with it frozen.
    recplug.save_checkpoint(folder, model)
    resumed = recplug.shard(fresh, config(sharding))
    recplug.load_checkpoint(folder, resumed)
    for each in (model, resumed):
        step(each.requires_grad_(True))
    torch.testing.assert_close(recplug.full_state_dict(resumed), recplug.full_state_dict(model))

    before, loss = recplug.full_state_dict(model), model(batch).values().sum()
    model.requires_grad_(False)
    loss.backward()
    torch.testing.assert_close(recplug.full_state_dict(model), before, rtol=0, atol=0)


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_a_table_stops_and_starts(sharding, tmp_path):
    on_ranks(2, _freezing, sharding, tmp_path)


def _changed_after(sharding):
    model = recplug.shard(collection(TABLES), config(sharding))
    holder, batch = model.module.embedding_bags["a"], make_batch(TABLES, 6, seed=0)
    for change in (
        model.bfloat16,
        model.module.half,
        holder.double,
        lambda: model.to("meta"),
        lambda: setattr(holder, "weight", nn.Parameter(torch.zeros(23, 8))),
        lambda: (model(batch).values().sum() + holder.weight.square().sum()).backward(),
    ):
        with pytest.raises(recplug.ConfigError, match="table 'a'"):
            change()
    model.float().to("cpu")
    holder.weight.data = torch.ones_like(holder.weight)
    assert torch.equal(model(batch)["a"][:, 0], batch["a"].lengths().float())


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_after_sharding_new_data_is_followed_and_the_rest_is_refused(sharding):
    on_ranks(2, _changed_after, sharding)


def _inside_another_ddp(sharding):
    twin, model = Model(TABLES), recplug.shard(Model(TABLES), config(sharding))
    wraps = [lambda each=each: DistributedDataParallel(each) for each in (model, nn.Sequential(model))]
    if sharding != "data_parallel":  # as Lightning does before it validates
        wraps.append(lambda: _sync_module_states(nn.Sequential(model), dist.group.WORLD, 2**20, 0, ()))
    for wrap in wraps:
        with pytest.raises(recplug.ConfigError, match=r"table 'a' is sharded.*accelerator\.prepare"):
            wrap()
    assert_same_weights(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_another_ddp_is_refused_before_it_overwrites_a_shard(sharding):
    on_ranks(2, _inside_another_ddp, sharding)


def _used_as_the_table(sharding):
    twin, model = collection(TABLES), recplug.shard(collection(TABLES), config(sharding))
    weight, h, ids = model.module.embedding_bags["a"].weight, torch.ones(2, 8), torch.tensor([3, 20])
    uses = [
        lambda weight: h @ weight.T,
        lambda weight: nn.functional.linear(h, weight=weight.detach()),
        lambda weight: (2 * weight.data.clone().cpu().double())[ids],
        lambda weight: nn.functional.embedding(ids, weight),
        lambda weight: nn.functional.normalize(weight),
        lambda weight: weight.mean(dim=0),
        lambda weight: weight.detach().numpy(),
        lambda weight: torch.save(weight, io.BytesIO()),
    ]
    if sharding == "data_parallel":
        for use in uses[:-1]:
            torch.testing.assert_close(use(weight), use(twin.embedding_bags["a"].weight))
        return
    if weight.numel():
        uses += [nn.init.xavier_uniform_, lambda weight: torch.ones(2, 1, 1) * weight]
    for use in (*uses, lambda weight: weight.data.__setitem__(0, 0)):
        with pytest.raises(recplug.ConfigError, match=r"table 'a' is sharded.*top_k\(model, 'a'.*full_state_dict"):
            use(weight)
    assert_same_weights(model.state_dict(), twin.state_dict(), rtol=0, atol=0)

    # What tools do to every parameter works on this rank's part.
    torch.save(torch.optim.Adagrad(model.parameters()).state_dict(), io.BytesIO())
    weight.data[:] = 2
    assert weight.isfinite().all() and torch.equal(weight, copy.deepcopy(weight)) and repr(weight)
    assert weight.detach().sum() == 2 * weight.numel() == sum(weight.flatten().tolist())


@pytest.mark.parametrize("sharding", [*SHARDINGS, "column_wise"])
def test_a_shard_cannot_be_used_as_if_it_were_the_table(sharding):
    on_ranks(2, _used_as_the_table, sharding)


def _aliases_of_a_padded_table(sharding):
    model, batch = recplug.shard(collection(TABLES), config(sharding)), make_batch(TABLES, 6, seed=0)
    weight = model.module.embedding_bags["c"].weight
    early = weight.data
    model.state_dict()
    late = weight.detach()
    early.fill_(1)
    pooled = model(batch)["c"]
    assert torch.equal(pooled[:, 0], batch["c"].lengths().float())
    pooled.sum().backward()
    assert torch.equal(late, weight) and torch.equal(early, weight) and late.min() < 1


@pytest.mark.parametrize("sharding", ["row_wise", "data_parallel"])
def test_a_padded_tables_data_stays_its_memory_across_a_state_dict(sharding):
    on_ranks(2, _aliases_of_a_padded_table, sharding)


def _quantized():
    twin, model = Model(TABLES), recplug.shard(Model(TABLES), config("row_wise"))
    for attempt in (
        lambda: quantize_dynamic(model, {nn.EmbeddingBag}, torch.quint8, inplace=True),
        lambda: quantize_dynamic(model.module, {"sparse"}, torch.quint8, inplace=True),
        lambda: quantize_embeddings(model, torch.qint8, inplace=True),
        lambda: quantize_dynamic(model, {nn.Linear}),
    ):
        with pytest.raises(recplug.ConfigError, match="full_state_dict"):
            attempt()
    for each in (model, twin):
        quantize_dynamic(each, {nn.Linear}, inplace=True)
    assert type(model.module.dense) is type(twin.dense) is not nn.Linear
    with torch.no_grad():
        torch.testing.assert_close(model(batch := Batch(make_batch(TABLES, 6, seed=0))), twin(batch))


def test_dense_layers_can_be_quantized_and_a_table_says_how():
    on_ranks(2, _quantized)


def _dtypes():
    module, batch = collection(TABLES).half(), make_batch(TABLES, 6, seed=0)
    expected = module(batch).values()
    model = recplug.shard(module, config("row_wise"), fused_params={"output_dtype": SparseType.BF16})
    values = model(batch).values()
    torch.testing.assert_close(values, expected.bfloat16(), rtol=2e-2, atol=1e-3)
    values.sum().backward()
    return {weight.dtype for weight in model.parameters()}


def test_a_cast_before_sharding_and_a_bf16_output_work():
    assert on_ranks(2, _dtypes) == [{torch.float16}] * 2


def _ranks_differ(what):
    rank, module = dist.get_rank(), collection(TABLES)
    settings = config("table_wise") | {"comm": {"forward": "mx4", "eval": "fp32"}}
    if what == "eps":
        settings["optimizer"]["eps"] += rank
    elif what == "order":
        settings["output_order"] = ["a", "b", "c", "d"][:: 1 - 2 * rank]
    with pytest.raises(recplug.ConfigError) as raised:
        model = DistributedModelParallel(
            module, plan=recplug.plan(module, settings), sharders=recplug.sharders(settings)
        )
        model.train(what != "mode" or rank == 0)
        model.module.embedding_bags["b"].requires_grad_(what != "frozen" or rank == 0)
        model(make_batch(TABLES, 6, seed=0))
    return str(raised.value)


@pytest.mark.parametrize(
    ("what", "subject"),
    [("eps", "the optimizer of table 'a'"), ("order", "output_order"), ("mode", "the mode"), ("frozen", "the frozen")],
)
def test_ranks_that_differ_all_raise(what, subject):
    assert all(each.startswith(f"ranks disagree on {subject}") for each in on_ranks(2, _ranks_differ, what))
