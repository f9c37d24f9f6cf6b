"""Trains day by day on ids that keep coming, and keeps served copies up to date by publishing what has changed.

Run it with `python examples/daily_updates.py`, or under `torchrun --standalone --nproc-per-node 2`. It makes up ten
days of purchases, unless it is given a Parquet file with the columns household_id, product_id, transaction_timestamp
and retail_disc. The label is whether a purchase had a discount.
"""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pyarrow.parquet as pq
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy, binary_cross_entropy_with_logits
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.modules.mc_modules import ManagedCollisionCollection
from torchrec.optim.optimizers import in_backward_optimizer_filter

import recplug

ROWS, DIM, STEPS_A_DAY, TTL_DAYS = {"household_id": 4_000, "product_id": 60_000}, 32, 8, 90
DTYPES = "fp32", "fp16", "int8"


class Discounts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        tables = [EmbeddingBagConfig(rows, DIM, name, feature_names=[name]) for name, rows in ROWS.items()]
        ids = {name: recplug.DynamicIds(rows, min_count=2, ttl=TTL_DAYS * STEPS_A_DAY) for name, rows in ROWS.items()}
        self.sparse = ManagedCollisionEmbeddingBagCollection(
            EmbeddingBagCollection(tables), ManagedCollisionCollection(ids, tables)
        )
        self.over = nn.Sequential(nn.Linear(len(ROWS) * DIM, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, ids: Tensor) -> Tensor:
        """`ids` is [2, purchases]: the households, and the products."""
        features = KeyedJaggedTensor(list(ROWS), ids.flatten(), lengths=torch.ones_like(ids).flatten())
        pooled, _ = self.sparse(features)
        return self.over(pooled.values()).squeeze(1)


def made_up_days() -> Iterator[tuple[Tensor, Tensor]]:
    """Each day brings 100 new products. One product in three mostly has a discount."""
    generator = torch.Generator().manual_seed(0)
    for day in range(10):
        households, products = torch.randint(500 + 100 * day, (2, 1_000), generator=generator)
        labels = torch.bernoulli(torch.where(products % 3 == 0, 0.9, 0.2), generator=generator)
        yield torch.stack([households % 300, 2**60 + products]), labels


def real_days(path: str) -> Iterator[tuple[Tensor, Tensor]]:
    table = pq.read_table(path).sort_by("transaction_timestamp")
    ids = torch.stack([torch.tensor(table[name].to_numpy()) for name in ROWS])
    labels = torch.tensor(table["retail_disc"].to_numpy() != 0).float()
    days = torch.tensor(table["transaction_timestamp"].to_numpy().astype("datetime64[D]").astype("int64"))
    sizes = days.unique_consecutive(return_counts=True)[1].tolist()
    return zip(ids.split(sizes, dim=1), labels.split(sizes), strict=True)


def megabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


def main(days: Iterator[tuple[Tensor, Tensor]], scratch: str) -> None:
    torch.manual_seed(0)
    model = recplug.shard(Discounts(), {"optimizer": {"name": "rowwise_adagrad", "lr": 0.05}})
    optimizer = torch.optim.Adam(dict(in_backward_optimizer_filter(model.named_parameters())).values(), lr=0.003)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    dist.broadcast_object_list(shared := [scratch])  # across hosts, use a folder or URL that all of them reach
    folder = Path(shared[0])

    # A server would be another process, which needs nothing but the model's class and the folder.
    served = {dtype: Discounts().eval() for dtype in DTYPES if rank == 0}
    applied, losses, answers = dict.fromkeys(served), dict.fromkeys(served, 0.0), []
    for day, (ids, labels) in enumerate(days, start=1):
        if day > 1:  # yesterday's model answers today's requests
            answers.append(labels)
            for dtype, copy in served.items():
                losses[dtype] += binary_cross_entropy_with_logits(copy(ids), labels, reduction="sum").item()
        for own in torch.arange(len(labels)).tensor_split(STEPS_A_DAY * ranks)[rank::ranks]:
            logits = model(ids[:, own].to(model.device))
            loss = binary_cross_entropy_with_logits(logits, labels[own].to(model.device), reduction="sum")
            optimizer.zero_grad()
            (loss / max(len(own), 1)).backward()
            optimizer.step()
        for dtype in DTYPES:
            recplug.publish(folder / dtype, model, dtype)
        for dtype, copy in served.items():
            applied[dtype] = recplug.apply_updates(folder / dtype, copy, after=applied[dtype])
        with torch.no_grad():
            expected = model.eval()(ids.to(model.device)).cpu()
            model.train()
            if served:
                torch.testing.assert_close(served["fp32"](ids), expected)

    for dtype in DTYPES:
        recplug.publish(folder / f"whole-{dtype}", model, dtype)
    labels = torch.cat(answers)
    entropy = binary_cross_entropy(labels.mean().expand_as(labels), labels, reduction="sum").item()
    for dtype in served:
        daily, whole = megabytes(folder / dtype) / day, megabytes(folder / f"whole-{dtype}")
        print(
            f"{dtype}: {day} updates of {daily:.3f} MB on average; the whole model is {whole:.3f} MB; "
            f"NE {losses[dtype] / entropy:.6f}"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(real_days(sys.argv[1]) if sys.argv[1:] else made_up_days(), scratch)
