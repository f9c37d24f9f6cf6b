"""The doctor's check, as a program: on two ranks, a sharded model has to give and learn what the unsharded one does.

With a single GPU it runs on one rank, which still takes every sharding, and the MX formats, through CUDA.
"""

import copy
import sys
import tempfile
from typing import Any, get_args

import torch
import torch.distributed as dist

import recplug
from recplug.app.runner.environment import rank_device
from recplug.app.runner.errors import EXPLAINED_ERRORS
from recplug.app.runner.run import run_on_ranks
from recplug.config import Sharding

_STEPS, _ROWS, _DIM, _SAMPLES, _BAG = 4, 64, 16, 8, 3
_ADAGRAD: dict[str, Any] = {"lr": 0.01, "eps": 1e-4}  # an optimizer with state for the checkpoint


def _placements(device: torch.device) -> list[dict[str, Any]]:
    kernels = ("fused_uvm", "fused_uvm_caching") if device.type == "cuda" else ()
    return [
        *({"sharding": sharding, "dedup": index % 2 == 0} for index, sharding in enumerate(get_args(Sharding))),
        *({"sharding": "table_wise", "compute_kernel": kernel} for kernel in kernels),
    ]


def _compare_formats(device: torch.device) -> None:
    """Whole numbers up to 4 are exact in both MX formats. A width of 100 starts groups at every alignment."""
    values = torch.randint(-4, 5, (_SAMPLES, 100)).float()
    for name in ("mx8", "mx4"):
        found = recplug.decode(recplug.encode(values.to(device), name), name, values.size(1))
        torch.testing.assert_close(found.cpu(), values, rtol=0, atol=0)


def _compare(folder: str) -> None:
    # Here, so that the process that starts the ranks does not wait for TorchRec too.
    from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor

    torch.manual_seed(0)
    rank, device = dist.get_rank(), rank_device()
    _compare_formats(device)
    placements = _placements(device)
    names = [f"table_{index}" for index in range(len(placements))]
    whole = EmbeddingBagCollection([EmbeddingBagConfig(_ROWS, _DIM, name) for name in names])
    untrained, optimizer = copy.deepcopy(whole), torch.optim.Adagrad(whole.parameters(), **_ADAGRAD)
    lengths = torch.full((len(names) * _SAMPLES,), _BAG)

    def shard(entries: list[dict[str, Any]]) -> Any:
        config = {"optimizer": {"name": "adagrad", **_ADAGRAD}, "tables": dict(zip(names, entries, strict=True))}
        return recplug.shard(copy.deepcopy(untrained).to(device), config)

    sharded = shard(placements)
    # Each step after the first reads what the ones before it have learned.
    for step, ids in enumerate(torch.randint(_ROWS, (_STEPS, dist.get_world_size(), int(lengths.sum())))):
        if step == _STEPS // 2:  # every table goes through a checkpoint, and into another sharding
            recplug.save_checkpoint(folder, sharded)
            recplug.load_checkpoint(folder, sharded := shard(placements[1:] + placements[:1]))
        batches = [KeyedJaggedTensor(names, each, lengths=lengths) for each in ids]
        expected = [whole(batch).values() for batch in batches]
        found = sharded(batches[rank].to(device)).values()
        torch.testing.assert_close(found.cpu(), expected[rank])
        found.square().mean().backward()
        optimizer.zero_grad()
        torch.stack(expected).square().mean().backward()
        optimizer.step()


def main() -> None:
    try:
        with tempfile.TemporaryDirectory(prefix="recplug-") as folder:
            run_on_ranks(_compare, [folder], nproc=1 if torch.cuda.device_count() == 1 else 2)
    except EXPLAINED_ERRORS as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
