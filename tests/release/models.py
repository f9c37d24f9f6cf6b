"""The programs whose checkpoints and metric states are on record. Changing one makes its records useless."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.optim.lr_scheduler import LambdaLR, StepLR
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
from torchrec.metrics.rec_metric import RecComputeMode, RecTaskInfo
from torchrec.modules.embedding_configs import PoolingType
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.modules.mc_modules import LFU_EvictionPolicy, ManagedCollisionCollection, MCHManagedCollisionModule
from torchrec.optim.optimizers import in_backward_optimizer_filter

import recplug

SAMPLES = 6  # in a step, over all ranks
ROWS = 4


def own_samples():
    rank, world_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    return range(SAMPLES * rank // world_size, SAMPLES * (rank + 1) // world_size)


def batch(features, step, first_id=0):
    """This rank's samples, with 1 to 3 ids a bag. They come from a formula, since random streams may change."""
    bags = [
        [first_id + (step + feature + sample * (place + 1)) % ROWS for place in range(1 + (sample + feature) % 3)]
        for feature in range(len(features))
        for sample in own_samples()
    ]
    ids, lengths = torch.tensor([each for bag in bags for each in bag]), torch.tensor([len(bag) for bag in bags])
    return KeyedJaggedTensor(list(features), ids, lengths=lengths)


def train_step(model, optimizer, step):
    optimizer.zero_grad()
    labels = torch.tensor([float((sample + step) % 2) for sample in own_samples()])
    nn.functional.mse_loss(model(step), labels).backward()
    optimizer.step()


@torch.no_grad()
def predictions(model, **options):
    """For a fixed batch, over all ranks."""
    model.eval()
    own = model(0, **options).tolist()
    model.train()
    return [each for part in _gather(own) for each in part]


def dense_optimizer(model, lr):
    dense = [each for _, each in in_backward_optimizer_filter(model.named_parameters()) if each.requires_grad]
    return torch.optim.Adam(dense, lr=lr)


def _gather(own):
    if not dist.is_initialized():
        return [own]
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, own)
    return parts


def whole(tensor):
    """A sharded or plain tensor's values, as lists."""
    if not isinstance(tensor, ShardedTensor):
        return tensor.tolist()
    values = torch.zeros(tensor.metadata().size, dtype=torch.float64)
    own = [(shard.metadata.shard_offsets, shard.tensor.detach().clone()) for shard in tensor.local_shards()]
    for offsets, shard in (each for part in _gather(own) for each in part):
        values[tuple(slice(start, start + size) for start, size in zip(offsets, shard.shape, strict=True))] = shard
    return values.tolist()


def weights(model):
    return {key: whole(tensor) for key, tensor in sorted(model.state_dict().items())}


def _bags(dims, rows=ROWS, means=(), **options):
    tables = [
        EmbeddingBagConfig(
            rows, dim, name, feature_names=[name], pooling=PoolingType["MEAN" if name in means else "SUM"]
        )
        for name, dim in dims.items()
    ]
    return EmbeddingBagCollection(tables, **options)


class Tables(nn.Module):
    """A table of each kind that a checkpoint stores in its own way."""

    DIMS = (("replicated", 4), ("by_rows", 4), ("by_columns", 8), ("padded", 3), ("frozen", 4))

    def __init__(self):
        super().__init__()
        self.bags = _bags(dict(self.DIMS))
        self.bags.embedding_bags["frozen"].weight.requires_grad_(False)
        self.sequences = EmbeddingCollection([EmbeddingConfig(ROWS, 4, "history", feature_names=["history"])])
        self.dense = nn.Linear(sum(dim for _, dim in self.DIMS) + 4, 1)

    def forward(self, step):
        pooled = self.bags(batch(dict(self.DIMS), step)).values()
        history = self.sequences(batch(["history"], step))["history"]
        summed = torch.stack([each.sum(0) for each in history.values().split(history.lengths().tolist())])
        return self.dense(torch.cat([pooled, summed], 1)).squeeze(1)


def sharded_tables(lr):
    """For 2 or more ranks. `by_columns` always has two shards, so that its optimizer state carries over exactly."""
    last = dist.get_world_size() - 1
    tables = {
        "replicated": {"sharding": "data_parallel"},
        "by_rows": {"sharding": "row_wise"},
        "by_columns": {"sharding": "column_wise", "ranks": [0, last]},
        "padded": {"sharding": "table_wise", "rank": last},
        "frozen": {"sharding": "table_wise", "rank": 0},
        "history": {"sharding": "row_wise"},
    }
    model = recplug.shard(Tables(), {"optimizer": {"name": "rowwise_adagrad", "lr": lr}, "tables": tables})
    return model, dense_optimizer(model, lr / 4)


def _shards(vector):
    """This rank's parts of a vector, each as its start and its values."""
    if not isinstance(vector, ShardedTensor):
        return [(0, tuple(vector.tolist()))]
    return [(shard.metadata.shard_offsets[0], tuple(shard.tensor.tolist())) for shard in vector.local_shards()]


def snapshot(model, optimizer):
    """All that a checkpoint of `Tables` has to bring back, over all ranks."""
    # A rank has the optimizer state of those tables alone that it has a part of.
    states = model.fused_optimizer.state_dict()["state"]
    own = [(key, *shard) for key, state in states.items() for tensor in state.values() for shard in _shards(tensor)]
    accumulators = {}
    for key, _, values in sorted({each for part in _gather(own) for each in part}):
        accumulators.setdefault(key, []).extend(values)
    return {
        "weights": weights(model),
        "accumulators": accumulators,
        "dense optimizer": {
            f"{name} {kind}": tensor.tolist()
            for name, parameter in model.module.dense.named_parameters()
            for kind, tensor in optimizer.state[parameter].items()
        },
        "predictions": predictions(model),
    }


def _managed(options, means=()):
    """`options` has more arguments for each table's collision module."""
    bags = _bags(dict.fromkeys(options, 4), rows=16, means=means)
    remappers = {
        name: MCHManagedCollisionModule(16, torch.device("cpu"), LFU_EvictionPolicy(), eviction_interval=1, **more)
        for name, more in options.items()
    }
    return ManagedCollisionEmbeddingBagCollection(
        bags, ManagedCollisionCollection(remappers, bags.embedding_bag_configs())
    )


def values_by_id(model, tables):
    """The weights and the count of each id that has a row, on rank 0. Its row's number is free to change."""
    values = {}
    for table in tables if (state := recplug.full_state_dict(model)) else ():
        slots = f"managed._managed_collision_collection._managed_collision_modules.{table}._mch_"
        ids, rows, counts = (
            state[slots + key].tolist() for key in ("sorted_raw_ids", "remapped_ids_mapping", "counts")
        )
        weights = state[f"managed._embedding_module.embedding_bags.{table}.weight"].tolist()
        for raw, row, count in zip(ids, rows, counts, strict=True):
            if raw != 2**63 - 1:  # TorchRec's mark for an open slot
                values[f"{table} {raw}"] = [*weights[row], float(count)]
    return values


class Wrapped(nn.Module):
    """Managed-collision and feature-processed tables, whose columns the dense layer reads in the order they come."""

    MANAGED, PROCESSED = ("user", "item", "shop"), ("clicks", "views")

    def __init__(self):
        super().__init__()
        # These have to be row-wise, so no placement changes their order. TorchRec groups tables by their pooling,
        # which does, and that takes three.
        self.managed = _managed({name: {} for name in self.MANAGED}, means=["item"])
        self.processed = FeatureProcessedEmbeddingBagCollection(
            _bags(dict.fromkeys(self.PROCESSED, 4), is_weighted=True),
            PositionWeightedModuleCollection(dict.fromkeys(self.PROCESSED, 3)),
        )
        self.dense = nn.Linear(4 * len(self.MANAGED + self.PROCESSED), 1)

    def pooled(self, step):
        managed, _ = self.managed(batch(self.MANAGED, step, first_id=10**12))
        return managed, self.processed(batch(self.PROCESSED, step))

    def forward(self, step):
        return self.dense(torch.cat([each.values() for each in self.pooled(step)], 1)).squeeze(1)


def sharded_wrapped(**config):
    last = dist.get_world_size() - 1
    tables = {"clicks": {"sharding": "table_wise", "rank": last}, "views": {"sharding": "table_wise", "rank": 0}}
    return recplug.shard(Wrapped(), {"optimizer": {"name": "sgd", "lr": 0.1}, "tables": tables, **config})


@torch.no_grad()
def output_keys(model):
    return [list(each.keys()) for each in model.eval().module.pooled(0)]


def twa(mode=RecComputeMode.FUSED_TASKS_COMPUTATION, rank=0, world_size=1):
    """Each rank's window holds 2 samples. One task's name needs escaping in a state dict."""
    tasks = [RecTaskInfo(name="bid", tensor_name="bid"), RecTaskInfo(name="p99.9%", tensor_name="bid", weighted=False)]
    return recplug.TWAMetric(world_size, rank, 2, tasks, mode, 2 * world_size)


def update(metric, bids, weights):
    inputs = {"bid": torch.tensor(bids)}
    metric.update(predictions=None, labels=None, weights={"bid": torch.tensor(weights)}, required_inputs=inputs)


class Mixed(nn.Module):
    """Plain and managed tables. Of the ids -2 to 1, TorchRec's default `input_hash_size` gives rank 0 all but -1."""

    PLAIN, MANAGED = ("replicated", "by_rows", "by_columns"), ("user", "item")

    def __init__(self):
        super().__init__()
        self.bags = _bags(dict.fromkeys(self.PLAIN, 8))
        self.managed = _managed({"user": {}, "item": {"input_hash_size": 0}})
        self.dense = nn.Linear(8 * len(self.PLAIN) + 4 * len(self.MANAGED), 1)

    def forward(self, step, first_id=-2):
        managed, _ = self.managed(batch(self.MANAGED, step, first_id))
        return self.dense(torch.cat([self.bags(batch(self.PLAIN, step)).values(), managed.values()], 1)).squeeze(1)


class Training:
    """A script that has Adam for the tables and the dense layer, a scheduler for each, and a TWA metric."""

    def __init__(self):
        rank, world_size = dist.get_rank(), dist.get_world_size()
        tables = {
            "replicated": {"sharding": "data_parallel"},
            "by_rows": {"sharding": "row_wise"},
            "by_columns": {"sharding": "column_wise", "ranks": [0, world_size - 1]},
        }
        self.model = recplug.shard(Mixed(), {"optimizer": {"name": "adam", "lr": 0.1}, "tables": tables})
        self.optimizer = dense_optimizer(self.model, lr=0.02)
        self.schedulers = {
            "tables": LambdaLR(self.model.fused_optimizer, lambda step: 1 / (1 + step)),
            "dense": StepLR(self.optimizer, step_size=3, gamma=0.5),
        }
        self.metric = twa(rank=rank, world_size=world_size)

    def step(self, step):
        train_step(self.model, self.optimizer, step)
        self.model.fused_optimizer.step()
        for scheduler in self.schedulers.values():
            scheduler.step()
        update(self.metric, [float(step), 10.0 * dist.get_rank()], [1.0, 3.0])

    def save(self, folder):
        self.metric.sync()
        extra = {name: each.state_dict() for name, each in {**self.schedulers, "twa": self.metric}.items()}
        self.metric.unsync()
        recplug.save_checkpoint(folder, self.model, self.optimizer, extra=extra)

    def load(self, folder):
        extra = recplug.load_checkpoint(folder, self.model, self.optimizer)
        # 0.2.0 had a group for each TBE. CHANGELOG.md has this step for a scheduler of the tables.
        self.schedulers["tables"].last_epoch = extra["tables"]["last_epoch"]
        self.schedulers["dense"].load_state_dict(extra["dense"])
        self.metric.load_state_dict(extra["twa"])

    def snapshot(self):
        """On rank 0. The optimizers' state and the schedules show in the snapshots after further steps."""
        state = recplug.full_state_dict(self.model)
        return {
            "weights": {key: tensor.tolist() for key, tensor in state.items() if not key.startswith("managed.")},
            "ids": values_by_id(self.model, Mixed.MANAGED),
            "predictions": predictions(self.model),
            "twa": {key: value.item() for key, value in self.metric.compute().items()},
        }
