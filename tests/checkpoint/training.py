"""A small sharded model to train, save and compare."""

import torch
import torch.distributed as dist

import recplug
from tests.embedding.models import Batch, Model, dense_optimizer
from tests.embedding.twins import T, local_parts, make_batch

TABLES = T("a", dim=8), T("b", dim=10, rows=3)


def build(sharding, name="adagrad", seed=0, tables=TABLES, lr=0.1):
    entry = sharding if isinstance(sharding, dict) else {"sharding": sharding}
    config = {"optimizer": {"name": name, "lr": lr, "eps": 0.01}, "tables": {"*": entry}}
    model = recplug.shard(Model(tables, seed=seed), config)
    return model, dense_optimizer(model, torch.optim.Adam)


def step(model, optimizer, seed):
    """Every rank has the same batch, so the step does not depend on the world size."""
    optimizer.zero_grad()
    model(Batch(make_batch(TABLES, 16, seed)))[0].backward()
    optimizer.step()


def whole(model):
    state = {}
    for key, tensor in model.state_dict().items():
        state[key] = torch.zeros(tensor.size())
        for part, place in local_parts(tensor):
            state[key][place] = part
        if hasattr(tensor, "local_shards"):
            dist.all_reduce(state[key])
    return state
