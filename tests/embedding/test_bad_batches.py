"""A bad batch on one rank raises on all of them, changes nothing, and leaves the model usable."""

import copy

import pytest
import torch
import torch.distributed as dist
from torchrec import KeyedJaggedTensor
from torchrec.distributed import TrainPipelineSparseDist

import recplug
from tests.embedding.models import Batch, Model, dense_optimizer
from tests.embedding.twins import T, assert_same_state, collection, make_batch, sequences
from tests.ranks import on_ranks

TABLES = T("a", rows=10), T("b", rows=10, mean=True), T("c", rows=10)
CONFIG = {
    "tables": {"a": {"sharding": "row_wise"}, "b": {"sharding": "table_wise"}, "c": {"sharding": "data_parallel"}}
}


def batch(ids=(1, 2, 3), lengths=(1, 1, 1), weights=None, keys="abc"):
    weights = None if weights is None else torch.tensor(weights)
    return KeyedJaggedTensor(list(keys), torch.tensor(ids), weights, torch.tensor(lengths))


BAD = {
    "id": (False, {"ids": (1, 2**32 + 5, 3)}, "feature 'b' on rank 1: id 4294967301 is outside table 'b'"),
    "negative length": (False, {"lengths": (2, 2, -1)}, "feature 'c' on rank 1: a bag has length -1"),
    "too few ids": (False, {"lengths": (1, 2, 1)}, "on rank 1: its lengths sum to 4, but it has 3 ids"),
    "too many ids": (False, {"lengths": (1, 0, 1)}, "on rank 1: its lengths sum to 2, but it has 3 ids"),
    "ragged": (False, {"lengths": (1, 1, 1, 0)}, "on rank 1: it has 4 lengths, for 3 keys"),
    "missing key": (False, {"keys": "abd"}, "feature 'c' on rank 1: it is not among the batch's keys"),
    "float ids": (False, {"ids": (1.0, 2.0, 3.0)}, "on rank 1: its ids are torch.float32"),
    "stray weights": (False, {"weights": (1.0, 1.0, 1.0)}, "on rank 1: it has weights, but the collection is not"),
    "no weights": (True, {}, "on rank 1: it has no weights"),
    "few weights": (True, {"weights": (1.0, 1.0)}, "on rank 1: it has 2 weights for 3 ids"),
    "nan weight": (True, {"weights": (1.0, torch.nan, 1.0)}, "feature 'b' on rank 1: a weight is nan"),
    "no batch": (False, None, "on rank 1: it is no usable KeyedJaggedTensor"),
}


def _good(step, weighted=False):
    return Batch(make_batch(TABLES, 4, 10 * step + dist.get_rank(), weighted))


def _step(model, optimizer, given):
    optimizer.zero_grad()
    model(given)[0].backward()
    optimizer.step()


def _bad_step_among_good_ones(name):
    weighted, arguments, _ = BAD[name]
    model, control = (recplug.shard(Model(TABLES, weighted=weighted), CONFIG) for _ in range(2))
    optimizers = dense_optimizer(model), dense_optimizer(control)
    bad = Batch(None if arguments is None else batch(**arguments))
    messages = set()
    for step in range(3):
        with pytest.raises(recplug.InputError) as raised:
            _step(model, optimizers[0], bad if dist.get_rank() == 1 else _good(9, weighted))
        messages.add(str(raised.value))
        for each, optimizer in zip((model, control), optimizers, strict=True):
            _step(each, optimizer, _good(step, weighted))
        assert_same_state(model.state_dict(), control.state_dict(), rtol=0, atol=0)
    return messages


@pytest.mark.parametrize("name", BAD)
def test_every_rank_raises_and_goes_on(name):
    for (message,) in on_ranks(2, _bad_step_among_good_ones, name):
        assert BAD[name][2] in message


def _bad_step_in_a_pipeline():
    model, control = (recplug.shard(Model(TABLES), CONFIG) for _ in range(2))
    steps = [_good(step) for step in range(5)]
    stream = iter([*steps[:2], Batch(batch(ids=(1, 2, 3 + 7 * dist.get_rank()))), *steps[2:]])
    pipeline = TrainPipelineSparseDist(model, dense_optimizer(model), torch.device("cpu"))
    pipeline.progress(stream)
    pipeline.progress(stream)
    with pytest.raises(recplug.InputError, match="feature 'c' on rank 1: id 10"):
        pipeline.progress(stream)
    pipeline = TrainPipelineSparseDist(pipeline.detach(), dense_optimizer(model), torch.device("cpu"))
    pipeline.progress(stream)  # the old pipeline had read two batches ahead
    for given in (*steps[:2], steps[4]):
        _step(control, dense_optimizer(control), given)
    assert_same_state(model.state_dict(), control.state_dict(), rtol=0, atol=0)


def test_a_pipeline_raises_on_every_rank_and_can_be_rebuilt():
    on_ranks(2, _bad_step_in_a_pipeline)


def _going_on(setting, make, weighted):
    module = make(TABLES, weighted=weighted) if make is collection else make(TABLES)
    twin = copy.deepcopy(module)
    model = recplug.shard(module, CONFIG | {"bad_ids": setting})
    weights = (1.0, 1.0, 1.0, 1.0, 1.0) if weighted else None
    given = model(batch((13, 4, -1, 5, 2**32), (2, 2, 1), weights and (2.0, 3.0, 1.0, 1.0, 4.0))).wait()
    if setting == "modulo":
        mended = batch((3, 4, 9, 5, 6), (2, 2, 1), weights and (2.0, 3.0, 1.0, 1.0, 4.0))
    else:
        mended = batch((4, 5), (1, 1, 0), weights and (3.0, 1.0))
    if weighted:
        twin.embedding_bags["b"].mode = "sum"
    expected = twin(mended)
    for key in "abc":
        if make is collection:
            torch.testing.assert_close(
                given[key], expected[key] / (len(mended["b"].values()) if weighted and key == "b" else 1)
            )
        else:
            torch.testing.assert_close(given[key].to_dense(), expected[key].to_dense())
    return recplug.bad_id_counts(model)


@pytest.mark.parametrize("setting", ["modulo", "drop"])
@pytest.mark.parametrize(("make", "weighted"), [(collection, False), (collection, True), (sequences, False)])
def test_bad_ids_can_be_mended_and_are_counted(setting, make, weighted):
    assert on_ranks(2, _going_on, setting, make, weighted) == [{"a": 1, "b": 1, "c": 1}] * 2
