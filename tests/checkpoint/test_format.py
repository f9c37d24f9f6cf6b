"""A checkpoint that format version 1 wrote. Every later release has to open it."""

from pathlib import Path

import torch
from torchrec import KeyedJaggedTensor

import recplug
from tests.embedding.models import Batch, Model, dense_optimizer
from tests.embedding.twins import T
from tests.ranks import on_ranks


def build(sharding):
    config = {"optimizer": {"name": "rowwise_adagrad", "lr": 0.5}, "tables": {"t": {"sharding": sharding}}}
    model = recplug.shard(Model([T("t", dim=8, rows=2)]), config)
    return model, dense_optimizer(model, torch.optim.Adagrad, lr=0.25)


def write(folder):
    """How the folder was made, on 2 ranks. Every value starts at 1, so each gradient is 2 * (9 - 1)."""
    model, optimizer = build("column_wise")
    for parameter in model.parameters():
        torch.nn.init.ones_(parameter)
    model(Batch(KeyedJaggedTensor(["t"], torch.tensor([1]), lengths=torch.tensor([1]))))[0].backward()
    optimizer.step()
    recplug.save_checkpoint(folder, model, optimizer, extra={"step": 1})


def _load():
    model, optimizer = build("data_parallel")
    assert recplug.load_checkpoint(Path(__file__).with_name("version_1"), model, optimizer) == {"step": 1}
    state = model.state_dict()
    assert state["sparse.embedding_bags.t.weight"].tolist() == [[1] * 8, [0.5] * 8]
    assert state["dense.weight"].tolist() == [[0.75] * 8]
    assert model.fused_optimizer.state_dict()["state"]["sparse.embedding_bags.t.weight"]["t.momentum1"].tolist() == [
        0,
        256,
    ]
    assert optimizer.state[model.module.dense.bias]["sum"].tolist() == [256]


def test_version_1_opens():
    on_ranks(1, _load)
