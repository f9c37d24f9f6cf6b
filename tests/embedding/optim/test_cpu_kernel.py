"""recplug's CPU lookup and backward, against their plain-torch reference and against torch's optimizers."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.split_table_batched_embeddings_ops_training import CounterBasedRegularizationDefinition, WeightDecayMode
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import DataType, KeyedJaggedTensor
from torchrec.optim import RowWiseAdagrad

import recplug
from recplug.embedding.optim.arguments import ROWWISE
from recplug.kernels import optimizers
from recplug.kernels.cpu import threads, transpose
from recplug.kernels.cpu.bag_sums import IndexedBags, step_rows, store_sums
from recplug.utils.arrays import bounds_of, ints
from recplug.utils.buffers import BufferPool
from tests.embedding.twins import T, assert_same_weights, collection, local_parts, make_batch
from tests.ranks import on_ranks

SETTINGS = optimizers.Settings(0.1, 0.01, 0.8, 0.9, 0.25, 0.0, 0.36, 0.19, 0)


def _look_up_and_step(name, dtype, index_type, pooling, width, shapes, seed, thread_count):
    """`shapes` has each table's rows and bags. Returns what the kernels give, and what plain torch gives."""
    torch.manual_seed(seed)
    row_bounds, bag_bounds = (bounds_of(ints(each)) for each in zip(*shapes, strict=True))
    lengths = [torch.randint(6, (bags,)) for _, bags in shapes]
    ids = [torch.randint(rows, (int(each.sum()),)) for (rows, _), each in zip(shapes, lengths, strict=True)]
    rows = torch.cat([each + first for each, first in zip(ids, row_bounds, strict=False)])
    lengths, ids = torch.cat(lengths), torch.cat(ids).to(index_type)
    offsets = torch.from_numpy(bounds_of(lengths.numpy())).to(index_type)
    weights = torch.rand(len(ids)) if pooling == "weighted" else None
    table, gradient = torch.randn(row_bounds[-1], width).to(dtype), torch.randn(len(lengths), width)
    state = [torch.rand(table.shape[: 2 - per_row]) for per_row in optimizers.STATE[name].values()]
    numbers = SETTINGS._replace(
        width=width, l2=0.25 * (name == "rowwise_adagrad"), decay=0.5 * ("a" in name and name != "adagrad")
    )

    whole, expected_state = table.float().clone().requires_grad_(), copy.deepcopy(state)
    mode = "mean" if pooling == "mean" else "sum"
    sums = torch.nn.functional.embedding_bag(rows, whole, offsets[:-1].long(), mode=mode, per_sample_weights=weights)
    sums.backward(gradient)
    expected_table, read = table.clone(), rows.unique()

    def seeds(rows):
        return rows * 2**27 if dtype == torch.float16 else None

    if len(read):
        optimizers.update(name, expected_table, expected_state, read, whole.grad[read], numbers, seeds(read))

    gradient[lengths == 0] = torch.nan
    runs = np.stack([bag_bounds[:-1], np.diff(bag_bounds), row_bounds[:-1]], axis=1)
    with mock.patch.object(threads, "VALUES_PER_THREAD", 1), mock.patch("torch.get_num_threads", lambda: thread_count):
        found = store_sums(IndexedBags(ids, offsets, weights, runs), table, torch.empty_like(gradient), mode == "mean")
        read, readers = transpose.transposed(
            ids, offsets, weights, mode == "mean", bag_bounds, row_bounds, BufferPool(1)
        )
        step_rows(name, readers, gradient, read, table, state, numbers, seeds(read))
    return [found, table, *state], [sums.detach(), expected_table, *expected_state]


@pytest.mark.parametrize("name", optimizers.STATE)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@settings(max_examples=25)
@given(
    index_type=st.sampled_from([torch.int32, torch.int64]),
    pooling=st.sampled_from(["sum", "mean", "weighted"]),
    width=st.sampled_from([252, 4, 16, 128, 280]),
    shapes=st.lists(st.tuples(st.sampled_from([3, 1, 40, 9000]), st.sampled_from([30, 0, 1])), min_size=1, max_size=3),
    seed=st.integers(0, 99),
)
def test_the_kernels_equal_their_reference_on_any_threads(name, dtype, index_type, pooling, width, shapes, seed):
    found, expected = _look_up_and_step(name, dtype, index_type, pooling, width, shapes, seed, 1)
    for one, other in zip(found, expected, strict=True):
        torch.testing.assert_close(one, other, rtol=1e-4 if one.dtype == torch.float32 else 2e-3, atol=1e-5)
    again, _ = _look_up_and_step(name, dtype, index_type, pooling, width, shapes, seed, 3)
    torch.testing.assert_close(again, found, rtol=0, atol=0)


def test_stochastic_rounding_is_unbiased_and_has_its_references_bits():
    wanted = torch.tensor([0.49993, -1.0004, 3e-8, -6e-5, 60001, 0.5, 0, torch.inf, torch.nan])
    values, rows = wanted[:, None].repeat(1, 20_004), torch.arange(len(wanted))
    table, seeds, each = torch.zeros_like(values).half(), rows * 2**30 - 7, torch.arange(len(rows) + 1)
    readers = IndexedBags(each[:-1], each, None, np.array([[0, len(rows), 0]]))
    step_rows("sgd", readers, -values, rows, table, [], SETTINGS._replace(lr=1), seeds)
    torch.testing.assert_close(table, optimizers.round_stochastically(values, seeds), rtol=0, atol=0, equal_nan=True)
    spacing = torch.tensor([2**-12, 2**-10, 2**-24, 2**-24, 32, 0, 0])
    errors = table[:7].double() - values[:7]
    assert (errors.abs().amax(dim=1) <= spacing).all() and (errors.mean(dim=1).abs() <= spacing / 70).all()
    assert table[7].isinf().all() and table[8].isnan().all()


def _small_steps(kernel, sharding, resumed_as, steps, folder, **params):
    tables = T("t", dim=16, rows=8), T("u", dim=6, rows=8)
    batch = KeyedJaggedTensor(["t", "u"], torch.arange(16) % 8, lengths=torch.tensor([8, 8]))

    def shard(sharding):
        module = collection(tables, data_type=DataType.FP16, init_fn=lambda weight: weight.data.fill_(0.5))
        config = {"backward_kernel": kernel, "optimizer": {"lr": 1e-4}, "tables": {"t": {"sharding": sharding}}}
        config["tables"]["u"] = {"sharding": "table_wise", "rank": 0}
        return recplug.shard(module, config, fused_params=params)

    model = shard(sharding)
    for step in range(steps):
        model(batch).values().sum().backward()
        if resumed_as and step == steps // 2:
            recplug.save_checkpoint(folder, model)
            recplug.load_checkpoint(folder, model := shard(resumed_as))
    return model(batch).values().detach(), recplug.full_state_dict(model)


def test_an_fp16_table_takes_steps_below_its_spacing():
    (sums, state), (other_sums, _) = on_ranks(2, _small_steps, "auto", "data_parallel", None, 100, None)
    assert [each.float().mean().item() for each in state.values()] == pytest.approx([0.49, 0.49], abs=5e-4)
    assert torch.equal(sums, other_sums)
    _, state = on_ranks(2, _small_steps, "auto", "row_wise", None, 3, None, stochastic_rounding=False)[0]
    assert all((each == 0.5).all() for each in state.values())


@pytest.mark.parametrize(
    "way",
    [("auto", "row_wise", "column_wise"), ("fbgemm", "data_parallel", None), ("fbgemm", "row_wise", "table_wise")],
)
def test_the_rounding_repeats_under_any_kernel_and_plan_and_across_a_resume(way, tmp_path):
    _, expected = on_ranks(2, _small_steps, "auto", "table_wise", None, 6, None)[0]
    (sums, state), (other_sums, _) = on_ranks(2, _small_steps, *way, 6, tmp_path)
    torch.testing.assert_close(state, expected, rtol=0, atol=0)
    assert torch.equal(sums, other_sums) and all(len(each.unique()) > 3 for each in state.values())


def _decay_without_rounding():
    config = {"backward_kernel": "fbgemm", "optimizer": {"name": "rowwise_adagrad"}}
    params = {"weight_decay": 0.5, "weight_decay_mode": WeightDecayMode.L2}
    with pytest.raises(recplug.ConfigError, match=r"table 't' is FP16.*stochastic_rounding=False"):
        recplug.shard(collection([T("t")], data_type=DataType.FP16), config, fused_params=params)


def test_a_step_that_cannot_be_rounded_stochastically_is_refused():
    on_ranks(1, _decay_without_rounding)


def _beside_torch(kind, arguments, sharding, folder):
    """Every step reads every row, so that torch's dense optimizers do what the sparse ones do."""
    tables = [T("t", dim=6, rows=5)]

    def shard():
        module = collection(tables)
        _apply_optimizer_in_backward(kind, module.parameters(), dict(arguments))
        return recplug.shard(module, {"tables": {"t": {"sharding": sharding}}})

    model, twin = shard(), collection(tables)
    optimizer = kind(twin.parameters(), **arguments)
    batch = KeyedJaggedTensor(["t"], torch.tensor([0, 1, 1, 2, 3, 4]), lengths=torch.tensor([2, 4]))
    for step in range(4):
        (model(batch).values().sin() * (dist.get_rank() + 1)).sum().backward()
        optimizer.zero_grad()
        (twin(batch).values().sin() * 1.5).sum().backward()
        optimizer.step()
        if step == 1:
            recplug.save_checkpoint(folder, model)
            recplug.load_checkpoint(folder, model := shard())
    assert_same_weights(model.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("sharding", ["row_wise", "data_parallel"])
@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (torch.optim.Adam, {"lr": 0.1, "betas": (0.5, 0.75)}),
        (torch.optim.AdamW, {"lr": 0.1, "weight_decay": 0.3}),
        (RowWiseAdagrad, {"lr": 0.1, "weight_decay": 0.3}),
    ],
)
def test_padded_tables_train_and_resume_as_under_torchs_optimizers(kind, arguments, sharding, tmp_path):
    on_ranks(2, _beside_torch, kind, arguments, sharding, tmp_path)


def _state_of(name):
    model = recplug.shard(collection([T("t", dim=6)], data_type=DataType.FP16), {"optimizer": {"name": name}})
    model(make_batch([T("t")], 9, 0)).values().sum().backward()
    state = model.fused_optimizer.state_dict()["state"]["embedding_bags.t.weight"]
    assert all(part.any() and part.dtype == torch.float32 for each in state.values() for part, _ in local_parts(each))
    return {key: tuple(each.size()) for key, each in state.items()}


@pytest.mark.parametrize(("name", "second"), [("adam", (23, 6)), ("partial_rowwise_adam", (23,))])
def test_adams_state_has_the_names_that_torchrec_gives_it_on_cuda(name, second):
    assert on_ranks(1, _state_of, name) == [{"t.momentum1": (23, 6), "t.exp_avg_sq": second}]


def _decayed_by(kernel, mode):
    params = {"optimizer": ROWWISE, "learning_rate": 0.1, "weight_decay": 0.5, "weight_decay_mode": mode}
    params["stochastic_rounding"] = False
    if mode == WeightDecayMode.COUNTER:
        params["counter_based_regularization"] = CounterBasedRegularizationDefinition()
    model = recplug.shard(
        collection([T("t")], data_type=DataType.FP16), {"backward_kernel": kernel}, fused_params=params
    )
    for step in range(3):
        model(make_batch([T("t")], 9, step)).values().sum().backward()
    return recplug.full_state_dict(model), "recplug's backward" in repr(model)


@pytest.mark.parametrize("mode", [WeightDecayMode.L2, WeightDecayMode.DECOUPLE, WeightDecayMode.COUNTER])
def test_weight_decay_means_what_it_does_in_fbgemm(mode):
    ((own, is_own),), ((theirs, _),) = (on_ranks(1, _decayed_by, kernel, mode) for kernel in ("auto", "fbgemm"))
    torch.testing.assert_close(own, theirs, rtol=0, atol=2e-3)
    assert is_own == (mode != WeightDecayMode.COUNTER)


def _decay_after_sharding():
    tables = [T("a"), T("b")]
    plain = recplug.shard(collection(tables), {"optimizer": {"name": "rowwise_adagrad"}})
    with pytest.raises(recplug.ConfigError, match="without weight decay"):
        plain.fused_optimizer.update_hyper_parameters({"weight_decay": 0.5})


def test_a_decay_is_never_lost_without_a_word():
    on_ranks(1, _decay_after_sharding)
