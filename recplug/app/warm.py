"""Compiles every CPU kernel into the cache, by taking small steps under every setting that has a kernel of its own."""

import tempfile
from itertools import cycle, product
from pathlib import Path
from typing import Any

import torch
from torchrec import (
    DataType,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
    PoolingType,
)

import recplug
from recplug.app.data.config import Data
from recplug.app.data.sources import load_dataset
from recplug.app.dlrm.interaction import interact
from recplug.app.runner.errors import JobError
from recplug.collisions.id_map import first_vectors
from recplug.formats.blocks import work_list
from recplug.formats.spec import FORMAT_NAMES, GROUP_SIZES
from recplug.kernels.bags import Bags
from recplug.kernels.checks import check
from recplug.kernels.cpu import native
from recplug.kernels.cuda.schedule import schedule
from recplug.kernels.optimizers import STATE
from recplug.kernels.parts import RowRanges, locate, split_by_rows
from recplug.utils.arrays import ints


def warm_cache() -> None:
    """Runs on one rank of a process group."""
    formats = cycle(product(FORMAT_NAMES, GROUP_SIZES))
    for optimizer, data_type, indices, pooling in product(
        STATE, (DataType.FP32, DataType.FP16), ("int32", "int64"), ("sum", "mean", "weighted")
    ):
        name, size = next(formats)
        config = {
            "comm": {"forward": name, "backward": name, "group_size": size},
            "optimizer": {"name": optimizer, "step": "manual"},
            "tables": {"*": {"sharding": "row_wise" if optimizer == "sgd" else "table_wise"}},
        }
        _train(config | {"indices": indices, "dedup": True}, data_type, pooling)
    shared = EmbeddingCollection(
        [EmbeddingConfig(name="t", num_embeddings=4, embedding_dim=4, feature_names=["a", "b"])]
    )
    model = recplug.shard(shared, {"dedup": True, "optimizer": {"name": "sgd"}})
    recplug.top_k(model, "t", torch.ones(1, 4), 1)
    batch = KeyedJaggedTensor(["a", "b"], torch.tensor([1, 1]), lengths=torch.tensor([1, 1]))
    model(batch.to(model.device))["a"].values().sum().backward()
    dynamic = recplug.DynamicIds(3, min_count=2, ttl=2)
    for raw in ([1, 1, 2, 2, 4], [3, 3], [], [], [5, 5, 6, 6]):
        dynamic.rows_of(torch.tensor(raw, dtype=torch.int64), counts=True)
    for gone in (5, 6):
        dynamic.serve(torch.tensor([], dtype=torch.int64), torch.tensor([gone]))
    first_vectors(torch.ones(2, 4).numpy(), ints([1]))
    for ids in (torch.zeros(1, dtype=torch.int32), torch.zeros(1, dtype=torch.int64)):  # one rank splits no table
        for kernel in (locate, split_by_rows):
            kernel(Bags.of_one(ids, ints([1])), RowRanges(ids.long(), ids.long()))
    schedule(check([], work_list([]), torch.empty(0, dtype=torch.uint8), None, False))  # the host's part on a GPU
    interact(torch.ones(1, 4, requires_grad=True), torch.ones(1, 4)).sum().backward()
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "log.csv").write_text("label,id\n" + '1,"a"\n0,b\n' * 50)
        load_dataset(Data.parse({"source": "files", "path": path, "label": "label", "ids": ["id"]}, "warm")).in_memory()
    if native.unsaved:
        raise JobError(f"cannot write the kernel cache ({native.unsaved[0]}); set NUMBA_CACHE_DIR to another folder")


def _train(config: dict[str, Any], data_type: DataType, pooling: str) -> None:
    kind = PoolingType.MEAN if pooling == "mean" else PoolingType.SUM
    table = EmbeddingBagConfig(name="t", num_embeddings=4, embedding_dim=4, data_type=data_type, pooling=kind)
    model = recplug.shard(EmbeddingBagCollection([table], pooling == "weighted"), config)
    for dtype, clips in product((torch.int32, torch.int64), (False, True)):
        ids, lengths = torch.tensor([1, 2, 1, 2, 3], dtype=dtype), torch.tensor([2, 2, 1], dtype=dtype)
        weights = torch.ones(len(ids)) if pooling == "weighted" else None
        model(KeyedJaggedTensor(["t"], ids, weights, lengths).to(model.device)).values().sum().backward()
        if clips:
            recplug.clip_grad_norm_(model, 1.0)
        model.fused_optimizer.step()
