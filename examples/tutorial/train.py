"""A complete training script for stock TorchRec, which docs/start.md moves to recplug.

Run it with `torchrun --standalone --nproc-per-node 2 examples/tutorial/train.py`.
"""

import torch
import torch.distributed as dist
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.models.dlrm import DLRM
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.optim.optimizers import in_backward_optimizer_filter

ROWS = {"user": 50_000, "item": 20_000}
BATCH_SIZE = 256


def clicks():
    """Made-up samples, in which a few ids are popular, and even items are clicked."""
    ids = torch.stack([(rows ** torch.rand(BATCH_SIZE) ** 3).long() - 1 for rows in ROWS.values()])
    sparse = KeyedJaggedTensor(list(ROWS), ids.flatten(), lengths=torch.ones(ids.numel(), dtype=torch.int32))
    return torch.rand(BATCH_SIZE, 4), sparse, (ids[1] % 2 == 0).float()


dist.init_process_group("gloo")
tables = [EmbeddingBagConfig(rows, 64, name, feature_names=[name]) for name, rows in ROWS.items()]
model = DLRM(EmbeddingBagCollection(tables, device=torch.device("meta")), 4, [32, 64], [32, 1])
apply_optimizer_in_backward(torch.optim.Adagrad, model.sparse_arch.parameters(), {"lr": 0.1})
model = DistributedModelParallel(model)
optimizer = torch.optim.Adam(dict(in_backward_optimizer_filter(model.named_parameters())).values(), lr=0.01)

torch.manual_seed(dist.get_rank())
for _ in range(200):
    dense, sparse, labels = clicks()
    loss = nn.functional.binary_cross_entropy_with_logits(model(dense, sparse).squeeze(1), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

if dist.get_rank() == 0:
    print(f"loss {loss.item():.3f}")
dist.destroy_process_group()
