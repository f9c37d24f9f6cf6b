"""A bad batch on one rank raises on all of them, changes nothing, and leaves the model usable."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torchrec import KeyedJaggedTensor
from torchrec.distributed.train_pipeline import train_pipelines as pipelines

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
    if lengths is None:
        return KeyedJaggedTensor(list(keys), torch.tensor(ids), length_per_key=[1, 1, 1])
    return KeyedJaggedTensor(list(keys), torch.tensor(ids), weights, torch.tensor(lengths))


BAD = {
    "id": (False, {"ids": (1, 2**32 + 5, 3)}, "feature 'b' on rank 1: id 4294967301 is outside table 'b'"),
    "negative length": (False, {"lengths": (2, 2, -1)}, "feature 'c' on rank 1: a bag has length -1"),
    "too few ids": (False, {"lengths": (1, 2, 1)}, "on rank 1: its lengths sum to 4, but it has 3 ids"),
    "too many ids": (False, {"lengths": (1, 0, 1)}, "on rank 1: its lengths sum to 2, but it has 3 ids"),
    "ragged": (False, {"lengths": (1, 1, 1, 0)}, "on rank 1: it has 4 lengths, for 3 keys"),
    "no lengths": (False, {"lengths": None}, "on rank 1: it has neither lengths nor offsets"),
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


class TwoCollections(Model):
    """When the second refuses a batch, the first has its rows on the way."""

    def __init__(self):
        super().__init__(TABLES)
        self.first = collection(TABLES[:1])

    def forward(self, batch):
        first = self.first(batch.features)
        loss, values = super().forward(batch)
        return loss + first.values().sum(), values


def _bad_steps_in_a_pipeline(kind, rebuilt, bad):
    """Returns the numbers of the batches whose output came back. Each has its number of samples."""
    model, control = (recplug.shard(TwoCollections(), CONFIG) for _ in range(2))
    steps = {number: Batch(make_batch(TABLES, number, 10 * number + dist.get_rank())) for number in range(1, 11)}
    stream = iter((steps | dict.fromkeys(bad, Batch(batch(ids=(1, 2, 3 + 7 * dist.get_rank()))))).values())
    make, done = getattr(pipelines, kind), []
    pipeline = make(model.train("Eval" not in kind), dense_optimizer(model), torch.device("cpu"))
    # The pipelines that look up ahead use streams even on CPU.
    with (
        contextlib.suppress(StopIteration),
        mock.patch("torch.Tensor.record_stream"),
        mock.patch("torch.cuda.current_stream"),
        mock.patch("torch.cpu.Stream.device", torch.device("cpu"), create=True),
    ):
        while len(done) <= 10:
            try:
                done.append(len(pipeline.progress(stream)))
            except recplug.InputError as error:
                assert "feature 'c' on rank 1: id 10" in str(error)
                done.append("bad")
                if rebuilt:
                    pipeline = make(pipeline.detach(), dense_optimizer(model), torch.device("cpu"))
    for number in steps:
        if number not in bad and model.training:
            _step(control, dense_optimizer(control), steps[number])
    assert_same_state(model.state_dict(), control.state_dict(), rtol=0, atol=0)
    return done


@pytest.mark.parametrize(
    ("kind", "rebuilt", "bad"),
    [
        ("TrainPipelineSparseDist", True, [4]),
        ("TrainPipelineSparseDist", False, [1, 4, 5, 9]),
        ("TrainPipelineFusedSparseDist", False, [1, 4, 10]),
        ("TrainPipelineSemiSync", False, [1, 4, 5, 10]),
        ("TrainPipelineBase", False, [1, 4, 5, 10]),
        ("EvalPipelineSparseDist", False, [4, 10]),
    ],
)
def test_a_pipeline_raises_on_every_rank_and_loses_no_good_batch(kind, rebuilt, bad):
    expected = ["bad" if number in bad else number for number in range(1, 11)]
    assert on_ranks(2, _bad_steps_in_a_pipeline, kind, rebuilt, bad) == [expected] * 2


def _narrow_lengths():
    twin, model, given = collection(TABLES), recplug.shard(collection(TABLES), CONFIG), _good(0).features
    for dtype in (torch.int16, torch.uint8):
        narrow = KeyedJaggedTensor(given.keys(), given.values(), lengths=given.lengths().to(dtype))
        torch.testing.assert_close(model(narrow).values(), twin(given).values())


def test_lengths_may_be_narrow_integers():
    on_ranks(2, _narrow_lengths)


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
