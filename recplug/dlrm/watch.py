"""What a job reports beside its scores: speed, waits, traffic, rates and calibration. docs/jobs.md defines each."""

import math
import time
from functools import cached_property

import numpy as np
import torch
import torch.distributed as dist

import recplug
from recplug.dlrm.model import Output
from recplug.dlrm.step import Stepper
from recplug.embedding.whole_model import collections_of
from recplug.exchange.waits import waiting_for_ranks
from recplug.utils import distributed


class Watch:
    """Its clocks run from `resume` to `pause`, so that evaluations and checkpoints are in none of the times."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper
        self._resumed_at = self._clocks()
        self._unreported = np.zeros(3)  # seconds, in the order of `_clocks`
        self._counted = np.zeros(2)  # wire bytes and bad ids

    def resume(self) -> None:
        self._resumed_at = self._clocks()

    def pause(self) -> float:
        """Returns the seconds since `resume`."""
        passed = self._clocks() - self._resumed_at
        self._unreported += passed
        return float(passed[0])

    def own_figures(self, outputs: list[Output]) -> list[float]:
        """This rank's part of the figures since the last call. `of_steps` takes their sums over the ranks."""
        weights = torch.cat([batch.weights for _, _, batch in outputs]).double()
        labels = torch.cat([batch.labels for _, _, batch in outputs]).double()
        predictions = torch.cat([logits for _, logits, _ in outputs]).double().sigmoid()
        predicted, positive = torch.stack([weights @ predictions, weights @ labels]).tolist()
        passed = self._clocks() - self._resumed_at
        # What the clocks add from here on, such as the wait for these sums, is left for the next report.
        (seconds, *waits), self._unreported = self._unreported + passed, -passed
        shares = np.zeros((dist.get_world_size(), 2))  # a row for each rank, so that the sum gathers them
        shares[dist.get_rank()] = np.divide(waits, seconds)
        return [predicted, positive, *self._new_counts(), *shares.ravel().tolist()]

    def of_steps(self, sums: list[float], steps: int, dense_rate: float) -> dict[str, float]:
        """The first call is a collective."""
        predicted, positive, wire_bytes, bad_ids, *shares = sums
        for_data, for_ranks = shares[::2], shares[1::2]
        figures = {"waiting/data": sum(for_data) / len(for_data), "waiting/data_max": max(for_data)}
        if self._stepper.device.type == "cpu":  # a GPU's host does not block in a collective
            figures |= {"waiting/ranks": sum(for_ranks) / len(for_ranks), "waiting/ranks_min": min(for_ranks)}
        return figures | {
            "wire_bytes_per_step": wire_bytes / steps,
            "bad_ids": bad_ids,
            "calibration": predicted / positive if positive else math.nan,
            "lr/dense": dense_rate,
            **self._table_rates,
        }

    def of_evaluation(self) -> dict[str, float]:
        """A collective, for the evaluation that has just ended."""
        return dict(zip(("wire_bytes", "bad_ids"), self._stepper.sum_over_ranks(self._new_counts()), strict=True))

    def _clocks(self) -> np.ndarray:
        return np.array([time.perf_counter(), self._stepper.waiting_for_data.seconds, waiting_for_ranks.seconds])

    def _new_counts(self) -> list[float]:
        model, before = self._stepper.model, self._counted
        self._counted = np.array([recplug.wire_stats(model).wire_bytes, sum(recplug.bad_id_counts(model).values())])
        return (self._counted - before).tolist()

    @cached_property
    def _table_rates(self) -> dict[str, float]:
        """A rank has the optimizers of its own shards only. A job never changes their rates, so they are read once."""
        own = {
            table.name: float(optimizer.param_groups[0]["lr"])
            for collection in collections_of(self._stepper.model)
            for optimizer in collection.optimizers
            for table in optimizer.tbe.tables
            if optimizer.has_state  # or else it is frozen, or `external`, and steps with the dense layers
        }
        rates = {name: rate for each in distributed.gather(own) for name, rate in each.items()}
        if len(distinct := set(rates.values())) == 1:
            return {"lr/tables": distinct.pop()}
        return {f"lr/tables/{name}": rate for name, rate in sorted(rates.items())}
