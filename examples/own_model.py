"""Shards a two-tower model from a config file, and trains it on made-up clicks.

Run it with `python examples/own_model.py`, or with `torchrun --standalone --nproc-per-node 2 examples/own_model.py`.
"""

from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.optim.optimizers import in_backward_optimizer_filter

import recplug

ROWS = {"user": 2000, "item": 500, "country": 20}
DIM = 64


class TwoTowers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        tables = [EmbeddingBagConfig(name=name, num_embeddings=rows, embedding_dim=DIM) for name, rows in ROWS.items()]
        self.tables = EmbeddingBagCollection(tables, device=torch.device("meta"))
        self.user_tower = nn.Linear(2 * DIM, DIM)

    def forward(self, features: KeyedJaggedTensor) -> torch.Tensor:
        pooled = self.tables(features)
        user = self.user_tower(torch.cat([pooled["user"], pooled["country"]], dim=1))
        return (user * pooled["item"]).sum(dim=1)


def clicks(samples: int) -> tuple[KeyedJaggedTensor, torch.Tensor]:
    ids = torch.stack([torch.randint(rows, (samples,)) for rows in ROWS.values()])
    features = KeyedJaggedTensor(list(ROWS), ids.flatten(), lengths=torch.ones(ids.numel(), dtype=torch.int32))
    return features, (ids[1] % 2 == ids[2] % 2).float()


def main() -> None:
    model = recplug.shard(TwoTowers(), Path(__file__).with_name("sharding.yaml"))

    # The tables step in backward, so this optimizer takes the dense parameters only.
    optimizer = torch.optim.Adam(dict(in_backward_optimizer_filter(model.named_parameters())).values(), lr=0.01)
    torch.manual_seed(dist.get_rank())
    for _ in range(100):
        features, labels = clicks(256)
        logits = model(features.to(model.device))
        loss = nn.functional.binary_cross_entropy_with_logits(logits, labels.to(model.device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    if dist.get_rank() == 0:
        stats = recplug.wire_stats(model)
        print(f"loss {loss.item():.4f}; sent {stats.wire_bytes:,} bytes in place of {stats.fp32_wire_bytes:,}")


if __name__ == "__main__":
    main()
