"""`codec_registry` inside TorchRec's own sharders, on real ranks."""

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.quantize_utils import fp32_to_mx4, mx4_to_fp32
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.comm_ops import torchrec_use_sync_collectives
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.distributed.sharding_plan import column_wise, construct_module_sharding_plan, row_wise, table_wise
from torchrec.distributed.types import ShardingPlan

import recplug
from tests.ranks import on_ranks

ROWS = 12
ALL_TO_ALL = "POOLED_EMBEDDINGS_ALL_TO_ALL"
MX4 = {"forward": "mx4", "backward": "mx4"}


def _collection(tables):
    configs = [
        EmbeddingBagConfig(name=name, embedding_dim=dim, num_embeddings=ROWS, feature_names=[name])
        for name, (dim, _) in tables.items()
    ]
    return EmbeddingBagCollection(configs, device=torch.device("meta"))


def _matrix(name, dim, seed):
    """Rows whose scales differ so much that a group across two of them would erase one."""
    generator = torch.Generator().manual_seed(seed + ord(name))
    return torch.randn(ROWS, dim, generator=generator) * 100.0 ** (torch.arange(ROWS) % 2)[:, None]


def _shard(tables, registry):
    """A table's place is a rank, a list of ranks for column-wise, or "rows"."""
    collection = _collection(tables)
    _apply_optimizer_in_backward(torch.optim.SGD, collection.parameters(), {"lr": 1.0})
    sharder = EmbeddingBagCollectionSharder(qcomm_codecs_registry=registry)
    places = {}
    for name, (_, place) in tables.items():
        if place == "rows":
            places[name] = row_wise(compute_kernel="fused")
        elif isinstance(place, list):
            places[name] = column_wise(ranks=place, compute_kernel="fused")
        else:
            places[name] = table_wise(place, compute_kernel="fused")
    # Stock offers row-wise only for CUDA, though it runs on CPU.
    sharder.sharding_types = lambda device: ["table_wise", "column_wise", "row_wise"]
    size = dist.get_world_size()
    plan = construct_module_sharding_plan(collection, places, sharder, size, size, device_type="cpu")
    return DistributedModelParallel(
        collection, device=torch.device("cpu"), plan=ShardingPlan({"": plan}), sharders=[sharder]
    )


def _shards(model, tables):
    state = model.state_dict()
    for name in tables:
        for shard in state[f"embedding_bags.{name}.weight"].local_shards():
            (row, column), (rows, columns) = shard.metadata.shard_offsets, shard.metadata.shard_sizes
            yield name, (slice(row, row + rows), slice(column, column + columns)), shard.tensor.data


def _batch(tables, ids, **options):
    lengths = torch.ones(len(ids) * len(tables), dtype=torch.int64)
    return KeyedJaggedTensor(list(tables), ids.repeat(len(tables)), lengths=lengths, **options)


def _step(comm, tables, batch_sizes):
    """Sample i of the global batch reads row i. Returns the outputs, and the gradients that reached the shards."""
    model, rank = _shard(tables, recplug.codec_registry({"comm": comm})), dist.get_rank()
    ids = torch.arange(sum(batch_sizes)).split(batch_sizes)[rank]
    for name, where, weight in _shards(model, tables):
        weight.copy_(_matrix(name, tables[name][0], 0)[where])
    outputs = model(_batch(tables, ids)).wait().to_dict()
    for _, _, weight in _shards(model, tables):
        weight.zero_()  # so that SGD leaves the gradient there, unrounded
    sum((outputs[name] * _matrix(name, dim, 1)[ids]).sum() for name, (dim, _) in tables.items()).backward()
    gradients = [(name, where, -weight) for name, where, weight in _shards(model, tables)]
    return {name: output.detach().clone() for name, output in outputs.items()}, gradients


def _round_trip(x, name, group_size):
    if name != "mx4":
        dtype = {"fp32": np.float32, "fp16": np.float16, "bf16": ml_dtypes.bfloat16}[name]
        return torch.from_numpy(x.numpy().astype(dtype).astype(np.float32))
    padded = torch.nn.functional.pad(x, (0, -x.shape[1] % group_size)).contiguous()
    return mx4_to_fp32(fp32_to_mx4(padded, group_size), group_size).view(padded.shape)[:, : x.shape[1]]


@pytest.mark.parametrize(
    ("comm", "tables", "batch_sizes"),
    [
        (MX4, {"a": (16, 0), "b": (16, 1)}, [3, 3]),
        (MX4, {"a": (12, 0), "b": (36, 1)}, [3, 1]),  # 3 x 12 and 1 x 36 are the same count, in different bytes
        (MX4, {"a": (12, 0), "b": (40, 1)}, [0, 5]),
        (MX4, {"a": (20, 1)}, [2, 3]),
        (MX4, {"a": (20, 0), "b": (4, 1), "c": (24, [1, 0])}, [3, 3]),  # two exchanges in one collection
        (MX4 | {"group_size": 8}, {"a": (4, 0), "b": (44, 2)}, [1, 0, 7]),
        ({"forward": "mx4", "backward": "bf16", "group_size": 16}, {"a": (12, 0), "b": (40, 1)}, [3, 2]),
        ({"forward": "fp16", "backward": "mx4"}, {"a": (12, 0), "b": (40, 1)}, [3, 2]),
        ({}, {"a": (12, 0), "b": (40, 1)}, [3, 2]),
        ({"forward": "bf16", "backward": "fp16"}, {"a": (12, "rows")}, [4, 4]),
        ({"forward": "fp16", "backward": "bf16"}, {"a": (12, "rows")}, [4, 4]),
    ],
)
def test_a_stock_sharder_sends_each_row_in_the_format(comm, tables, batch_sizes):
    results = on_ranks(len(batch_sizes), _step, comm, tables, batch_sizes)
    samples, group_size = sum(batch_sizes), comm.get("group_size", 32)

    def expected(name, seed, direction):
        dim, place = tables[name]
        parts = _matrix(name, dim, seed).chunk(len(place) if isinstance(place, list) else 1, dim=1)
        return torch.cat([_round_trip(part, comm.get(direction, "fp32"), group_size) for part in parts], dim=1)

    for name in tables:
        outputs = torch.cat([outputs[name] for outputs, _ in results])
        assert torch.equal(outputs, expected(name, 0, "forward")[:samples])
    gradients = {name: torch.full((ROWS, dim), torch.nan) for name, (dim, _) in tables.items()}
    for name, where, gradient in (shard for _, shards in results for shard in shards):
        gradients[name][where] = gradient
    for name, gradient in gradients.items():
        assert torch.equal(gradient[:samples], expected(name, 1, "backward")[:samples] / len(batch_sizes))


def _refusal(comm, case):
    tables = {"a": (16, "rows" if case == "row-wise" else 0), "b": (8, [0, 1])}
    registry = recplug.codec_registry({"comm": comm})
    model = _shard(tables, dict(registry) if case == "copied" else registry)
    options = {}
    if case == "variable":
        inverse = (list(tables), torch.tensor([[0, 1], [1, 0]]))
        options = {"stride_per_key_per_rank": [[2], [2]], "inverse_indices": inverse}
    with torchrec_use_sync_collectives() if case == "sync" else torch.enable_grad():
        try:
            model(_batch(tables, torch.arange(2), **options)).wait()
        except recplug.ConfigError as error:
            return str(error)
    return "accepted"


@pytest.mark.parametrize(
    ("comm", "case", "message"),
    [
        (MX4, "row-wise", "reduce-scatter"),
        ({"backward": "mx4"}, "row-wise", "reduce-scatter"),
        (MX4, "variable", "variable batches"),
        ({"backward": "mx4"}, "variable", "variable batches"),
        ({"forward": "bf16"}, "variable", "accepted"),
        (MX4, "copied", "serves two exchanges"),
        (MX4, "sync", "never call the backward codec"),
        ({"forward": "fp16", "backward": "bf16"}, "sync", "never call the backward codec"),
    ],
)
def test_what_a_stock_sharder_cannot_honour_is_refused_on_every_rank(comm, case, message):
    for outcome in on_ranks(2, _refusal, comm, case):
        assert message in outcome


def test_mx4_is_refused_for_sequence_embeddings():
    codec = recplug.codec_registry({"comm": MX4})["SEQUENCE_EMBEDDINGS_ALL_TO_ALL"].forward
    with pytest.raises(recplug.ConfigError, match="sequence embeddings"):
        codec.encode(torch.ones(64), codec.create_context())


def test_a_table_with_its_own_format_is_refused():
    with pytest.raises(recplug.ConfigError, match="'tag_\\*' has a `comm` of its own"):
        recplug.codec_registry({"comm": MX4, "tables": {"tag_*": {"comm": {"forward": "bf16"}}}})


def test_sizes_that_do_not_fit_the_layout_are_refused():
    codec = recplug.codec_registry({"comm": MX4})[ALL_TO_ALL].forward
    context = codec.create_context()
    codec.padded_size(torch.ones(3, 16), [16], 0, context)
    with pytest.raises(recplug.ConfigError, match="not whole rows of 16"):
        codec.encode(torch.ones(40), context)
    assert [codec.calc_quantized_size(48, context) for _ in range(2)] == [3 * (8 + 1)] * 2
    with pytest.raises(recplug.ConfigError, match="new context"):
        codec.calc_quantized_size(48, context)


def test_fp16_keeps_overflow_and_nan_visible():
    codec = recplug.codec_registry({"comm": {"forward": "fp16"}})[ALL_TO_ALL].forward
    decoded = codec.decode(codec.encode(torch.tensor([1e5, -torch.inf, torch.nan])))
    assert decoded[:2].tolist() == [torch.inf, -torch.inf] and decoded[2].isnan()


def test_torchrecs_planner_reads_the_registry():
    sharder = EmbeddingBagCollectionSharder(qcomm_codecs_registry=recplug.codec_registry({"comm": MX4}))
    planner = EmbeddingShardingPlanner(Topology(world_size=2, compute_device="cpu"))
    assert list(planner.plan(_collection({"a": (16, 0)}), [sharder]).plan[""]) == ["a"]
