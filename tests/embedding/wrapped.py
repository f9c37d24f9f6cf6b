"""Feature-processed and managed-collision collections, and their unsharded twins."""

import copy
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist
from torchrec import EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
from torchrec.modules.feature_processor_ import PositionWeightedModule, PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.mc_embedding_modules import (
    ManagedCollisionEmbeddingBagCollection,
    ManagedCollisionEmbeddingCollection,
)
from torchrec.modules.mc_modules import LFU_EvictionPolicy, ManagedCollisionCollection, MCHManagedCollisionModule

import recplug
from tests.embedding.twins import assert_same_weights, batch_of, collection, gradient_for


class ByIdAndPosition(PositionWeightedModule):
    def forward(self, features):
        weighted = super().forward(features)
        weighted._weights = weighted.weights() * (1 + features.values() % 3)
        return weighted


def processed(tables, kind="collection", device=None):
    """In a "collection", the last feature has no processor, unless it is the only one."""
    keys = list(dict.fromkeys(key for table in tables for key in table.keys))
    if kind == "collection":
        processors = PositionWeightedModuleCollection(dict.fromkeys(keys[:-1] or keys, 4), device)
    else:
        processors = {key: (ByIdAndPosition if kind == "custom" else PositionWeightedModule)(3, device) for key in keys}
    module = FeatureProcessedEmbeddingBagCollection(collection(tables, weighted=True, device=device), processors)
    for name, parameter in module.named_parameters():
        if "position" in name:
            torch.nn.init.uniform_(parameter, 0.5, 1.5)
    return module


def train_processed_beside_twin(case, kind):
    rank, world_size = dist.get_rank(), dist.get_world_size()
    tables = tuple(replace(table, mean=False) for table in case.tables)  # torch has no weighted mean
    case = replace(case, tables=tables, weighted=False, variable=False, config=case.config | {"optimizer": {"lr": 0.1}})
    twin = copy.deepcopy(module := processed(tables, kind))
    model = recplug.shard(module, case.config)
    positions = [each for name, each in model.named_parameters() if "position" in name]
    optimizers = [torch.optim.SGD(parameters, lr=0.1) for parameters in (positions, twin.parameters())]
    for step in range(case.steps):
        values = model(batch_of(case, rank, step).to(model.device)).values().cpu()
        for peer in range(world_size):
            if case.batch_sizes[peer]:
                expected = twin(batch_of(case, peer, step)).values()
                expected.backward(gradient_for(expected, peer, step) / world_size)
                if peer == rank:
                    torch.testing.assert_close(values, expected, rtol=1e-4, atol=1e-5)
        values.backward(gradient_for(values, rank, step))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        assert_same_weights(model.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-5)
    return recplug.wire_stats(model)


FRESH = 0.25  # every new row's values


def managed(tables, pooled=True, policy=LFU_EvictionPolicy, weighted=False, returns=False, interval=2, **options):
    init_fn = partial(torch.nn.init.constant_, val=FRESH)
    if pooled:
        inner = collection(tables, weighted, init_fn=init_fn)
        configs, kind = inner.embedding_bag_configs(), ManagedCollisionEmbeddingBagCollection
    else:
        configs = [EmbeddingConfig(t.rows, t.dim, t.name, feature_names=t.keys, init_fn=init_fn) for t in tables]
        inner, kind = EmbeddingCollection(configs, need_indices=returns), ManagedCollisionEmbeddingCollection
    modules = {
        table.name: MCHManagedCollisionModule(table.rows, torch.device("cpu"), policy(), interval, **options)
        for table in tables
    }
    return kind(inner, ManagedCollisionCollection(modules, configs), returns)


def dynamic(tables, kind="sum", min_count=1, ttl=None, returns=False, **options):
    if kind == "sequence":
        configs = [EmbeddingConfig(t.rows, t.dim, t.name, feature_names=t.keys, **options) for t in tables]
        inner, wrapper = EmbeddingCollection(configs), ManagedCollisionEmbeddingCollection
    else:
        inner = collection(tables, kind == "weighted", **options)
        configs, wrapper = inner.embedding_bag_configs(), ManagedCollisionEmbeddingBagCollection
    modules = {table.name: recplug.DynamicIds(table.rows, min_count, ttl) for table in tables}
    return wrapper(inner, ManagedCollisionCollection(modules, configs), returns)


def raw_batch(tables, samples, seed, weighted=False, distinct=40):
    """Ids from all of int64, some far more often than others. The popular ones change with the seed."""
    generator, keys = torch.Generator().manual_seed(seed), [key for table in tables for key in table.keys]
    lengths = torch.randint(3, [len(keys) * samples], generator=generator)
    draws = (torch.rand(int(lengths.sum()), generator=generator) ** 3 * distinct).long() + 2 * (seed // 10)
    weights = torch.randint(1, 3, draws.shape, generator=generator).float() if weighted else None
    return KeyedJaggedTensor(keys, draws * -0x61C8864680B583EB, weights, lengths.int(), stride=samples)
