"""Accumulation, clipping and loss scaling, against the unsharded model under torch's own optimizers."""

import copy
import math
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.utils.checkpoint import checkpoint
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.train_pipeline.gradient_accumulation import (
    GradientAccumulationConfig,
    GradientAccumulationWrapper,
)
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.clipping import GradientClipping, GradientClippingOptimizer
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.optim.warmup import WarmupOptimizer, WarmupPolicy, WarmupStage

import recplug
from recplug.embedding.optim.gradients import RowGradient
from tests.embedding.cases import TABLES, cases, mixed
from tests.embedding.models import Batch, Model, dense_optimizer
from tests.embedding.twins import T, assert_same_weights, collection, make_batch, sequences
from tests.ranks import logged_warnings, on_ranks

CPU = torch.device("cpu")
TORCH_OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, lr=0.1),
    "adagrad": partial(torch.optim.Adagrad, lr=0.1, eps=0.01),
    "rowwise_adagrad": partial(RowWiseAdagrad, lr=0.1, eps=0.01),
}


def block(name, **keys):
    return {"name": name, "lr": 0.1, **({} if name == "sgd" else {"eps": 0.01}), **keys}


def combined(model, make=TORCH_OPTIMIZERS["sgd"]):
    dense = KeyedOptimizerWrapper(dict(in_backward_optimizer_filter(model.named_parameters())), make)
    return CombinedOptimizer([model.fused_optimizer, dense])


class Spike(torch.autograd.Function):
    """Passes its input on, and multiplies only the gradient."""

    @staticmethod
    def forward(ctx, values, factor):
        ctx.factor = factor
        return values.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor, None


class Net(nn.Module):
    def __init__(self, case, sequence):
        super().__init__()
        self.sequence, self.keys = sequence, None
        self.sparse = sequences(case.tables) if sequence else collection(case.tables, case.weighted)
        width = case.tables[0].dim if sequence else sum(table.dim * len(table.keys) for table in case.tables)
        self.dense, self.bias = nn.Linear(width, 3), nn.Parameter(torch.zeros(3))

    def forward(self, batch, overflow=None):
        result = self.sparse(batch)
        values = torch.cat([each.values() for _, each in sorted(result.items())]) if self.sequence else result.values()
        values = Spike.apply(values, math.inf if overflow == "tables" else 1.0)
        return (self.dense(values) + Spike.apply(self.bias, math.inf if overflow == "dense" else 1.0)).sin().sum() / 4


LOOPS = st.fixed_dictionaries(
    {
        "micro_batches": st.sampled_from([2, 1, 3]),
        "max_norm": st.sampled_from([0.5, None, 1e6]),
        "max_gradient": st.sampled_from([None, None, 0.01]),
        "optimizer": st.sampled_from(["adagrad", "sgd"]),
        "combined": st.booleans(),
        "no_sync": st.booleans(),
        "attached": st.booleans(),
        # Its step, its rank, its micro-batch, and where it starts.
        "overflow": st.none()
        | st.tuples(st.integers(0, 2), st.integers(0, 2), st.integers(0, 2), st.sampled_from(["tables", "dense"])),
    }
)


def _train_beside_twin(case, sequence, manual, loop):
    rank, world_size = dist.get_rank(), dist.get_world_size()
    count, max_norm = (loop["micro_batches"], loop["max_norm"]) if manual else (1, None)
    optimizer_block = block(
        loop["optimizer"], step="manual" if manual else "backward", max_gradient=loop["max_gradient"]
    )
    twin, make = Net(case, sequence), TORCH_OPTIMIZERS[loop["optimizer"]]
    model, twin_optimizer = (
        recplug.shard(copy.deepcopy(twin), case.config | {"optimizer": optimizer_block}),
        make(twin.parameters()),
    )
    optimizers = [combined(model, make)] if loop["combined"] else [model.fused_optimizer, make(model.parameters())]
    scaler, twin_scaler = (
        torch.amp.GradScaler("cpu", 1024.0, growth_interval=2, enabled=bool(loop["overflow"])) for _ in range(2)
    )
    if loop.get("attached"):
        recplug.attach_scaler(model, scaler)

    def arguments(step, peer, index):
        at_step, on_rank, at_index, where = loop["overflow"] or (None, 0, 0, None)
        batch = make_batch(case.tables, 3 + peer, 100 * step + 10 * index + peer, case.weighted)
        return batch, where if (step, peer, index) == (at_step, on_rank % world_size, at_index % count) else None

    for step in range(4):
        for optimizer in (*optimizers, twin_optimizer):
            optimizer.zero_grad()
        for index in range(count):
            with model.no_sync() if loop["no_sync"] and index < count - 1 else nullcontext():
                scaler.scale(model(*arguments(step, rank, index))).backward()
            for peer in range(world_size):
                twin_scaler.scale(twin(*arguments(step, peer, index)) / world_size).backward()
        twin_scaler.unscale_(twin_optimizer)
        if max_norm:
            scaler.unscale_(optimizers[-1])
            norm, expected = (
                recplug.clip_grad_norm_(model, max_norm),
                nn.utils.clip_grad_norm_(twin.parameters(), max_norm),
            )
            torch.testing.assert_close(norm, expected.nan_to_num(math.inf, math.inf), rtol=1e-4, atol=0)
        if loop["max_gradient"]:
            nn.utils.clip_grad_value_(twin.sparse.parameters(), loop["max_gradient"])
        for optimizer in optimizers:
            scaler.step(optimizer)
        twin_scaler.step(twin_optimizer)
        scaler.update()
        twin_scaler.update()
        assert scaler.get_scale() == twin_scaler.get_scale()
        assert_same_weights(model.state_dict(), twin.state_dict(), rtol=1e-4, atol=2e-5)
    return scaler.get_scale()


@pytest.mark.parametrize(("world_size", "hosts"), [(1, 1), (2, 1), (2, 2), (3, 1)])
@settings(max_examples=16)
@given(data=st.data(), sequence=st.sampled_from([False, False, True]), manual=st.sampled_from([True, True, False]))
def test_drawn_loops_equal_the_unsharded_model(world_size, hosts, data, sequence, manual):
    case = data.draw(
        cases(world_size, hosts, sequence=sequence).filter(
            lambda each: not (each.weighted and any(t.mean for t in each.tables))
        )
    )
    on_ranks(world_size, _train_beside_twin, case, sequence, manual, data.draw(LOOPS))


@pytest.mark.parametrize("manual", [True, False])
@pytest.mark.parametrize("where", ["tables", "dense"])
@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_an_overflow_on_one_rank_skips_one_step_everywhere(world_size, where, manual):
    loop = {"micro_batches": 2, "max_norm": 0.5, "max_gradient": None, "optimizer": "adagrad", "no_sync": True}
    loop |= {"combined": where == "dense", "overflow": (1, 1, 0, where)}
    scales = on_ranks(world_size, _train_beside_twin, mixed(world_size, dedup=True), False, manual, loop)
    assert scales == [1024.0] * world_size  # halved at the second step, and doubled after the fourth


def batch_of(rank, step, tables=TABLES):
    return Batch(make_batch(tables, 4 + rank, 10 * step + 2 * rank))


def _overflow_on_the_wire(wire):
    config = {"comm": {"backward": wire}, "tables": {"*": {"sharding": "table_wise", "rank": 0}}, "optimizer": {}}
    model, scaler = recplug.shard(collection(TABLES), config), torch.amp.GradScaler("cpu", 2.0**20)
    recplug.attach_scaler(model, scaler)
    before = recplug.full_state_dict(model)
    factor = math.inf if wire != "fp16" and dist.get_rank() == 1 else 1.0
    scaler.scale(model(batch_of(dist.get_rank(), 0).features).values().sum() * factor).backward()
    scaler.step(model.fused_optimizer)
    scaler.update()
    torch.testing.assert_close(recplug.full_state_dict(model), before, rtol=0, atol=0)
    return scaler.get_scale()


@pytest.mark.parametrize("wire", ["fp16", "mx4", "mx8"])
def test_an_overflow_crosses_a_lossy_wire_and_reaches_a_rank_without_tables(wire):
    assert on_ranks(2, _overflow_on_the_wire, wire) == [2.0**19] * 2


def _overflow_outside_a_reentrant_checkpoint():
    model, scaler = recplug.shard(Model(TABLES), {"optimizer": {}}), torch.amp.GradScaler("cpu")
    recplug.attach_scaler(model, scaler)
    optimizer, before = dense_optimizer(model), recplug.full_state_dict(model)
    for factor in (math.inf, 1.0):
        bias = Spike.apply(model.module.dense.bias, factor)
        loss = checkpoint(
            lambda bias: model.module.sparse(batch_of(0, 0).features).values().sum() * bias, bias, use_reentrant=True
        )
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        after, key = recplug.full_state_dict(model), "sparse.embedding_bags.free.weight"
        assert torch.equal(after[key], before[key]) == (factor == math.inf)


def test_no_table_steps_before_the_outermost_backward_has_ended():
    on_ranks(1, _overflow_outside_a_reentrant_checkpoint)


def _through_a_pipeline(count):
    twin, rank = Model(TABLES), dist.get_rank()
    tables = {"copied*": {"sharding": "data_parallel"}, "*": {"sharding": "row_wise"}}
    model = recplug.shard(copy.deepcopy(twin), {"tables": tables, "optimizer": block("rowwise_adagrad", step="manual")})
    inner = GradientClippingOptimizer(combined(model, TORCH_OPTIMIZERS["adagrad"]))
    optimizer = WarmupOptimizer(
        inner, [WarmupStage(WarmupPolicy.CONSTANT, 1, 0.5), WarmupStage(WarmupPolicy.CONSTANT, 9, 0.25)], lr=0.1
    )
    pipeline = TrainPipelineSparseDist(model, optimizer, CPU)
    pipeline = GradientAccumulationWrapper(pipeline, optimizer, model, GradientAccumulationConfig(count > 1, count))
    source = iter([batch_of(rank, index) for index in range(3 * count)])
    twin_optimizers = [
        TORCH_OPTIMIZERS["rowwise_adagrad"](twin.sparse.parameters()),
        TORCH_OPTIMIZERS["adagrad"](twin.dense.parameters()),
    ]
    for step, rate in enumerate([0.05, 0.05, 0.025]):
        twin.zero_grad()
        for index in range(step * count, (step + 1) * count):
            pipeline.progress(source)
            (sum(twin(batch_of(peer, index))[0] for peer in range(2)) / 2).backward()
        for each in twin_optimizers:
            each.param_groups[0]["lr"] = rate
            each.step()
        assert_same_weights(model.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("count", [1, 3])
def test_manual_works_in_torchrecs_wrappers_and_pipelines(count):
    on_ranks(2, _through_a_pipeline, count)


def _dropped_gradients(plain):
    module, config = Model(TABLES), mixed(2, optimizer={"lr": 1, "step": "manual"}).config
    if plain:
        model = DistributedModelParallel(module, plan=recplug.plan(module, config), sharders=recplug.sharders(config))
    else:
        config["optimizer"] = {"step": "manual"}
        model = recplug.shard(module, config, fused_params={"learning_rate": 1})

    def changed(between, backwards=2):
        before = recplug.full_state_dict(model)
        for step in range(backwards):
            model(batch_of(dist.get_rank(), step))[0].backward()
        between()
        model.fused_optimizer.step()
        after = recplug.full_state_dict(model)
        return {key.split(".")[2] for key in before if not torch.equal(before[key], after[key])}

    everything = {table.name for table in TABLES} if dist.get_rank() == 0 else set()
    assert changed(lambda: None) == everything and not changed(lambda: None, backwards=0)
    for owner in (model, model.module, nn.ModuleList([model]), model.fused_optimizer, combined(model)):
        assert not changed(owner.zero_grad)
    assert not changed(model.module.sparse.zero_grad) and not changed(partial(model.zero_grad, set_to_none=False))
    weight = model.module.sparse.embedding_bags["copied"].weight
    assert changed(partial(setattr, weight, "grad", None)) == everything - {"copied"}
    assert changed(model.module.dense.zero_grad) == everything
    for backwards, clip in ((1, False), (2, False), (2, True)):
        bags = model.module.sparse.requires_grad_().embedding_bags

        def freeze(clip=clip, bags=bags):
            if clip:
                recplug.clip_grad_norm_(model, 1.0)
            bags["copied"].requires_grad_(False)
            bags["wide"].requires_grad_(False)

        assert changed(freeze, backwards) == everything - {"copied", "wide"}


@pytest.mark.parametrize("plain", [False, True], ids=["shard", "plain DMP"])
def test_a_step_uses_the_gradients_once_and_zero_grad_or_freezing_drops_them(plain):
    on_ranks(2, _dropped_gradients, plain)


def _accumulated_rows():
    tables = [T("large", rows=100_000)]
    model = recplug.shard(collection(tables), {"optimizer": block("sgd", step="manual")})
    batches = [make_batch(tables, 8, seed % 3) for seed in range(30)]
    for batch in batches:
        model(batch).values().sum().backward()
    gradient = model.module.optimizers[0].accumulated.take()
    assert isinstance(gradient, RowGradient)
    assert gradient.values.shape == (len(torch.cat([batch["large"].values() for batch in batches]).unique()), 8)


def test_accumulation_keeps_one_row_for_each_that_was_read():
    on_ranks(1, _accumulated_rows)


ON_RANK_1 = {"*": {"sharding": "table_wise", "rank": 1}}  # so rank 0 has no part of any table
FEW = T("a"), T("b")


def few(**keys):
    return recplug.shard(Model(FEW), {"optimizer": block("sgd", **keys), "tables": ON_RANK_1})


def loss_of(model, step=0):
    """Every rank has the same batch, so the unsharded model needs only that one."""
    return model(batch_of(0, step, FEW))[0] / 10


def _scalers_unasked(kind):
    """Two models under one scaler, which comes late, is replaced, and goes. It steps only the dense layers."""
    models, twins = [few(), few()], [Model(FEW), Model(FEW)]
    dense = torch.optim.SGD([each for model in models for each in model.module.dense.parameters()], lr=0.1)
    twin_optimizer = TORCH_OPTIMIZERS["sgd"](nn.ModuleList(twins).parameters())
    stranger, first, second, none = kind("cpu"), kind("cpu"), kind("cpu", 8.0), kind("cpu", enabled=False)
    for step, scaler in enumerate([none, first, first, second, none]):
        stranger.scale(torch.ones((), requires_grad=True)).backward()
        if scaler is none:  # or it would be unclear whether this backward starts from the stranger's gradients
            stranger.update(4.0)
        dense.zero_grad(), twin_optimizer.zero_grad()
        torch.autograd.backward(scaler.scale([loss_of(model, step) for model in models]))
        scaler.step(dense)
        scaler.update()
        sum(loss_of(twin, step) for twin in twins).backward()
        twin_optimizer.step()
        for model, twin in zip(models, twins, strict=True):
            assert_same_weights(model.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", [torch.amp.GradScaler, ShardedGradScaler])
def test_each_backward_is_unscaled_by_the_scaler_that_it_came_through(kind):
    on_ranks(2, _scalers_unasked, kind)


def _unclear_scalers():
    model, twin, ours, other = few(), Model(FEW), torch.amp.GradScaler("cpu", 8.0), torch.amp.GradScaler("cpu")

    def backward():
        (ours.scale(loss_of(model)) + other.scale(torch.ones((), requires_grad=True))).backward()

    with pytest.raises(recplug.ConfigError, match=r"several GradScalers.*attach_scaler"):
        backward()
    model = few()
    recplug.attach_scaler(model, ours)
    backward()
    loss_of(twin).backward()
    TORCH_OPTIMIZERS["sgd"](twin.sparse.parameters()).step()
    ours.update(8.0)
    with pytest.raises(recplug.ConfigError, match="the loss did not go through its `scale`"):
        (loss_of(model) * 8).backward()
    assert_same_weights(model.state_dict(), twin.state_dict())


def test_a_backward_whose_scaler_is_unclear_is_refused():
    on_ranks(2, _unclear_scalers)


def _backward_in_two_parts():
    """As in gradient caching, a second backward starts from the scaled gradients of the first."""

    def train(attached):
        module, scaler = collection(FEW), torch.amp.GradScaler("cpu")
        model = recplug.shard(copy.deepcopy(module), {"optimizer": block("sgd"), "tables": ON_RANK_1})
        if attached is not None:
            recplug.attach_scaler(model, scaler if attached else torch.amp.GradScaler("cpu", enabled=False))
        values = model(features := batch_of(0, 0, FEW).features).values()
        cached = values.detach().requires_grad_()
        scaler.scale(cached.sin().sum()).backward()
        with pytest.raises(recplug.ConfigError, match=r"unclear.*attach_scaler") if attached is None else nullcontext():
            values.backward(cached.grad if attached else cached.grad / scaler.get_scale())
        if attached is not None:
            module(features).values().sin().sum().backward()
            TORCH_OPTIMIZERS["sgd"](module.parameters()).step()
        assert_same_weights(model.state_dict(), module.state_dict())

    train(None), train(True), train(False)


def test_a_backward_that_may_start_from_scaled_gradients_needs_its_scaler_named():
    on_ranks(2, _backward_in_two_parts)


def _misused_clipping():
    with pytest.raises(recplug.ConfigError, match=r"table 'a' steps in backward.*optimizer\.max_gradient"):
        recplug.clip_grad_norm_(few(), 1.0)
    model, scaler = few(step="manual"), torch.amp.GradScaler("cpu")
    both, before = combined(model), recplug.full_state_dict(model)
    scaler.scale(loss_of(model)).backward()
    with pytest.raises(recplug.ConfigError, match=r"call scaler\.unscale_"):
        recplug.clip_grad_norm_(model, 1.0)
    scaler.unscale_(both)
    for clip in (
        lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.01),
        lambda: nn.utils.clip_grad_norm_([each for group in both.param_groups for each in group["params"]], 0.01),
        lambda: nn.utils.clip_grad_value_(model.parameters(), 0.01),
        lambda: nn.utils.clip_grads_with_norm_(model.parameters(), 0.01, torch.tensor(1.0)),
        GradientClippingOptimizer(both, GradientClipping.NORM).step,
        GradientClippingOptimizer(both, GradientClipping.VALUE).step,
    ):
        with pytest.raises(recplug.ConfigError, match=r"table 'a' .* recplug\.clip_grad_norm_"):
            clip()
    torch.testing.assert_close(recplug.full_state_dict(model), before, rtol=0, atol=0)
    assert nn.utils.clip_grad_norm_(model.module.dense.parameters(), 0.01) > 0.01

    model, twin = few(step="manual", max_gradient=0.01), Model(FEW)
    for each, optimizer in ((model, combined(model)), (twin, TORCH_OPTIMIZERS["sgd"](twin.parameters()))):
        loss_of(each).backward()
        nn.utils.clip_grad_value_(each.parameters(), 0.01)
        optimizer.step()
    assert_same_weights(model.state_dict(), twin.state_dict())


def test_clipping_that_would_miss_the_tables_is_refused():
    on_ranks(2, _misused_clipping)


def _loop(steps_tables, frozen=False):
    model = few(step="manual")
    model.module.sparse.requires_grad_(not frozen)
    dense = dense_optimizer(model, lr=0)
    for _ in range(2):
        loss_of(model).backward()
        loss_of(model).backward()
        dense.step()
        if steps_tables:
            model.fused_optimizer.step()


def _loops():
    _loop(True), _loop(False, frozen=True)
    with pytest.raises(recplug.ConfigError, match=r"table 'a' .* only when model\.fused_optimizer steps"):
        _loop(False)


def test_a_loop_that_never_steps_manual_tables_is_refused():
    on_ranks(2, _loops)


def _steps_with_a_closure(micro_batches):
    """As in Lightning, the last micro-batch runs inside the optimizer's step."""
    model, twin = few(step="manual"), Model(FEW)
    tables, dense = (each for _, each in combined(model).optimizers)

    def train(net, optimizer):
        for step in range(2):
            optimizer.zero_grad()
            for index in range(1, micro_batches):
                loss_of(net, 2 + index).backward()
            optimizer.step(closure=lambda step=step: loss_of(net, step).backward())

    with pytest.raises(recplug.ConfigError, match=r"table 'a' .* before the closure.*\[dense, model"):
        train(model, CombinedOptimizer([tables, dense]))
    train(model, CombinedOptimizer([dense, tables]))
    train(twin, TORCH_OPTIMIZERS["sgd"](twin.parameters()))
    assert_same_weights(model.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-5)
    with pytest.raises(recplug.ConfigError, match=r"only when model\.fused_optimizer steps"):
        train(forgotten := few(step="manual"), dense_optimizer(forgotten))


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_manual_tables_step_after_a_closure_or_refuse(micro_batches):
    on_ranks(2, _steps_with_a_closure, micro_batches)


def _unusual_loop(step, where):
    """The bias is in no optimizer, each optimizer is zeroed right after its step, and Adam is torch's fused one."""
    net = Net(mixed(1), sequence=False)
    model, scaler = recplug.shard(net, {"optimizer": block("sgd", step=step)}), torch.amp.GradScaler("cpu", 1024.0)
    recplug.attach_scaler(model, scaler)
    dense, moved = torch.optim.Adam(net.dense.parameters(), fused=True), []
    with logged_warnings() as said:
        for index in range(3):
            before = recplug.full_state_dict(model)
            scaler.scale(model(make_batch(TABLES, 4, index), None if index else where)).backward()
            for optimizer in (model.fused_optimizer, dense):
                scaler.step(optimizer)
                optimizer.zero_grad()
            scaler.update()
            moved.append(
                sum(not torch.equal(each, before[key]) for key, each in recplug.full_state_dict(model).items())
            )
    return moved, scaler.get_scale(), said


@pytest.mark.parametrize("step", ["backward", "manual"])
@pytest.mark.parametrize("where", ["tables", "dense"])
def test_an_overflow_skips_exactly_one_step_of_an_unusual_loop(step, where):
    assert on_ranks(1, _unusual_loop, step, where) == [([0, len(TABLES) + 2, len(TABLES) + 2], 512.0, [])]
