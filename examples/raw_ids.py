"""Trains on raw 64-bit user ids, which get rows of their own, and on a history in which an item's position matters.

Run it with `python examples/raw_ids.py`, or with `torchrun --standalone --nproc-per-node 2 examples/raw_ids.py`.
"""

import torch
import torch.distributed as dist
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.modules.mc_modules import ManagedCollisionCollection
from torchrec.optim.optimizers import in_backward_optimizer_filter

import recplug

USERS, USER_ROWS, ITEMS, HISTORY, DIM = 200, 300, 50, 4, 32
META = torch.device("meta")


class Clicks(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        users = [EmbeddingBagConfig(USER_ROWS, DIM, "user", feature_names=["user"])]
        remapper = recplug.DynamicIds(USER_ROWS, min_count=2, ttl=50)
        self.users = ManagedCollisionEmbeddingBagCollection(
            EmbeddingBagCollection(users, device=META), ManagedCollisionCollection({"user": remapper}, users)
        )
        items = [EmbeddingBagConfig(ITEMS, DIM, "item", feature_names=["history"])]
        self.history = FeatureProcessedEmbeddingBagCollection(
            EmbeddingBagCollection(items, is_weighted=True, device=META),
            PositionWeightedModuleCollection({"history": HISTORY}),
        )
        self.over = nn.Linear(2 * DIM, 1)

    def forward(self, features: KeyedJaggedTensor) -> torch.Tensor:
        (users, _), history = self.users(features), self.history(features)
        return self.over(torch.cat([users["user"], history["history"]], dim=1)).squeeze(1)


def clicks(samples: int) -> tuple[KeyedJaggedTensor, torch.Tensor]:
    """One user in three always clicks. The others do if the first item of their history is even."""
    users, history = torch.randint(USERS, (samples,)), torch.randint(ITEMS, (samples, HISTORY))
    ids = torch.cat([2**62 + 1_000_003 * users, history.flatten()])
    lengths = torch.tensor([1, HISTORY], dtype=torch.int32).repeat_interleave(samples)
    labels = (users % 3 == 0) | (history[:, 0] % 2 == 0)
    return KeyedJaggedTensor(["user", "history"], ids, lengths=lengths), labels.float()


def main() -> None:
    config = {"comm": {"forward": "mx8", "backward": "mx4"}, "optimizer": {"name": "rowwise_adagrad", "lr": 0.1}}
    model = recplug.shard(Clicks(), config)

    # The position weights are dense parameters, so this optimizer trains them.
    dense = dict(in_backward_optimizer_filter(model.named_parameters()))
    optimizer = torch.optim.Adam(dense.values(), lr=0.03)
    torch.manual_seed(dist.get_rank())
    for _ in range(100):
        features, labels = clicks(256)
        loss = nn.functional.binary_cross_entropy_with_logits(model(features.to(model.device)), labels.to(model.device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    stats = recplug.collision_stats(model)["user"]  # a collective
    if dist.get_rank() == 0:
        (positions,) = (weights for name, weights in dense.items() if "position_weights" in name)
        print(f"loss {loss.item():.4f}; {stats.ids} of {stats.capacity} user rows in use, {stats.evictions} evictions")
        print("position weights:", *(f"{weight:.2f}" for weight in positions.tolist()))


if __name__ == "__main__":
    main()
