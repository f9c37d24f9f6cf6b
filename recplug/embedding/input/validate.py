"""Checks a user's batch before it is sent. Given a bad one, FBGEMM would train the wrong rows, or crash."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torchrec import KeyedJaggedTensor
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from recplug.config import ShardingConfig
from recplug.embedding.layout import Output
from recplug.errors import InputError, did_you_mean
from recplug.kernels import segments
from recplug.kernels.bags import Bags, LocalBatch
from recplug.kernels.scan import scan
from recplug.utils.arrays import INT32_MAX, Ints, bounds_of, ints, starts_of

logger = logging.getLogger("recplug")

_INDEX_TYPES = (torch.int32, torch.int64)
_NARROW_TYPES = (torch.int8, torch.uint8, torch.int16, torch.uint16)

WeightsFrom = Callable[["BatchValidator", Bags], torch.Tensor]


class BatchValidator:
    """Turns a KeyedJaggedTensor into one run of bags for each output, or raises InputError."""

    def __init__(self, outputs: Sequence[Output], config: ShardingConfig, rank: int, device: torch.device) -> None:
        self._outputs = outputs
        self.bad_id_counts = np.zeros(len(outputs), np.int64)
        self._config = config
        self._weighted = outputs[0].table.weighted
        self._has_ignored_weights = False
        self._rank = rank
        self._device = device
        self._table_rows = ints(output.table.rows for output in outputs)
        self._keys: list[str] | None = None
        self._key_of_output = ints([])

    def read(self, batch: KeyedJaggedTensor, weights_from: WeightsFrom | None = None) -> LocalBatch:
        """The batch's features in the order of the outputs, whatever the order of its keys.

        `weights_from` gives weights in place of the batch's own. It sees the bags before any bad id is dropped.
        """
        try:
            return self._read(maybe_td_to_kjt(batch, None), weights_from)
        except InputError:
            raise
        except Exception as error:  # whatever it is, the other ranks have to hear of it
            raise self._error(f"it is no usable KeyedJaggedTensor: {error!r}") from error

    def _read(self, batch: KeyedJaggedTensor, weights_from: WeightsFrom | None) -> LocalBatch:
        keys = batch.keys()
        chosen = self._find_keys(keys)
        if batch.lengths_or_none() is None and batch.offsets_or_none() is None:
            raise self._error("it has neither lengths nor offsets; give it lengths, with one for each key and sample")
        lengths, ids = self._integers(batch.lengths(), "lengths"), self._integers(batch.values(), "ids")
        weights = None if weights_from else self._weights(batch.weights_or_none(), ids)
        bag_counts = self._bag_counts(batch, lengths)
        bags, bad_ids, bad_weights = scan(lengths, ids, weights, bag_counts, chosen, self._table_rows)
        if bags is None:
            raise self._bad_lengths(keys, lengths, bag_counts, ids.numel())
        if bad_weights and self._config.check_inputs:
            raise self._bad_weight(bags)
        if weights_from:
            bags = replace(bags, weights=weights_from(self, bags))
        if bad_ids and not self._outputs[0].table.managed:  # any raw id is good
            bags = self._with_ids_in_range(bags)
        if (inverse := batch.inverse_indices_or_none()) is not None:
            return self._with_inverse(bags, *inverse)
        if self._outputs[0].table.pooled and len(set(bags.bag_counts.tolist())) > 1:
            raise self._error("its features differ in their batch sizes, so it needs inverse_indices")
        return LocalBatch.plain(bags)

    def check_lengths(self, bags: Bags, longest: Ints, limit: str) -> None:
        """Raises unless each output's bags have at most `longest` ids, which is its number of `limit`."""
        if not segments.all_below(bags.lengths, bags.bag_counts, longest + 1):
            limits = segments.spread(longest, bags.bag_counts, bags.lengths.device)
            output, bag = self._first(bags.bag_counts, bags.lengths > limits)
            problem = f"a bag has {int(bags.lengths[bag])} ids, and there are {int(limits[bag])} {limit}"
            raise self._error(problem, output.feature)

    def _with_inverse(self, bags: Bags, keys: list[str], indices: torch.Tensor) -> LocalBatch:
        """`indices` has a row for each of the keys, which names each sample's bag."""
        if indices.dim() != 2 or len(indices) != len(keys):
            raise self._error(f"its inverse_indices have shape {list(indices.shape)}, for {len(keys)} keys")
        samples = np.full(len(self._outputs), indices.size(1), np.int64)
        flat = self._integers(indices.flatten(), "inverse_indices")
        inverse = segments.gather(flat, self._places(keys, "inverse_indices") * samples, samples)
        if not segments.all_below(inverse, samples, bags.bag_counts):
            limits = segments.spread(bags.bag_counts, samples, inverse.device)
            output, index = self._first(samples, (inverse < 0) | (inverse >= limits))
            problem = f"inverse index {int(inverse[index])} is outside its {int(limits[index])} bags"
            raise self._error(problem, output.feature)
        inverse = segments.shifted(inverse, starts_of(bags.bag_counts), samples)
        return LocalBatch(bags, samples, inverse, np.ones(len(samples), bool))

    def _error(self, problem: str, feature: str | None = None) -> InputError:
        subject = "the batch" if feature is None else f"feature {feature!r}"
        return InputError(f"{subject} on rank {self._rank}: {problem}")

    def _find_keys(self, keys: list[str]) -> Ints:
        if keys != self._keys:
            self._key_of_output, self._keys = self._places(keys, "keys"), list(keys)
        return self._key_of_output

    def _places(self, keys: list[str], name: str) -> Ints:
        place = {key: index for index, key in enumerate(keys)}
        for output in self._outputs:
            if output.feature not in place:
                hint = f"; {did_you_mean(output.feature, keys)}" if keys else ""
                raise self._error(f"it is not among the batch's {name}{hint}", output.feature)
            if len(place) < len(keys) and keys.count(output.feature) > 1:
                raise self._error(f"it is among the batch's {name} more than once", output.feature)
        return ints(place[output.feature] for output in self._outputs)

    def _check_place(self, tensor: torch.Tensor, name: str) -> None:
        if tensor.device != self._device:
            raise self._error(f"its {name} are on {tensor.device}, and the tables on {self._device}")
        if tensor.dim() != 1:
            raise self._error(f"its {name} have shape {list(tensor.shape)}; they must be flat")

    def _integers(self, tensor: torch.Tensor, name: str) -> torch.Tensor:
        self._check_place(tensor, name)
        if tensor.dtype in _INDEX_TYPES:
            return tensor
        # torch.tensor([]) is float32, and TorchRec allows it.
        if tensor.dtype not in _NARROW_TYPES and tensor.numel() > 0:
            raise self._error(f"its {name} are {tensor.dtype}; they must be int32 or int64")
        return tensor.int()

    def _weights(self, weights: torch.Tensor | None, ids: torch.Tensor) -> torch.Tensor | None:
        if weights is None:
            if self._weighted and ids.numel() > 0:
                raise self._error("it has no weights, but the collection is weighted")
            return ids.float() if self._weighted else None
        if not self._outputs[0].table.pooled:  # as in the unsharded module, they belong to another collection
            return None
        if not self._weighted and self._outputs[0].table.managed:  # as TorchRec's sharder for these lets a program do
            if not self._has_ignored_weights and self._rank == 0:
                logger.warning(
                    "Table %r is not weighted, and ignores the batch's weights.", self._outputs[0].table.name
                )
            self._has_ignored_weights = True
            return None
        if not self._weighted:
            raise self._error("it has weights, but the collection is not weighted; drop them, or set is_weighted=True")
        self._check_place(weights, "weights")
        if weights.numel() != ids.numel():
            raise self._error(f"it has {weights.numel()} weights for {ids.numel()} ids")
        return weights.float()

    def _bag_counts(self, batch: KeyedJaggedTensor, lengths: torch.Tensor) -> Ints:
        counts, keys = batch.stride_per_key(), len(batch.keys())
        if len(counts) != keys or sum(counts) != lengths.numel() or min(counts) < 0:
            sizes = counts if batch.variable_stride_per_key() else batch.stride()
            raise self._error(f"it has {lengths.numel()} lengths, for {keys} keys with batch size {sizes}")
        return ints(counts)

    def _bad_lengths(self, keys: list[str], lengths: torch.Tensor, bag_counts: Ints, id_count: int) -> InputError:
        for bag in ((lengths < 0) | (lengths > min(id_count, INT32_MAX))).nonzero().flatten()[:1].tolist():
            problem = f"a bag has length {int(lengths[bag])}, in a batch of {id_count} ids"
            return self._error(problem, keys[_run_of(bag, bounds_of(bag_counts))])
        return self._error(f"its lengths sum to {int(lengths.sum())}, but it has {id_count} ids")

    def _with_ids_in_range(self, bags: Bags) -> Bags:
        limits = segments.spread(self._table_rows, bags.id_counts, bags.ids.device)
        bad = (bags.ids < 0) | (bags.ids >= limits)
        if self._config.bad_ids == "error" and self._config.check_inputs:
            output, index = self._first(bags.id_counts, bad)
            problem = f"id {int(bags.ids[index])} is outside table {output.table.name!r} ({output.table.rows} rows)"
            raise self._error(f"{problem}; set bad_ids to modulo or drop to go on", output.feature)
        self.bad_id_counts += segments.sums(bad.int(), bags.id_counts)
        return replace(bags, ids=bags.ids.remainder(limits)) if self._config.bad_ids == "modulo" else bags.keeping(~bad)

    def _bad_weight(self, bags: Bags) -> InputError:
        assert bags.weights is not None
        output, index = self._first(bags.id_counts, ~bags.weights.isfinite())
        return self._error(f"a weight is {bags.weights[index].item()}", output.feature)

    def _first(self, counts: Ints, marked: torch.Tensor) -> tuple[Output, int]:
        index = int(marked.nonzero()[0])
        return self._outputs[_run_of(index, bounds_of(counts))], index


def _run_of(index: int, bounds: Ints) -> int:
    return int(np.searchsorted(bounds, index, side="right")) - 1
