"""The one line inside whole training scripts: their arguments, groups, wrappers, tools and habits."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchrec import KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fused_embeddingbag import FusedEmbeddingBagCollectionSharder
from torchrec.distributed.model_parallel import DefaultDataParallelWrapper
from torchrec.distributed.train_pipeline import EvalPipelineSparseDist
from torchrec.inference.state_dict_transform import state_dict_to_device
from torchrec.metrics.rec_metric import RecTaskInfo
from torchrec.models.dlrm import DLRM
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

import recplug
from recplug.utils import distributed
from tests.embedding.cases import TABLES, mixed
from tests.embedding.models import Batch, Model, dense_optimizer
from tests.embedding.twins import T, assert_same_weights, collection, local_parts, make_batch, sequences
from tests.ranks import close_ranks, on_ranks

CPU = torch.device("cpu")


def batch_of(rank, step=0, tables=TABLES):
    return Batch(make_batch(tables, 4 + rank, 10 * step + 2 * rank))


def train_twin(twin, losses):
    """One step of SGD at 0.01 on the ranks' mean loss."""
    twin.zero_grad()
    (sum(losses) / len(losses)).backward()
    torch.optim.SGD(twin.parameters(), lr=0.01).step()


def _dmp_arguments():
    own = FusedEmbeddingBagCollectionSharder()
    fused = FusedEmbeddingBagCollection(collection([T("f")]).embedding_bag_configs(), torch.optim.SGD, {"lr": 0.1})
    module = nn.ModuleList([collection([T("a")]), sequences([T("s")]), fused])
    given = [EmbeddingBagCollectionSharder({"learning_rate": 0.25}), own]
    model = recplug.shard(module, fused_params={"learning_rate": 0.5}, sharders=given)
    recplug.wire_stats(model.module[0])
    return [group["lr"] for group in model.fused_optimizer.param_groups][:2], own in model.sharders


def test_shard_takes_fused_params_and_sharders():
    assert on_ranks(1, _dmp_arguments) == [([0.25, 0.5], True)]


def _on_a_subgroup(folder):
    group = dist.new_group([1, 2])
    if dist.get_rank() == 0:
        with pytest.raises(recplug.ConfigError, match="rank 0 is not in the process_group"):
            recplug.shard(Model(TABLES), process_group=group)
        return
    rank, config = group.rank(), mixed(2).config
    config["tables"]["free"] = {"sharding": "row_wise"}
    twin = Model(TABLES)
    try:
        model = recplug.shard(Model(TABLES), config, process_group=group)
        optimizer = dense_optimizer(model)
        own = [batch_of(rank)] * (1 + rank)
        for batch in recplug.in_step(own, lambda: Batch(make_batch(TABLES, 0, 0))):
            optimizer.zero_grad()
            model(batch)[0].backward()
            optimizer.step()
        train_twin(twin, [twin(batch_of(peer))[0] for peer in (0, 1)])
        train_twin(twin, [twin(batch_of(1))[0], 0])
        assert_same_weights(model.state_dict(), twin.state_dict())
        assert recplug.wire_stats(model).wire_bytes > 0

        metric = recplug.TWAMetric(2, rank, 1, [RecTaskInfo(name="t", tensor_name="t")], compute_on_all_ranks=True)
        metric.update(predictions=None, labels=None, weights=None, required_inputs={"t": torch.tensor([rank])})
        assert metric.compute()["twa-t|lifetime_twa"] == 0.5

        recplug.save_checkpoint(folder, model, optimizer)
        other = recplug.shard(Model(TABLES, seed=1), process_group=group)
        recplug.load_checkpoint(folder, other)
        torch.testing.assert_close(recplug.full_state_dict(other), {} if rank else dict(twin.state_dict()))
        assert recplug.plan(Model(TABLES), config, process_group=group).plan["sparse"]["last"].ranks == [1]
    finally:
        distributed.remember_model_group(dist.group.WORLD)  # the ranks serve other tests afterwards


def test_ranks_1_and_2_of_3_train_alone(tmp_path):
    on_ranks(3, _on_a_subgroup, tmp_path)


def _under_the_fake_backend():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    model = recplug.shard(Model(TABLES, device=torch.device("meta")), mixed(8).config)
    return model.module.sparse.embedding_bags["first"].weight.shape


def test_the_fake_backend_shards():
    try:
        assert on_ranks(1, _under_the_fake_backend) == [(23, 12)]
    finally:
        close_ranks(1)


def _accumulating():
    twin, model = Model(TABLES), recplug.shard(Model(TABLES), mixed(2, optimizer={"lr": 0}).config)
    optimizer = dense_optimizer(model)
    for _ in range(2):
        optimizer.zero_grad()
        with model.no_sync():
            model(batch_of(dist.get_rank()))[0].backward()
        model(batch_of(dist.get_rank(), 1))[0].backward()
        twin.zero_grad()
        (sum(twin(batch_of(rank, step))[0] for rank in (0, 1) for step in (0, 1)) / 2).backward()
        torch.testing.assert_close(model.module.dense.weight.grad, twin.dense.weight.grad)


def test_no_sync_around_the_first_micro_batch():
    on_ranks(2, _accumulating)


class TwoHeads(Model):
    def __init__(self):
        super().__init__(TABLES)
        self.other = copy.deepcopy(self.dense)

    def forward(self, batch, head, checkpointed=False):
        def loss(features):
            return (self.dense, self.other)[head](self.sparse(features).values()).square().sum()

        return checkpoint(loss, batch.features, use_reentrant=False) if checkpointed else loss(batch.features)


def _two_heads(checkpointed):
    wrapper = DefaultDataParallelWrapper(static_graph=False, find_unused_parameters=True)
    twin, model = TwoHeads(), recplug.shard(TwoHeads(), mixed(2).config, data_parallel_wrapper=wrapper)
    optimizer = dense_optimizer(model)
    for step in range(3):
        optimizer.zero_grad()
        model(batch_of(dist.get_rank(), step), step % 2, checkpointed).backward()
        optimizer.step()
        train_twin(twin, [twin(batch_of(rank, step), step % 2) for rank in (0, 1)])
    assert_same_weights(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("checkpointed", [False, True])
def test_two_heads_in_turn_through_a_wrapper(checkpointed):
    on_ranks(2, _two_heads, checkpointed)


def _registered_beside_stock_sharders():
    recplug.register()
    try:
        model = DistributedModelParallel(collection(TABLES[:1]), sharders=[EmbeddingBagCollectionSharder()])
    finally:
        recplug.unregister()
    with pytest.raises(recplug.ConfigError, match=r"TorchRec's own ShardedEmbeddingBagCollection.*`sharders=`"):
        recplug.wire_stats(model)


def test_wire_stats_names_a_stock_sharder():
    on_ranks(1, _registered_beside_stock_sharders)


def _from_stock():
    config, batch = mixed(2).config, batch_of(dist.get_rank())
    plan = recplug.plan(Model(TABLES), config)
    stock = DistributedModelParallel(Model(TABLES), plan=plan, sharders=[EmbeddingBagCollectionSharder()])
    order = stock.module.sparse(batch.features).keys()
    found = []
    for extra in ({}, {"output_order": order}):
        model = recplug.shard(Model(TABLES, seed=1), config | extra)
        model.load_state_dict(stock.state_dict())
        found.append(torch.allclose(model(batch)[0], stock(batch)[0]))
    pooled = model.module.sparse(batch.features).wait()
    assert pooled.keys() == order
    torch.testing.assert_close(pooled.to_dict(), stock.module.sparse(batch.features).wait().to_dict())
    return found


def test_output_order_keeps_a_stock_models_dense_weights_right():
    assert on_ranks(2, _from_stock) == [[False, True]] * 2


def _bad_order(order):
    with pytest.raises(recplug.ConfigError) as raised:
        recplug.shard(collection([T("user"), T("item")]), {"output_order": order})
    return str(raised.value)


@pytest.mark.parametrize(
    ("order", "problem"),
    [
        (["item"], "lacks 'user'"),
        (["item", "usr"], "did you mean 'user'"),
        (["item", "user", "item"], "more than once"),
    ],
)
def test_a_wrong_output_order_is_refused(order, problem):
    assert problem in on_ranks(1, _bad_order, order)[0]


def _evaluating():
    config = mixed(2, comm={"forward": "mx4", "backward": "mx4", "eval": "fp32"}).config
    model, exported, batch = recplug.shard(Model(TABLES), config), Model(TABLES, seed=1), batch_of(dist.get_rank())
    model(batch)[0].backward()
    exported.load_state_dict(distributed.from_rank_0(recplug.full_state_dict(model)))
    return [torch.allclose(model.train(mode)(batch)[1], exported(batch)[1], atol=1e-6) for mode in (True, False, True)]


def test_evaluation_sees_what_the_exported_model_will():
    assert on_ranks(2, _evaluating) == [[False, True, False]] * 2


def _evaluating_on_a_thread():
    model = recplug.shard(Model(TABLES), mixed(2).config).eval()
    pipeline, samples = EvalPipelineSparseDist(model, dense_optimizer(model), CPU), []
    own = [batch_of(dist.get_rank(), step) for step in range(3 + 4 * dist.get_rank())]
    batches = recplug.in_step(own, lambda: Batch(make_batch(TABLES, 0, 0)), look_ahead=2)
    with torch.no_grad(), pytest.raises(StopIteration):
        while True:
            samples.append(len(pipeline.progress(batches)))
    return samples


def test_in_step_feeds_a_pipeline_that_reads_on_a_thread():
    assert on_ranks(2, _evaluating_on_a_thread) == [[4, 4, 4, 0, 0, 0, 0], [5] * 7]


def _unchecked_id():
    tables = T("a", rows=10), T("b", rows=100)
    module = collection(tables)
    twin = copy.deepcopy(module)
    model = recplug.shard(module, {"check_inputs": False, "tables": {"b": {"sharding": "row_wise"}}})
    values = model(KeyedJaggedTensor(["a", "b"], torch.tensor([70, 3, 5]), lengths=torch.tensor([2, 1]))).values()
    expected = twin(KeyedJaggedTensor(["a", "b"], torch.tensor([3, 5]), lengths=torch.tensor([1, 1]))).values()
    torch.testing.assert_close(values, expected)
    values.sum().backward()
    train_twin(twin, [expected.sum()])
    assert_same_weights(model.state_dict(), twin.state_dict())
    return recplug.bad_id_counts(model)


def test_an_unchecked_bad_id_changes_nothing_outside_its_bag():
    assert on_ranks(2, _unchecked_id) == [{"a": 1, "b": 0}] * 2


def _padded_tables(sharding):
    tables = T("a", dim=6), T("b", dim=10)
    config = {"dedup": True, "optimizer": {"name": "adagrad"}, "tables": {"*": {"sharding": sharding}}}
    model, batch = recplug.shard(collection(tables), config), make_batch(tables, 9, 0)

    def poisoned(*args, empty=torch.empty, **options):
        made = empty(*args, **options)
        return made.fill_(torch.nan) if made.is_floating_point() else made

    with torch.autograd.set_detect_anomaly(True), mock.patch.object(torch, "empty", poisoned):
        model(batch).values().sum().backward()
    state, moments = model.state_dict(), model.fused_optimizer.state_dict()["state"]
    for entry in (*state.values(), *(each for own in moments.values() for each in own.values())):
        assert all(part.is_contiguous() for part, _ in local_parts(entry))
    assert_same_weights(
        state_dict_to_device(state, dist.group.WORLD, CPU), distributed.from_rank_0(recplug.full_state_dict(model))
    )

    # As with any table, writes into the state dict reach the model, and training shows in the state dict.
    for entry in state.values():
        for part, _ in local_parts(entry):
            part.view(-1).fill_(1)
    values = model(batch).values()
    assert torch.equal(values[:, 0], batch["a"].lengths().float())
    values.sum().backward()
    trained = distributed.from_rank_0(recplug.full_state_dict(model))
    assert_same_weights(state, trained)
    assert trained["embedding_bags.a.weight"].min() < 1


@pytest.mark.parametrize("sharding", ["table_wise", "row_wise", "column_wise", "data_parallel"])
def test_padding_is_invisible(sharding):
    on_ranks(2, _padded_tables, sharding)


def _skewed_replicated_sequences():
    tables = [T(f"t{index}") for index in range(40)]
    model = recplug.shard(
        sequences(tables), {"dedup": False, "tables": {"*": {"sharding": "data_parallel"}}, "backward_kernel": "fbgemm"}
    )
    sizes = []
    for tbe in model.module.tbes:
        tbe.module.register_forward_hook(lambda _, args, output: sizes.append(output.shape))
    lengths = torch.tensor([200] + 39 * [1])
    model(KeyedJaggedTensor([table.name for table in tables], torch.zeros(239).long(), lengths=lengths))
    return sizes


def test_replicated_sequences_look_up_a_row_for_each_id_and_no_more():
    assert on_ranks(2, _skewed_replicated_sequences) == [[(239, 8)]] * 2


def _graph_breaks():
    tables = T("a"), T("b")
    config, batch = {"tables": {"*": {"sharding": "table_wise"}}}, make_batch(tables, 4, 0)
    found = []
    for sharders in (recplug.sharders(config), [EmbeddingBagCollectionSharder()]):
        module = DLRM(collection(tables), 3, [8], [8, 1])
        model = DistributedModelParallel(module, plan=recplug.plan(module, config), sharders=sharders)
        expected = model(torch.ones(4, 3), batch)
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
        logits = torch.compile(model, backend="eager")(torch.ones(4, 3), batch)
        torch.testing.assert_close(logits, expected)
        logits.sum().backward()
        found.append(sum(torch._dynamo.utils.counters["graph_break"].values()))
    return found


def test_torch_compile_breaks_the_graph_no_more_than_under_stock():
    for ours, stock in on_ranks(2, _graph_breaks):
        assert ours <= min(stock, 8)
