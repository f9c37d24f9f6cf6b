"""A sharded collection beside its unsharded twin. Every rank can make every rank's batch, so each checks itself."""

import copy
import math
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
    PoolingType,
)

import recplug


@dataclass(frozen=True)
class T:
    """A table."""

    name: str
    dim: int = 8
    rows: int = 23
    features: tuple = ()
    mean: bool = False

    @property
    def keys(self):
        return list(self.features or [self.name])


@dataclass(frozen=True)
class Case:
    tables: tuple
    config: dict = field(default_factory=dict)
    batch_sizes: tuple = (5, 3, 4, 2)  # by rank
    weighted: bool = False
    steps: int = 2
    seed: int = 0
    variable: bool = False  # every other batch, and not the same ones on each rank, has a size for each feature


@dataclass(frozen=True)
class Script:
    """What a training script does around its steps."""

    scale: float | None = None  # a GradScaler's first, which nothing attaches
    overflow: int | None = None  # the step at which the gradients overflow under it
    scheduler: str | None = None  # of torch's; either halves the rates at each step
    resume: dict | None = None  # the `tables` of the config under which a new model goes on after the first step


def collection(tables, weighted=False, device=None, seed=0, **options):
    torch.manual_seed(seed)
    configs = [
        EmbeddingBagConfig(
            name=table.name,
            num_embeddings=table.rows,
            embedding_dim=table.dim,
            feature_names=table.keys,
            pooling=PoolingType.MEAN if table.mean else PoolingType.SUM,
            **options,
        )
        for table in tables
    ]
    return EmbeddingBagCollection(configs, is_weighted=weighted, device=device)


def make_batch(tables, samples, seed, weighted=False, longest=3):
    """Keys come in a new order each time, with one that no table reads."""
    generator = torch.Generator().manual_seed(seed)
    rows = {"unused": 1000}
    for table in tables:
        for key in table.keys:
            rows[key] = min(rows.get(key, table.rows), table.rows)
    keys = [list(rows)[index] for index in torch.randperm(len(rows), generator=generator)]
    lengths = torch.randint(longest + 1, (len(keys), samples), generator=generator)
    ids = torch.cat(
        [torch.randint(rows[key], (int(n.sum()),), generator=generator) for key, n in zip(keys, lengths, strict=True)]
    )
    weights = torch.rand(len(ids), generator=generator) + 0.5 if weighted else None
    dtype = (torch.int64, torch.int32)[seed % 2] if max(rows.values()) < 2**31 else torch.int64
    return KeyedJaggedTensor(keys, ids.to(dtype), weights, lengths.flatten().int(), stride=samples)


def make_variable_batch(tables, samples, seed, weighted=False):
    generator = torch.Generator().manual_seed(seed)
    whole = make_batch(tables, samples + 2, seed, weighted).to_dict()
    counts = torch.randint(1, samples + 3, [len(whole)], generator=generator).tolist()
    lengths = [bags.lengths()[:count] for bags, count in zip(whole.values(), counts, strict=True)]
    ends = [int(each.sum()) for each in lengths]
    inverse = torch.stack([torch.randint(count, [samples], generator=generator) for count in counts])
    return KeyedJaggedTensor(
        list(whole),
        torch.cat([bags.values()[:end] for bags, end in zip(whole.values(), ends, strict=True)]),
        torch.cat([bags.weights()[:end] for bags, end in zip(whole.values(), ends, strict=True)]) if weighted else None,
        torch.cat(lengths),
        stride_per_key_per_rank=[[count] for count in counts],
        inverse_indices=(list(whole)[::-1], inverse.flip(0)),
    )


def samples_of(batch):
    inverse = batch.inverse_indices_or_none()
    return batch.stride() if inverse is None else inverse[1].size(1)


def lengths_of(batch, key):
    """Each sample's."""
    keys, inverse = batch.inverse_indices_or_none() or ([], None)
    return batch[key].lengths()[inverse[keys.index(key)] if keys else slice(None)]


def batch_of(case, rank, step):
    make = make_variable_batch if case.variable and (rank + step) % 2 == 0 else make_batch
    return make(case.tables, case.batch_sizes[rank], 1000 * case.seed + 10 * step + rank, case.weighted)


def gradient_for(values, rank, step):
    return torch.randn(values.shape, generator=torch.Generator().manual_seed(100 * step + rank))


class Twin:
    """The unsharded module, with its optimizers written out."""

    def __init__(self, module, case):
        self.module = copy.deepcopy(module)
        self.case = case
        self.sums = {}
        # torch has no weighted mean: take the weighted sum, and divide by the bag's length.
        self.divided = [table for table in case.tables if table.mean and case.weighted]
        for table in self.divided:
            self.module.embedding_bags[table.name].mode = "sum"

    def __call__(self, batch):
        if samples_of(batch) == 0:  # the unsharded module cannot take this
            keys, values = self(make_batch(self.case.tables, 1, 0, self.case.weighted))
            return keys, values[:0]
        pooled = self.module(batch)
        columns = iter(pooled.values().split(pooled.length_per_key(), dim=1))
        parts = []
        for table in self.case.tables:
            for key in table.keys:
                part = next(columns)
                parts.append(part / lengths_of(batch, key).clamp(min=1)[:, None] if table in self.divided else part)
        return pooled.keys(), torch.cat(parts, dim=1)

    @torch.no_grad()
    def step(self, plan, factor=1):
        optimizer = self.case.config.get("optimizer", {})
        name = optimizer.get("name", "sgd")
        for table, bag in next(self.module.children()).items():
            if bag.weight.grad is None:
                continue
            own = self.case.config.get("tables", {}).get(table, {}).get("optimizer", {})
            lr = own.get("lr", optimizer.get("lr", 0.01)) * factor
            for columns in column_spans(plan[table], bag.embedding_dim) if "rowwise" in name else [slice(0, None)]:
                gradient = bag.weight.grad[:, columns]
                if name != "sgd":
                    squares = gradient**2 if name == "adagrad" else (gradient**2).mean(dim=1, keepdim=True)
                    total = self.sums[table, columns.start] = self.sums.get((table, columns.start), 0) + squares
                    gradient = gradient / (total.sqrt() + optimizer.get("eps", 1e-8))
                bag.weight[:, columns] -= lr * gradient
            bag.weight.grad = None


def column_spans(placement, dim):
    if placement.sharding_spec is None:
        return [slice(0, dim)]
    spans = {(shard.shard_offsets[1], shard.shard_sizes[1]) for shard in placement.sharding_spec.shards}
    return [slice(start, start + width) for start, width in sorted(spans)]


def local_parts(tensor):
    """This rank's parts of a state dict entry, each with its place in the whole."""
    if not isinstance(tensor, ShardedTensor):
        return [(tensor, ...)]
    return [
        (
            shard.tensor,
            tuple(
                slice(o, o + n) for o, n in zip(shard.metadata.shard_offsets, shard.metadata.shard_sizes, strict=True)
            ),
        )
        for shard in tensor.local_shards()
    ]


def assert_same_weights(sharded_state, whole_state, **tolerances):
    assert sorted(sharded_state) == sorted(whole_state)
    for key, tensor in sharded_state.items():
        assert tensor.size() == whole_state[key].size()
        for part, place in local_parts(tensor):
            torch.testing.assert_close(
                part.cpu(), whole_state[key][place], **tolerances, msg=lambda m, key=key: f"{key}: {m}"
            )


SCHEDULERS = {
    "LambdaLR": lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step),
    "StepLR": lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5),
}


def train_beside_twin(case, script=None, folder=None):
    """With a lossless format, outputs and updated weights are the unsharded module's."""
    rank, world_size, script = dist.get_rank(), dist.get_world_size(), script or Script()
    module = collection(case.tables, case.weighted, seed=case.seed)
    twin = Twin(module, case)

    def start(module, config):
        model = recplug.shard(module, config)
        parts = {"scaler": torch.amp.GradScaler(model.device.type, script.scale)} if script.scale else {}
        return model, parts | (
            {"scheduler": SCHEDULERS[script.scheduler](model.fused_optimizer)} if script.scheduler else {}
        )

    model, parts = start(module, case.config)
    for step in range(case.steps):
        if step == 1 and script.resume:
            recplug.save_checkpoint(folder, model, extra={name: part.state_dict() for name, part in parts.items()})
            other = collection(case.tables, case.weighted, seed=case.seed + 1)
            model, parts = start(other, case.config | {"tables": script.resume})
            for name, state in recplug.load_checkpoint(folder, model).items():
                parts[name].load_state_dict(state)
        output = model(batch_of(case, rank, step).to(model.device))
        values, overflows = output.values().cpu(), bool(script.scale) and step == script.overflow
        for peer in range(world_size):
            keys, expected = twin(batch_of(case, peer, step))
            if peer == rank:
                assert output.keys() == keys
                torch.testing.assert_close(values, expected, rtol=1e-4, atol=1e-5)
            if not overflows:
                expected.backward(gradient_for(expected, peer, step) / world_size)
        if scaler := parts.get("scaler"):
            scaler.scale(values).backward(gradient_for(values, rank, step) * (math.inf if overflows else 1))
            scaler.step(model.fused_optimizer)
            scaler.update()
        else:
            values.backward(gradient_for(values, rank, step))
            if script.scheduler:
                model.fused_optimizer.step()
        if script.scheduler:
            parts["scheduler"].step()
        twin.step(model.plan.plan[""], 0.5**step if script.scheduler else 1)
        assert_same_weights(model.state_dict(), twin.module.state_dict(), rtol=1e-4, atol=1e-5)
    return recplug.wire_stats(model)


def sequences(tables, seed=0):
    torch.manual_seed(seed)
    configs = [EmbeddingConfig(table.rows, table.dim, table.name, feature_names=table.keys) for table in tables]
    return EmbeddingCollection(configs, need_indices=True)


def expanded(batch):
    """A variable batch with a bag for each sample."""
    if batch.inverse_indices_or_none() is None:
        return batch
    keys, inverse = batch.inverse_indices()
    bags = [batch[key].to_dense()[index] for key, row in zip(keys, inverse, strict=True) for index in row]
    lengths = torch.tensor([len(bag) for bag in bags], dtype=torch.int32)
    return KeyedJaggedTensor(keys, torch.cat([batch.values()[:0], *bags]), lengths=lengths)


def sequences_beside_twin(case):
    rank, world_size = dist.get_rank(), dist.get_world_size()
    module = sequences(case.tables, case.seed)
    twin = Twin(module, case)
    model = recplug.shard(module, case.config)
    for step in range(case.steps):
        output = model(batch_of(case, rank, step).to(model.device)).wait()
        values = torch.cat([each.values() for each in output.values()]).cpu()
        assert case.batch_sizes[rank] or values.shape == (0, case.tables[0].dim)
        for peer in (peer for peer in range(world_size) if case.batch_sizes[peer]):
            expected = twin.module(expanded(batch_of(case, peer, step)))
            if peer == rank:
                assert list(output) == list(expected)
                for name, each in expected.items():
                    torch.testing.assert_close(output[name].values().cpu(), each.values(), rtol=1e-4, atol=1e-5)
                    assert output[name].lengths().tolist() == each.lengths().tolist()
                    assert output[name].weights().tolist() == each.weights().tolist()
            rows = torch.cat([each.values() for each in expected.values()])
            rows.backward(gradient_for(rows, peer, step) / world_size)
        values.backward(gradient_for(values, rank, step))
        twin.step(model.plan.plan[""])
        assert_same_weights(model.state_dict(), twin.module.state_dict(), rtol=1e-4, atol=1e-5)


def learned_weights_beside_twin(case, learning_ranks, frozen=()):
    rank, world_size = dist.get_rank(), dist.get_world_size()
    module = collection(case.tables, weighted=True)
    for name in frozen:
        module.embedding_bags[name].requires_grad_(False)
    twin = Twin(module, case)
    model = recplug.shard(module, case.config)
    batch = batch_of(case, rank, 0)
    batch.weights().requires_grad_(rank in learning_ranks)
    values = model(batch.to(model.device)).values().cpu()
    values.backward(gradient_for(values, rank, 0))

    for peer in range(world_size):
        twin_batch = batch_of(case, peer, 0)
        twin_batch.weights().requires_grad_()
        _, expected = twin(twin_batch)
        expected.backward(gradient_for(expected, peer, 0) / world_size)
        if peer == rank and rank in learning_ranks:
            torch.testing.assert_close(batch.weights().grad, twin_batch.weights().grad * world_size)
    twin.step(model.plan.plan[""])
    assert_same_weights(model.state_dict(), twin.module.state_dict())


def round_trip(values, name, group_size=32):
    if not name.startswith("mx"):
        return values.to({"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}[name]).float()
    return recplug.decode(recplug.encode(values, name, group_size), name, values.size(1), group_size)


def assert_same_state(left, right, **tolerances):
    assert list(left) == list(right)
    for key in left:
        assert type(left[key]) is type(right[key])
        for (one, place), (other, other_place) in zip(local_parts(left[key]), local_parts(right[key]), strict=True):
            assert place == other_place
            torch.testing.assert_close(one, other, **tolerances)
