"""The steps of a job: micro-batches through TorchRec's pipeline, then clipping, and one step of each optimizer."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from operator import sub

import torch
import torch.distributed as dist
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist

import recplug
from recplug.app.data.dataset import Samples
from recplug.app.dlrm.batches import Batch, as_batch
from recplug.app.dlrm.config import Train
from recplug.app.dlrm.model import Output
from recplug.app.runner.environment import rank_device
from recplug.embedding.stats import WireStats
from recplug.embedding.whole_model import collections_of
from recplug.utils.profiling import phase

# Reading a loss waits for the device and for the other ranks, so it is done for several steps at once.
STEPS_PER_CHECK = 10


class Stepper:
    """The pipeline takes this for its optimizer, and calls `zero_grad` and `step` around every micro-batch."""

    def __init__(self, model: DistributedModelParallel, train: Train, *optimizers: torch.optim.Optimizer) -> None:
        self.model, self.device, self._train, self._optimizers = model, rank_device(), train, optimizers
        self._left = 0  # the micro-batches of this step that follow the current one
        self._collections = collections_of(model)
        self._ids_before = self._ids_after = self._ids_sent()  # around the pipeline's sending of the next batch
        self._pipeline = TrainPipelineSparseDist(model, self, self.device, custom_model_fwd=self._forward)

    def steps(self, own: Iterator[Batch], no_samples: Samples) -> Iterator[list[Output]]:
        """A collective, which trains, or under `eval()` only predicts. It yields each step's micro-batches."""
        batches = self._in_step(own, no_samples)
        while True:
            try:
                outputs = self._run(batches)
            except StopIteration:
                return
            yield outputs

    def settle_ddp(self, dense: list[torch.nn.Parameter], no_samples: Samples, steps_done: int) -> None:
        """A collective, after which a resumed run's gradients round as they would have in an unbroken one.

        DDP's first backward ignores `no_sync`, and after its second it reorders its buckets. These two train nothing.
        """
        self.model.eval()  # or managed tables would count them as steps
        for _ in range(min(2, steps_done * self._train.micro_batches)):
            loss, _ = self._forward(as_batch(no_samples, 0.0).to(self.device, non_blocking=False))
            loss.backward(inputs=dense)

    def sent_by_steps(self) -> WireStats:
        """Right after a training step, what this rank has sent, less the next batch's ids, which have gone ahead."""
        sent, (ids, int64_ids) = recplug.wire_stats(self.model), map(sub, self._ids_after, self._ids_before)
        return replace(sent, id_bytes=sent.id_bytes - ids, int64_id_bytes=sent.int64_id_bytes - int64_ids)

    def _ids_sent(self) -> tuple[int, int]:
        senders = [each.byte_counter for each in self._collections]
        return sum(each.id_bytes for each in senders), sum(each.int64_id_bytes for each in senders)

    def sum_over_ranks(self, values: list[float]) -> list[float]:
        totals = torch.tensor(values, dtype=torch.float64, device=self.device)
        with phase("wait_ranks"):
            dist.all_reduce(totals)
        return totals.tolist()

    def _in_step(self, own: Iterator[Batch], no_samples: Samples) -> Iterator[Batch]:
        """Of the time that `in_step` takes, what does not go into reading goes into waiting for the ranks' counts."""

        def read() -> Batch | None:
            with phase("wait_data"):
                return next(own, None)

        batches = recplug.in_step(iter(read, None), lambda: as_batch(no_samples, 0.0), look_ahead=STEPS_PER_CHECK)
        while True:
            with phase("wait_ranks"):
                batch = next(batches, None)
            if batch is None:
                return
            yield batch

    def _run(self, batches: Iterator[Batch]) -> list[Output]:
        outputs = []
        for left in reversed(range(self._train.micro_batches)):
            self._left = left
            with self.model.no_sync() if left else nullcontext():
                outputs.append(self._pipeline.progress(batches))
        return outputs

    def _forward(self, batch: Batch) -> tuple[torch.Tensor, Output]:
        self._ids_after = self._ids_sent()
        with torch.autocast(self.device.type, torch.bfloat16) if self._train.autocast else nullcontext():
            return self.model(batch)

    def zero_grad(self) -> None:
        self._ids_before = self._ids_sent()
        if self._left == self._train.micro_batches - 1:
            for optimizer in self._optimizers:
                optimizer.zero_grad()

    def step(self) -> None:
        if self._left == 0:
            if self._train.max_grad_norm is not None:
                recplug.clip_grad_norm_(self.model, self._train.max_grad_norm)
            for optimizer in self._optimizers:
                optimizer.step()
