"""A model with a pooled and a sequence collection, and a reader of updates that is independent of recplug's."""

import json

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torchrec import EmbeddingCollection, EmbeddingConfig

from tests.embedding.models import dense_optimizer
from tests.embedding.twins import T, collection, make_batch

POOLED = [T("a", dim=6), T("b", dim=16, rows=40), T("c", rows=200, features=("c", "d"), mean=True)]
HISTORY = T("history", rows=100)


class Ranker(nn.Module):
    def __init__(self, seed=0, pooled=POOLED, **options):
        super().__init__()
        self.pooled = collection(pooled, seed=seed, **options)
        self.sequence = EmbeddingCollection([EmbeddingConfig(HISTORY.rows, HISTORY.dim, "history", **options)])
        self.dense = nn.Sequential(nn.BatchNorm1d(38), nn.Linear(38, 1))

    def forward(self, batch):
        return self.dense(self.pooled(batch).values().float()) + self.sequence(batch)["history"].values().float().sum()


def batch(seed):
    return make_batch([*POOLED, HISTORY], 4, seed)


def step(model, seed):
    optimizer = dense_optimizer(model)
    optimizer.zero_grad()
    model(batch(10 * seed + (dist.get_rank() if dist.is_initialized() else 0))).sigmoid().sum().backward()
    optimizer.step()


def manifest(folder, number):
    return json.loads((folder / f"{number:08d}" / "update.json").read_text())


def data_files(folder, number):
    return sorted((folder / f"{number:08d}").glob("*/*.safetensors"))


def written(folder, number, key, field="rows"):
    """The `field` of all parts that an update has for a key, sorted, with any repeats."""
    update, found = manifest(folder, number), []
    for file in update["files"]:
        tensors = load_file(folder / f"{number:08d}" / update["data"] / file["name"])
        for index, part in enumerate(file["parts"]):
            if part["key"] == key and f"{index}.{field}" in tensors:
                found += tensors[f"{index}.{field}"].tolist()
    return sorted(found)


def copy_of(model):
    return {key: each.clone() for key, each in model.state_dict().items()}


def assert_state(model, expected):
    torch.testing.assert_close(dict(model.state_dict()), dict(expected), rtol=0, atol=0)
