"""The less usual ways through autograd: checkpoints, partial backwards, early reads and hooks."""

import copy
import weakref

import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import SparseType
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchrec import KeyedJaggedTensor

import recplug
from tests.embedding.twins import T, assert_same_weights, collection, make_batch
from tests.ranks import on_ranks

TABLES = [T("a"), T("b")]
ON_RANK_0 = {"sharding": "table_wise", "rank": 0}
PLACEMENTS = [ON_RANK_0, {"sharding": "row_wise"}, {"sharding": "data_parallel"}]


def _shard(module, placement, **options):
    config = {"optimizer": {"name": "adagrad", "lr": 0.1, "eps": 0.1}, "tables": {"*": placement}}
    return recplug.shard(module, config, **options)


def _checkpointed(module, rank, calls):
    """Each letter is a call: plain, or under a reentrant or other checkpoint."""
    total, one = 0, torch.ones((), requires_grad=True)
    for index, how in enumerate(calls):
        batch = make_batch(TABLES, 4, 10 * index + rank, weighted=True)

        def call(factor, batch=batch):
            learned = KeyedJaggedTensor(batch.keys(), batch.values(), batch.weights() * factor, batch.lengths())
            return module(learned).values().square().sum()

        total = total + (call(one) if how == "p" else checkpoint(call, one, use_reentrant=how == "r"))
    total.backward()


def _frozen_in_the_forward(module, rank, _):
    weight = next(module.parameters()).requires_grad_(False)
    loss = module(make_batch(TABLES, 4, rank, weighted=True)).values().sum()
    weight.requires_grad_(True)
    loss.backward()


def _with_inputs(module, rank, _):
    module(make_batch(TABLES, 4, rank, weighted=True)).values().sum().backward(inputs=list(module.parameters()))


def _saliency(module, rank, _):
    batch = make_batch(TABLES, 4, rank, weighted=True)
    weights = batch.weights().requires_grad_()
    assert torch.autograd.grad(module(batch).values().sum(), weights)[0].any()


def _beside_twin(placement, run, calls):
    twin = collection(TABLES, weighted=True)
    model, optimizer = _shard(copy.deepcopy(twin), placement), torch.optim.Adagrad(twin.parameters(), 0.1, eps=0.1)
    for _ in range(2):
        run(model, dist.get_rank(), calls)
        optimizer.zero_grad()
        for rank in range(2):
            run(twin, rank, calls)
        for gradient in (each.grad for each in twin.parameters() if each.grad is not None):
            gradient /= 2
        optimizer.step()
    assert_same_weights(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize(
    ("run", "calls"),
    [
        *((_checkpointed, calls) for calls in ("prp", "rr", "rp", "c", "pcc")),
        *((run, None) for run in (_frozen_in_the_forward, _with_inputs, _saliency)),
    ],
)
def test_tables_step_as_the_unsharded_ones(placement, run, calls):
    on_ranks(2, _beside_twin, placement, run, calls)


class _ReadEarly(nn.Module):
    def __init__(self):
        super().__init__()
        self.sparse, self.bottom = collection(TABLES), nn.Linear(8, 8)

    def forward(self, batch, reads_early):
        item = self.sparse(batch)["a"]
        if reads_early:
            with torch.no_grad():
                item.mean()
        return (self.bottom(torch.ones(4, 8)) * item).sum()


def _train_reading_early(ranks, dtype):
    model = _shard(_ReadEarly(), {"sharding": "row_wise"}, fused_params={"output_dtype": dtype})
    for step in range(4):
        model(make_batch(TABLES, 4, 2 * step + dist.get_rank()), dist.get_rank() in ranks).backward()
    return recplug.full_state_dict(model)


@pytest.mark.parametrize("dtype", [SparseType.FP32, SparseType.BF16])
def test_an_early_read_on_one_rank_does_not_race_with_ddp(dtype):
    torch.testing.assert_close(*(on_ranks(2, _train_reading_early, ranks, dtype)[0] for ranks in ([0], [])))


def _hooks_and_leftovers():
    module = collection(TABLES)
    module.embedding_bags["b"].weight.register_hook(lambda gradient: gradient * 0)
    with pytest.raises(recplug.ConfigError, match="table 'b' has a hook"):
        _shard(module, ON_RANK_0)
    model = _shard(collection(TABLES), ON_RANK_0)
    holder = model.module.embedding_bags["a"]
    for register in (holder.weight.register_hook, holder.register_forward_hook):
        with pytest.raises(recplug.ConfigError, match=r"table 'a' is sharded.*never be called"):
            register(print)
    with pytest.raises(recplug.ConfigError, match="would ignore padding_idx"):
        holder.padding_idx = 0
    with pytest.raises(recplug.ConfigError, match="cannot return the gradient of a sharded table"):
        torch.autograd.grad(model(make_batch(TABLES, 4, 0)).values().sum(), list(model.parameters()))

    tbe, seen = model.module.tbes[0], []
    forward, tbe.forward = (
        tbe.forward,
        lambda bags: seen.append(weakref.ref(bags.offsets.untyped_storage())) or forward(bags),
    )
    loss = model(make_batch(TABLES, 4, 0)).values().sum()
    assert seen[0]() is not None
    loss.backward()
    assert seen[0]() is None, "a loss that is kept holds on to the batch"


def test_hooks_are_not_ignored_and_backward_frees_the_batch():
    on_ranks(1, _hooks_and_leftovers)


def _compiled_keys(folder):
    model = _shard(collection(TABLES), ON_RANK_0)
    compiled, other = torch.compile(model), _shard(collection(TABLES, seed=1), ON_RANK_0)
    recplug.save_checkpoint(folder, compiled)
    recplug.load_checkpoint(folder, other)
    torch.testing.assert_close(recplug.full_state_dict(compiled), recplug.full_state_dict(other))
    recplug.load_checkpoint(folder, compiled)


def test_compiling_changes_no_key(tmp_path):
    on_ranks(1, _compiled_keys, tmp_path)
