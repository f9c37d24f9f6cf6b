"""What recplug asks of FBGEMM's TBEs, where only their CUDA kernels would show a fault."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torchrec import DataType, EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor

import recplug
from tests.embedding.twins import T, collection
from tests.ranks import on_ranks

REPLICATED = {"tables": {"t": {"sharding": "data_parallel"}}, "backward_kernel": "fbgemm"}


def one_bag(*ids):
    return KeyedJaggedTensor(["t"], torch.tensor(ids, dtype=torch.int64), lengths=torch.tensor([len(ids)]))


def _rows_stepped(rows):
    model = recplug.shard(collection([T("t", rows=rows)]), REPLICATED)
    values = model(one_bag(3, 7 + dist.get_rank())).values()
    (tbe,) = model.module.tbes
    with mock.patch.object(tbe.module, "forward", wraps=tbe.module.forward) as lookup:
        values.sum().backward()
    return [call.args[0].tolist() for call in lookup.call_args_list]


@pytest.mark.parametrize("rows", [20, 20_000])
def test_a_replica_steps_no_unread_row(rows):
    """LAMB divides by the norm of a row's update, which is 0 for a row that has never been read."""
    assert on_ranks(2, _rows_stepped, rows) == [[[3, 7, 8]]] * 2


def _rounds_stochastically(frozen):
    module = collection([T("t"), T("sharded")], data_type=DataType.FP16).requires_grad_(not frozen)
    config = {"tables": {"t": {"sharding": "data_parallel"}, "sharded": {"sharding": "row_wise"}}}
    model = recplug.shard(module, config | {"optimizer": {"name": "adagrad"}}).requires_grad_()
    return {tbe.tables[0].name: tbe.module.optimizer_args.stochastic_rounding for tbe in model.module.tbes}


@pytest.mark.parametrize("frozen", [False, True])
def test_replicas_are_not_rounded_by_fbgemms_generator(frozen):
    assert on_ranks(2, _rounds_stochastically, frozen) == [{"t": False, "sharded": True}] * 2


def _prefetches_and_lookups():
    module = EmbeddingCollection([EmbeddingConfig(name="t", num_embeddings=20, embedding_dim=8)])
    sharded = recplug.shard(module, {"tables": {"t": {"sharding": "row_wise"}}, "backward_kernel": "fbgemm"}).module
    (tbe,) = sharded.tbes
    with (
        mock.patch.object(tbe.module, "prefetch") as prefetch,
        mock.patch.object(tbe.module, "forward", wraps=tbe.module.forward) as lookup,
    ):
        for ids in ([1], [], [15], [2, 16]):
            ctx = sharded.create_context()
            received = sharded.input_dist(ctx, one_bag(*ids)).wait().wait()
            with mock.patch.object(tbe.module, "prefetch_pipeline", True):
                sharded.prefetch(received)
            sharded.compute(ctx, received)
    return [[call.args[0].tolist() for call in calls.call_args_list] for calls in (prefetch, lookup)]


def test_a_sequence_tbe_prefetches_only_what_it_looks_up():
    """FBGEMM queues the cache slots of each prefetch, and each forward takes the oldest."""
    assert on_ranks(2, _prefetches_and_lookups) == [[[[1, 1], [2, 2]]] * 2, [[[5, 5], [6, 6]]] * 2]
