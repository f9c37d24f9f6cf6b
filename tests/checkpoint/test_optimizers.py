"""A run that resumes goes on like an unbroken one, whatever optimizer it steps."""

from itertools import permutations
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.optim.lr_scheduler import LambdaLR
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.model_parallel import DataParallelWrapper
from torchrec.optim.clipping import GradientClipping, GradientClippingOptimizer
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.optim.warmup import WarmupOptimizer, WarmupPolicy, WarmupStage

import recplug
from recplug.checkpoint.optimizers import DenseState
from recplug.utils import compat
from tests.embedding.models import Batch, Model, dense_optimizer
from tests.embedding.twins import T, make_batch
from tests.ranks import logged_warnings, on_ranks

TABLES = T("a", dim=8), T("b", dim=8)
ON_RANK_1 = {"sharding": "table_wise", "rank": 1}  # which leaves rank 0 no fused part
ROW_WISE = {"sharding": "row_wise"}


def shard(entry=ROW_WISE, seed=0, name="adam", lr=0.1, frozen="", **options):
    torch.manual_seed(seed)
    module = Model(TABLES, seed=seed)
    module.dense = nn.Sequential(nn.Linear(16, 3), nn.Linear(3, 1))  # uneven shards, and empty ones
    for table in frozen:
        module.sparse.embedding_bags[table].requires_grad_(False)
    return recplug.shard(module, {"optimizer": {"name": name, "lr": lr}, "tables": {"*": entry}}, **options)


def train(model, optimizer, steps):
    """Every rank has the same batch, so a step does not depend on the world size."""
    for seed in steps:
        optimizer.zero_grad()
        model(Batch(make_batch(TABLES, 16, seed)))[0].backward()
        optimizer.step()
    return recplug.full_state_dict(model)


def rates(optimizer):
    return {round(group["lr"], 6) for group in optimizer.param_groups}


def warm(optimizer, lr, stages=(2, 8), **options):
    return WarmupOptimizer(optimizer, [WarmupStage(WarmupPolicy.LINEAR, end, 0.1) for end in stages], lr, **options)


def clip(optimizer):
    return GradientClippingOptimizer(optimizer, GradientClipping.VALUE, 0.5)


def keyed(model):
    return KeyedOptimizerWrapper(dict(in_backward_optimizer_filter(model.named_parameters())), torch.optim.Adam)


def both(model):
    return CombinedOptimizer([model.fused_optimizer, keyed(model)])


NESTINGS = {
    "warm-up of both": lambda model, lr: warm(both(model), lr),
    "warm-up of clipping": lambda model, lr: warm(clip(both(model)), lr),
    "clipping of warm-up": lambda model, lr: clip(warm(both(model), lr)),
    "a warm-up each": lambda model, lr: CombinedOptimizer(
        [("sparse", warm(model.fused_optimizer, lr)), ("dense", warm(clip(keyed(model)), lr / 2, (9,)))]
    ),
    "warm-up of a warm-up": lambda model, lr: warm(
        CombinedOptimizer([model.fused_optimizer, warm(keyed(model), 1, (9,))]), lr
    ),
}


def _resume(folder, nesting):
    model, *others = shard(ON_RANK_1), shard(ON_RANK_1, seed=1, lr=9), shard(seed=2, lr=9)
    optimizer = NESTINGS[nesting](model, 0.1)
    train(model, optimizer, range(3))
    recplug.save_checkpoint(folder, model, optimizer)
    expected = train(model, optimizer, range(3, 6))
    for other, tolerance in zip(others, (0, 1e-4), strict=True):
        recplug.load_checkpoint(folder, other, optimizer := NESTINGS[nesting](other, 7))
        torch.testing.assert_close(train(other, optimizer, range(3, 6)), expected, rtol=tolerance, atol=tolerance)
    with pytest.raises(recplug.InputError, match="its dense optimizer"):
        recplug.load_checkpoint(folder, model, dense_optimizer(model, torch.optim.Adagrad))
    return expected


@pytest.mark.parametrize("nesting", NESTINGS)
def test_wrappers_and_adams_count_resume_exactly(tmp_path, nesting):
    on_ranks(2, _resume, tmp_path, nesting)


def _resume_alone(folder):
    group = dist.new_group([0])
    if dist.get_rank() == 0:
        model = shard({"sharding": "data_parallel"}, seed=1, process_group=group)
        recplug.load_checkpoint(folder, model, optimizer := warm(both(model), 7))
        return train(model, optimizer, range(3, 6))


def test_a_warm_up_resumes_on_fewer_ranks(tmp_path):
    expected = on_ranks(2, _resume, tmp_path, "warm-up of both")[0]
    torch.testing.assert_close(on_ranks(2, _resume_alone, tmp_path)[0], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("keep_rates", "base"), [(False, 0.1), (True, 2)])
def test_a_warm_up_goes_on_from_its_step_under_other_stages(keep_rates, base):
    model = nn.Linear(1, 1)
    saved, new = (warm(CombinedOptimizer([keyed(model)]), *each) for each in ((0.1, (1, 2, 3)), (2, (10,))))
    for _ in range(5):
        saved.step()
    DenseState(model, new, ()).load(DenseState(model, saved, ()).save(), keep_rates)
    assert rates(new) == {round(base * 0.55, 6)}


def test_a_warm_up_on_one_side_only_is_refused_unless_the_rates_are_kept(tmp_path):
    model = nn.Linear(1, 1)
    for saved, new, message in (
        (warm(keyed(model), 0.1), keyed(model), "this one has none"),
        (keyed(model), warm(keyed(model), 0.1), "the saved one has none"),
        (warm(CombinedOptimizer([keyed(model)]), 0.1), keyed(model), "this one has none"),
        (keyed(model), warm(CombinedOptimizer([keyed(model)]), 0.1), "the saved one has none"),
    ):
        recplug.save_checkpoint(tmp_path, model, saved)
        before = rates(new)
        with pytest.raises(recplug.InputError, match=f"{message}.*keep_learning_rates"):
            recplug.load_checkpoint(tmp_path, model, new)
        recplug.load_checkpoint(tmp_path, model, new, keep_learning_rates=True)
        assert rates(new) == before


def _scheduled(folder):
    def build(a, b):
        tables = {"a": a, "b": b | {"optimizer": {"lr": 0.001}}}
        return recplug.shard(Model(TABLES), {"optimizer": {"lr": 0.1}, "tables": tables})

    def halving(model):
        return LambdaLR(model.fused_optimizer, lambda step: 0.5**step)

    def scheduled(model, scheduler, steps):
        for step in steps:
            weights = train(model, model.fused_optimizer, [step])
            scheduler.step()
        return weights

    model = build(on_rank_0 := {"sharding": "table_wise", "rank": 0}, ON_RANK_1)
    scheduled(model, scheduler := halving(model), range(2))
    recplug.save_checkpoint(folder, model, extra=scheduler.state_dict())
    expected = scheduled(model, scheduler, range(2, 4))
    for a, b in ((on_rank_0, ON_RANK_1), (ON_RANK_1, ON_RANK_1), (ROW_WISE, {"sharding": "data_parallel"})):
        model = build(a, b)
        if a is ROW_WISE:  # torch's other way to resume, from each group's `initial_lr`
            recplug.load_checkpoint(folder, model)
            scheduler = LambdaLR(model.fused_optimizer, lambda step: 0.5**step, last_epoch=1)
        else:
            (scheduler := halving(model)).load_state_dict(recplug.load_checkpoint(folder, model))
        bags, groups = model.module.sparse.embedding_bags, model.fused_optimizer.param_groups
        found = [(group["lr"], *map(id, group["params"])) for group in groups]
        assert found == [(0.1 / 4, id(bags["a"].weight)), (0.001 / 4, id(bags["b"].weight))]
        tolerance = 0 if a is on_rank_0 else 1e-5
        torch.testing.assert_close(scheduled(model, scheduler, range(2, 4)), expected, rtol=tolerance, atol=tolerance)


def test_a_scheduler_resumes_under_any_plan(tmp_path):
    on_ranks(2, _scheduled, tmp_path)


def test_state_outside_the_parameters_is_refused(tmp_path):
    optimizer = torch.optim.SGD((model := nn.Linear(1, 1)).parameters())
    optimizer.state["count"] = 3
    with pytest.raises(recplug.ConfigError, match="SGD has state that is no parameter's"):
        recplug.save_checkpoint(tmp_path, model, optimizer)


class Fsdp2(DataParallelWrapper):
    def wrap(self, dmp, env, device):
        fully_shard(dmp.module.dense, mesh=init_device_mesh("cpu", (env.world_size,)))


def _through_fsdp2(folder):
    """Each model takes one step and hands over to the next, which has state of its own by then."""
    unbroken = shard()
    expected = train(unbroken, warm(both(unbroken), 0.1), range(4))
    for step, wrapper in enumerate((Fsdp2(), Fsdp2(), None, Fsdp2())):
        model = shard(seed=step, data_parallel_wrapper=wrapper)
        optimizer = warm(both(model), 0.1)
        if step:
            train(model, optimizer, range(step - 1))
            recplug.load_checkpoint(folder, model, optimizer)
        assert isinstance(model.module.dense[0].weight, DTensor) == bool(wrapper)
        found = train(model, optimizer, [step])
        recplug.save_checkpoint(folder, model, optimizer)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)


def test_dense_layers_move_between_fsdp2_and_ddp(tmp_path):
    on_ranks(2, _through_fsdp2, tmp_path)


def _fsdp2_alone(folder):
    """No collection tells of the ranks here. The meshes are plain, none, and replicated."""

    def build(seed, mesh):
        torch.manual_seed(seed)
        model = nn.Linear(4, 3)
        if mesh:
            fully_shard(model, mesh=init_device_mesh("cpu", mesh, mesh_dim_names=("copies", "shards")[-len(mesh) :]))
        return model, torch.optim.Adam(model.parameters(), lr=0.1)

    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.arange(8.0).view(2, 4)).square().sum().backward()
        optimizer.step()

    unbroken = build(0, None)
    for index, mesh in enumerate([(2,), None, (2, 1), (2,)]):
        model, optimizer = build(index, mesh)
        if index:
            recplug.load_checkpoint(folder / str(index - 1), model, optimizer)
        step(model, optimizer), step(*unbroken)
        with torch.no_grad():
            model(torch.ones(4))  # an evaluation, which leaves the parameters whole
        if mesh or dist.get_rank() == 0:
            recplug.save_checkpoint(folder / str(index), model, optimizer)
        dist.barrier()
    found = {key: each.full_tensor() for key, each in model.state_dict().items()}
    torch.testing.assert_close(found, dict(unbroken[0].state_dict()))
    optimizer.state[model.weight]["row_sums"] = model.weight.detach().sum(1)
    with pytest.raises(recplug.ConfigError, match="row_sums of weight is a DTensor of another shape"):
        recplug.save_checkpoint(folder / "refused", model, optimizer)


def test_fsdp2_moves_between_meshes_and_an_unsharded_model(tmp_path):
    on_ranks(2, _fsdp2_alone, tmp_path)


@pytest.mark.parametrize("capturable", [False, True])
def test_state_follows_its_parameters_device(capturable):
    model, elsewhere = nn.Linear(2, 1), nn.Linear(2, 1, device="meta")
    saved, new = torch.optim.Adam(model.parameters()), torch.optim.Adam(elsewhere.parameters(), capturable=capturable)
    model(torch.ones(2)).backward()
    saved.step()
    DenseState(elsewhere, new, ()).load(DenseState(model, saved, ()).save())
    devices = {key: each.device.type for key, each in new.state[elsewhere.weight].items()}
    assert devices == {"exp_avg": "meta", "exp_avg_sq": "meta", "step": "meta" if capturable else "cpu"}
    assert new.param_groups[0]["capturable"] == capturable


def _stock_count(folder):
    """FBGEMM has no Adam for the CPU, but counts alike under row-wise Adagrad."""

    def stock(steps):
        module = Model(TABLES)
        sharder = EmbeddingBagCollectionSharder({"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD})
        plan = recplug.plan(module, {"tables": {"*": ROW_WISE}})
        model = DistributedModelParallel(module, plan=plan, sharders=[sharder])
        train(model, optimizer := warm(both(model), 0.1), range(steps))
        return model, optimizer

    saved, new = stock(3), stock(1)
    recplug.save_checkpoint(folder, *saved)
    recplug.load_checkpoint(folder, *new)
    torch.testing.assert_close(train(*new, [3]), train(*saved, [3]), rtol=0, atol=0)
    (tbe,) = (kernel.emb_module for kernel in compat.kernels(new[0].module.sparse))
    assert int(tbe.iter) == int(tbe.iter_cpu) == 4


def test_torchrecs_tables_keep_their_count_and_warm_up(tmp_path):
    on_ranks(2, _stock_count, tmp_path)


def _thawed(folder, entry, name):
    if entry:
        recplug.save_checkpoint(folder, shard(entry, name=name, frozen="b"))
    model = shard(seed=1, name=name)
    with logged_warnings() as said:
        recplug.load_checkpoint(folder, model)
    assert not [each for each in said if "optimizer" in each]
    state = model.fused_optimizer.state_dict()["state"]["sparse.embedding_bags.b.weight"]
    assert not any(each.local_tensor().any() for each in state.values())
    before, after = recplug.full_state_dict(model), train(model, dense_optimizer(model), [0])
    assert rates(model.fused_optimizer) == {0.1}
    assert not any(torch.equal(before[key], after[key]) for key in before)


@pytest.mark.parametrize("name", ["sgd", "adagrad"])
@pytest.mark.parametrize("entry", [ROW_WISE, {"sharding": "data_parallel"}])
def test_a_table_that_was_frozen_trains(tmp_path, entry, name):
    on_ranks(2, _thawed, tmp_path / "new", entry, name)


def _all_thawed(folder):
    recplug.save_checkpoint(folder, shard({"sharding": "data_parallel"}, name="adagrad", frozen="ab"))
    train(model := shard(seed=1, name="adagrad"), dense_optimizer(model), [0])
    recplug.load_checkpoint(folder, model)
    states = [each for state in model.fused_optimizer.state.values() for each in state.values()]
    assert len(states) == 2 and not any(each.local_tensor().any() for each in states)


def test_tables_that_were_all_frozen_and_data_parallel_load(tmp_path):
    on_ranks(2, _all_thawed, tmp_path)


def test_a_table_that_was_frozen_under_version_1_trains():
    """0.1.0 saved `shard(name="adagrad", frozen="b")` there, on one rank."""
    on_ranks(2, _thawed, Path(__file__).with_name("version_1_frozen"), None, "adagrad")


def _without_a_tables_state(folder):
    """TorchRec's sharder gives the data-parallel table no fused optimizer."""
    module, tables = Model(TABLES), {"a": ROW_WISE, "b": {"sharding": "data_parallel"}}
    sharder = EmbeddingBagCollectionSharder({"optimizer": EmbOptimType.EXACT_ADAGRAD})
    saved = DistributedModelParallel(module, plan=recplug.plan(module, {"tables": tables}), sharders=[sharder])
    recplug.save_checkpoint(folder, saved)
    model = recplug.shard(Model(TABLES, seed=1), {"optimizer": {"name": "adagrad"}, "tables": {"*": ON_RANK_1}})
    with pytest.raises(recplug.InputError, match=r"no optimizer state for \S*\.b\..*keep_learning_rates"):
        recplug.load_checkpoint(folder, model)
    recplug.load_checkpoint(folder, model, keep_learning_rates=True)
    torch.testing.assert_close(recplug.full_state_dict(model), recplug.full_state_dict(saved), rtol=0, atol=0)


def test_missing_state_of_a_table_that_was_not_frozen_is_refused(tmp_path):
    on_ranks(2, _without_a_tables_state, tmp_path)


def _plain_folder_with_groups(folder, stock):
    config = {"optimizer": {"name": "adagrad"}, "output_order": ["a", "b"]}
    config["tables"] = {"a": {"sharding": "table_wise", "rank": 0}, "b": ON_RANK_1}
    module, model = Model(TABLES), recplug.shard(Model(TABLES), config)
    sharder = EmbeddingBagCollectionSharder({"optimizer": EmbOptimType.EXACT_ADAGRAD}) if stock else None
    plan, sharders = recplug.plan(module, config), [sharder or recplug.RecplugSharder(config)]
    saved = DistributedModelParallel(module, plan=plan, sharders=sharders)
    saved.fused_optimizer.save_param_groups(True)
    saved.fused_optimizer.param_groups[0]["lr"] = 0.5
    dcp.save({"model": saved.state_dict(), "optimizer": saved.fused_optimizer.state_dict()}, checkpoint_id=folder)
    if stock:
        with pytest.raises(recplug.InputError, match="keep_learning_rates"):
            recplug.load_checkpoint(folder, model)
    recplug.load_checkpoint(folder, model, keep_learning_rates=stock)
    return rates(model.fused_optimizer)


@pytest.mark.parametrize(("stock", "rate"), [(False, 0.5), (True, 0.01)])
def test_a_plain_folders_rates_load_unless_its_ranks_had_other_groups(tmp_path, stock, rate):
    assert on_ranks(2, _plain_folder_with_groups, tmp_path, stock) == [{rate}] * 2


def test_a_warm_up_on_one_side_of_a_plain_folder_is_refused(tmp_path):
    model = nn.Linear(1, 1)
    for index, (saved, new) in enumerate(permutations([warm(keyed(model), 0.1), keyed(model)])):
        saved.step()
        state = {"model": model.state_dict(), "optimizer": saved.state_dict()}
        dcp.save(state, checkpoint_id=tmp_path / str(index), no_dist=True)
        with pytest.raises(recplug.InputError, match=r"(?i)warmup.*keep_learning_rates"):
            recplug.load_checkpoint(tmp_path / str(index), model, new)
    recplug.load_checkpoint(tmp_path / "0", model, new := warm(keyed(model), 0.1))
    assert rates(new) == {0.055}


def _paused(folder):
    model, new = shard(name="sgd"), shard(name="sgd")
    model.fused_optimizer.param_groups[0]["lr"] = 0
    recplug.save_checkpoint(folder, model)
    recplug.load_checkpoint(folder, new)
    assert rates(new.fused_optimizer) == {0}


def test_a_rate_of_0_is_not_taken_for_a_frozen_table(tmp_path):
    on_ranks(2, _paused, tmp_path)
