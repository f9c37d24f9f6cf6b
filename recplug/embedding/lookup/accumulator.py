"""A TBE's gradient between backward and a later step, in memory that grows with the rows read."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from recplug.embedding.lookup import data_parallel, gradients
from recplug.embedding.lookup.gradients import BagGradient, RowGradient
from recplug.embedding.lookup.tbe import Tbe
from recplug.exchange import streams


class Accumulator:
    """One backward's gradient is kept as it came, which costs no pass. From the second on, they are summed by row."""

    def __init__(self, tbe: Tbe, group: dist.ProcessGroup) -> None:
        self._tbe, self._group = tbe, group
        self._own: BagGradient | RowGradient | None = None
        self._summed: RowGradient | None = None  # what `by_row` gave out, which for a replica is over all ranks
        self._stream: torch.Stream | None = None  # on which they were last used

    def add(self, gradient: BagGradient) -> None:
        tbe = self._tbe
        self._take_over()
        if self._own is None:
            self._own = gradient
        elif tbe.tables[0].by_row:
            self._own = gradients.by_row(tbe, [self._own, gradient])
        else:  # tables of several widths, which wait only for the end of a backward
            assert isinstance(self._own, BagGradient)
            self._own = gradients.joined(tbe, [self._own, gradient], np.ones(len(tbe.columns), bool))

    def by_row(self) -> RowGradient | None:
        """The whole gradient, which the caller may scale in place. For data-parallel tables it is a collective."""
        self._take_over()
        if self._own is not None:
            new, self._own = gradients.by_row(self._tbe, [self._own]), None
            if self._tbe.tables[0].replicated:
                new = data_parallel.sum_over_ranks(self._tbe, new, self._group)
            self._summed = new if self._summed is None else gradients.by_row(self._tbe, [self._summed, new])
        return self._summed

    def take(self) -> BagGradient | RowGradient | None:
        """The whole gradient in the cheapest form that a step can use. It is forgotten here."""
        table = self._tbe.tables[0]
        self._take_over()
        as_it_came = self._summed is None and not table.replicated and table.max_gradient is None
        gradient = self._own if as_it_came else self.by_row()
        self.clear()
        return gradient

    def _take_over(self) -> None:
        """A pipeline may run backward on another stream than the optimizer's step."""
        streams.take_over(filter(None, (self._own, self._summed)), self._stream, self._tbe.device)
        self._stream = streams.current_stream(self._tbe.device)

    def clear(self) -> None:
        self._own = self._summed = None

    def forget(self, rows: torch.Tensor) -> None:
        """Forgets the gradient of these rows of the TBE's tables, laid end to end."""
        own: Any = self._own
        self._own = own and gradients.without_rows(self._tbe, own, rows)
        self._summed = self._summed and gradients.without_rows(self._tbe, self._summed, rows)

    def keep_only(self, tables: NDArray[np.bool_]) -> None:
        """Forgets the gradient of all but the marked ones of the TBE's tables."""
        self._take_over()
        own: Any = self._own
        self._own = own and gradients.of_tables(self._tbe, own, tables)
        self._summed = self._summed and gradients.of_tables(self._tbe, self._summed, tables)
