"""Times how long a save holds training up, blocking and asynchronous, for 2 GB of tables:

    .venv/bin/torchrun --nproc-per-node=2 scripts/bench-checkpoint.py FOLDER

It writes in a temporary folder under FOLDER, which needs 4 GB. The two kinds take turns, and a time is that of the
slowest rank. The first asynchronous save also faults in the memory for its snapshot.
"""

import os
import shutil
import statistics
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

import recplug
from recplug.app.runner.environment import rank_device
from recplug.app.runner.run import process_group
from recplug.utils import distributed

TABLES, ROWS, DIM, ROUNDS = 4, 1_000_000, 128, 5


def timed_save(folder: str, model: torch.nn.Module, asynchronous: bool) -> tuple[float, float]:
    """The seconds until the call returns, and until the checkpoint is complete."""
    dist.barrier()
    started = time.perf_counter()
    saved = recplug.save_checkpoint(folder, model, asynchronous=asynchronous)
    held = time.perf_counter() - started
    if saved:
        saved.result()
    complete = time.perf_counter() - started
    return max(distributed.gather(held)), max(distributed.gather(complete))


if len(sys.argv) != 2 or "RANK" not in os.environ:
    sys.exit(__doc__)
with process_group(timeout_seconds=1800):
    tables = [
        EmbeddingBagConfig(name=f"t{index}", embedding_dim=DIM, num_embeddings=ROWS, feature_names=[f"f{index}"])
        for index in range(TABLES)
    ]
    config = {"optimizer": {"name": "rowwise_adagrad"}, "tables": {"*": {"sharding": "row_wise"}}}
    model = recplug.shard(EmbeddingBagCollection(tables, device=torch.device("meta")), config)
    folder = distributed.on_rank_0(lambda: tempfile.mkdtemp(dir=sys.argv[1]))
    try:
        rounds = [(timed_save(folder, model, False)[0], *timed_save(folder, model, True)) for _ in range(ROUNDS)]
    finally:
        if dist.get_rank() == 0:
            shutil.rmtree(folder)
    if dist.get_rank() == 0:
        print(
            f"{TABLES * ROWS * DIM * 4 / 1e9:.2f} GB of tables, {dist.get_world_size()} ranks on {rank_device().type}"
        )
        medians = tuple(map(statistics.median, zip(*rounds[1:], strict=True)))
        for name, (blocking, held, complete) in (*enumerate(rounds, 1), ("median after the first", medians)):
            print(
                f"{name}: blocking {blocking:.2f} s; asynchronous {held:.2f} s, or {held / blocking:.0%}, "
                f"and complete after {complete:.2f} s"
            )
