"""A small model with dense layers, in the shape that TorchRec's pipelines take."""

from dataclasses import dataclass

import torch
from torch import nn
from torchrec import KeyedJaggedTensor
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.streamable import Pipelineable

from tests.embedding.twins import collection


@dataclass
class Batch(Pipelineable):
    features: KeyedJaggedTensor

    def to(self, device, non_blocking=False):
        return Batch(self.features.to(device, non_blocking))

    def record_stream(self, stream):
        self.features.record_stream(stream)


class Model(nn.Module):
    def __init__(self, tables, **options):
        super().__init__()
        self.sparse = collection(tables, **options)
        self.dense = nn.Linear(sum(table.dim * len(table.keys) for table in tables), 1, device=options.get("device"))

    def forward(self, batch):
        values = self.sparse(batch.features).values()
        return (self.dense(values) - 1).square().sum(), values.detach()


def dense_optimizer(model, kind=torch.optim.SGD, lr=0.01):
    return kind([parameter for _, parameter in in_backward_optimizer_filter(model.named_parameters())], lr=lr)
