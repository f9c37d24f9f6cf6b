"""One step of a job: its micro-batches through TorchRec's pipeline, then clipping, and one step of each optimizer."""

from collections.abc import Iterator
from contextlib import nullcontext

import torch
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist

import recplug
from recplug.dlrm.batches import Batch
from recplug.dlrm.config import Train
from recplug.dlrm.model import Output


class Stepper:
    """The pipeline takes this for its optimizer, and calls `zero_grad` and `step` around every micro-batch."""

    def __init__(
        self, model: DistributedModelParallel, dense: torch.optim.Optimizer, train: Train, device: torch.device
    ) -> None:
        self._model, self._train, self._device = model, train, device
        self._optimizers = model.fused_optimizer, dense
        self._left = 0  # the micro-batches of this step that follow the current one
        self._pipeline = TrainPipelineSparseDist(model, self, device, custom_model_fwd=self._forward)

    def run(self, batches: Iterator[Batch]) -> list[Output]:
        """Trains, or under `eval()` only predicts. It raises StopIteration after the last step."""
        outputs = []
        for left in reversed(range(self._train.micro_batches)):
            self._left = left
            with self._model.no_sync() if left else nullcontext():
                outputs.append(self._pipeline.progress(batches))
        return outputs

    def _forward(self, batch: Batch) -> tuple[torch.Tensor, Output]:
        with torch.autocast(self._device.type, torch.bfloat16) if self._train.autocast else nullcontext():
            return self._model(batch)

    def zero_grad(self) -> None:
        if self._left == self._train.micro_batches - 1:
            for optimizer in self._optimizers:
                optimizer.zero_grad()

    def step(self) -> None:
        if self._left == 0:
            if self._train.max_grad_norm is not None:
                recplug.clip_grad_norm_(self._model, self._train.max_grad_norm)
            for optimizer in self._optimizers:
                optimizer.step()
