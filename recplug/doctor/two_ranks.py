"""The doctor's check, as a program: on two ranks, a sharded model has to give and learn what the unsharded one does.

With a single GPU it runs on one rank, which still takes every kernel through CUDA.
"""

import copy
import sys

import torch
import torch.distributed as dist

from recplug.runner.environment import rank_device
from recplug.runner.errors import EXPLAINED_ERRORS
from recplug.runner.run import run_on_ranks

_STEPS, _ROWS, _DIM, _SAMPLES, _BAG, _RATE = 3, 64, 16, 8, 3, 0.5
_TABLES = ("table_wise", "row_wise", "column_wise")


def _compare() -> None:
    # Here, so that the process that starts the ranks does not wait for TorchRec too.
    from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor

    from recplug.planning.shard import shard

    torch.manual_seed(0)
    whole = EmbeddingBagCollection(
        [EmbeddingBagConfig(name=name, num_embeddings=_ROWS, embedding_dim=_DIM) for name in _TABLES]
    )
    lengths = torch.full((len(_TABLES) * _SAMPLES,), _BAG)
    steps = torch.randint(_ROWS, (_STEPS, dist.get_world_size(), int(lengths.sum())))
    config = {"optimizer": {"name": "sgd", "lr": _RATE}, "tables": {name: {"sharding": name} for name in _TABLES}}
    rank, device = dist.get_rank(), rank_device()
    sharded = shard(copy.deepcopy(whole).to(device), config)
    optimizer = torch.optim.SGD(whole.parameters(), lr=_RATE)
    # Each step after the first reads what the ones before it have learned.
    for ids in steps:
        batches = [KeyedJaggedTensor(list(_TABLES), each, lengths=lengths) for each in ids]
        expected = [whole(batch).values() for batch in batches]
        found = sharded(batches[rank].to(device)).values()
        torch.testing.assert_close(found.cpu(), expected[rank])
        found.square().mean().backward()
        optimizer.zero_grad()
        torch.stack(expected).square().mean().backward()
        optimizer.step()


def main() -> None:
    try:
        run_on_ranks(_compare, nproc=1 if torch.cuda.device_count() == 1 else 2)
    except EXPLAINED_ERRORS as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
