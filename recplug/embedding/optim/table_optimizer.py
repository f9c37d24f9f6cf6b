"""The optimizer of one TBE's tables: it takes the gradients of their lookups, and decides when to step.

A gradient's way is `take_gradient`, `_complete`, `step`, and then the `update` of one of updaters.py.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torchrec.distributed.batched_embedding_kernel import EmbeddingFusedOptimizer
from torchrec.optim.fused import FusedOptimizer
from torchrec.optim.keyed import KeyedOptimizer

from recplug.embedding.conventions import gradient_divisor
from recplug.embedding.lookup.parameters import TableParameter
from recplug.embedding.lookup.tbe import BagGradient, Tbe
from recplug.embedding.optim import gradients
from recplug.embedding.optim.arguments import OPTIMIZER_ARGUMENTS, SGD
from recplug.embedding.optim.gradients import Accumulator, RowGradient
from recplug.embedding.optim.updaters import updater_for
from recplug.errors import ConfigError
from recplug.utils import compat
from recplug.utils.compat import Shard, ShardedTensor, ShardMetadata
from recplug.utils.profiling import phase


class TableOptimizer(FusedOptimizer):
    """A part of the model's `fused_optimizer`. Its one parameter group, which other TBEs may share, has the rate.

    The tables step as soon as each of their lookups in a backward has its gradient. With reentrant activation
    checkpointing, more lookups can appear during backward, so they step when it has ended. Manual tables wait for the
    user's `step`, and under a scaler all wait until it has ruled out an overflow.
    """

    def __init__(self, tbe: Tbe, weights: Mapping[str, TableParameter], prefix: str, group: dist.ProcessGroup) -> None:
        """`weights` has each table's parameter, and `prefix` is what comes before a table's name in its key."""
        self.tbe, settings = tbe, tbe.settings
        self._names = np.array([table.name for table in tbe.tables])
        self._counts = np.zeros(len(tbe.tables), np.int64)  # each table's steps. A frozen one falls behind
        self._counts_steps = False  # whether the update depends on them
        self.placed: dict[str, Any] = {}  # by a parameter's key, the tensor that says where its shards lie
        self._weights, self._prefix, self._group = weights, prefix, group
        super().__init__({}, {}, [{"params": [], "lr": settings.fused_params.get("learning_rate", 0.01)}])
        self.table_keys = [f"{prefix}.{table.name}.weight" for table in tbe.tables]
        self._updater = updater_for(tbe)
        self.has_state = not settings.frozen and not settings.external
        self.accumulated = Accumulator(tbe, group)
        self.unscale: Callable[[torch.Tensor], None] | None = None  # an attached scaler's
        self._with_gradient = np.zeros_like(self.tbe.trained)  # the tables that `accumulated` has something for
        self._pending: list[BagGradient] = []
        self._backward = -1  # the one that they came from
        self._has_hidden_lookups = self._steps_at_end = False
        self._describe_state()

    def on_lookup(self) -> None:
        """Notes whether the next backward can see all its lookups from the start."""
        if compat.current_backward() >= 0:  # a checkpoint recomputes
            self._wait_for_end_if_hidden()
        elif self._steps_at_end:  # the last backward has ended in an error
            self._pending, self._steps_at_end = [], False
        self._has_hidden_lookups |= compat.inside_function_forward()

    def take_gradient(self, node: Any, gradient: BagGradient, of_weights: bool) -> torch.Tensor | None:
        """Takes the gradient of a lookup from its autograd node. Returns that of its per-sample weights, if asked."""
        tbe, settings = self.tbe, self.tbe.settings
        tbe.padding.restore()
        if settings.padded:  # the exchange leaves the padding's gradient unwritten
            gradient.values.view(-1, tbe.width)[:, settings.row_width :] = 0
        weights_gradient = gradients.of_weights(tbe, gradient) if of_weights else None
        if not _reaches_tables(node):
            return weights_gradient
        if node.evicted:  # by a later forward
            gradient = gradients.without_rows(tbe, gradient, torch.cat(node.evicted))
        if self.unscale and not settings.external:
            self.unscale(gradients.without_empty_bags(tbe, gradient))
        if settings.max_output_gradient is not None:
            gradient.values.clamp_(-settings.max_output_gradient, settings.max_output_gradient)
        node.backward_id = backward = compat.current_backward()
        self._wait_for_end_if_hidden()
        if backward != self._backward and not self._steps_at_end:  # an earlier one may have ended in an error
            self._pending, self._backward = [], backward
        # As in torch, a table gets a gradient only if it was trained in the forward, and still is.
        self._pending.append(gradients.joined(tbe, [gradient], node.features))
        is_last = all(each.backward_id == backward or not compat.will_run(each) for each in self.tbe.lookups)
        if is_last and not self._steps_at_end:
            self._complete()
        return weights_gradient

    def _wait_for_end_if_hidden(self) -> None:
        if self._has_hidden_lookups and not self._steps_at_end:
            self._pending, self._steps_at_end = [], True
            compat.at_end_of_backward(self._complete)

    def _complete(self) -> None:
        """Accumulates the gradient of a whole backward, and steps unless the tables have to wait."""
        pending, self._pending = self._pending, []
        self._has_hidden_lookups = self._steps_at_end = False
        if not pending or not self.tbe.trained_features.any():
            return
        with phase("accumulate", self.tbe):
            self.accumulated.add(gradients.joined(self.tbe, pending, self.tbe.trained_features))
        self._with_gradient |= self.tbe.trained
        if self.tbe.settings.external:
            self._hand_over()
        elif not self.tbe.settings.manual and not self.unscale:
            self.step()

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:
        """Takes one step in what has accumulated, if anything has. For data-parallel tables it is a collective."""
        with phase("update", self.tbe):
            gradient, bound = self.accumulated.take(), self.tbe.settings.max_gradient
            if gradient is not None:
                self.tbe.take_over()
                if bound is not None:
                    gradient.values.clamp_(-bound, bound)
                self._update(gradient)
                self._counts += self._with_gradient
                self._with_gradient[:] = False

    def _update(self, gradient: Any) -> None:
        """A TBE's update takes one count of steps, so there is one update for each count that matters."""
        counts = set(self._counts[self._with_gradient].tolist())
        if len(counts) == 1 or not self._counts_steps:
            return self._updater.update(gradient, self.lr, max(counts))
        for count in sorted(counts):
            self._updater.update(gradients.of_tables(self.tbe, gradient, self._counts == count), self.lr, count)

    def _hand_over(self) -> None:
        """Gives each table the ranks' mean gradient as its `.grad`, as DDP would."""
        tbe, gradient = self.tbe, self.accumulated.take()
        assert isinstance(gradient, RowGradient)
        whole = gradient.values.new_zeros(int(tbe.row_bounds[-1]), tbe.width)
        whole[gradient.rows] = gradient.values * (gradient_divisor(self._group) / self._group.size())
        for table, values in zip(tbe.tables, whole.split(np.diff(tbe.row_bounds).tolist()), strict=True):
            if self._weights[table.name].requires_grad:
                self._weights[table.name].add_gradient(values[:, : table.dim])

    @property
    def lr(self) -> float:
        return float(self.param_groups[0]["lr"])

    @property
    def steps(self) -> int:
        """The highest count of steps among the tables that train."""
        return int((self._counts * self.tbe.trained).max())

    def steps_of(self, key: str) -> int:
        return int(self._counts[self.table_keys.index(key)])

    def set_steps_of(self, key: str, steps: int) -> None:
        self._counts[[each == key for each in self.table_keys]] = steps

    def uncounted(self) -> list[str]:
        """The tables with loaded state but no count of steps, for which TorchRec's state dict mostly has no place."""
        tables = zip(self._names.tolist(), self._counts, self._row_states(), strict=True) if self._counts_steps else ()
        return [name for name, count, states in tables if not count and any(state.any() for state in states)]

    def _row_states(self) -> list[list[torch.Tensor]]:
        """For each table, the state that has a value for each row or weight, which is all but the count of steps."""
        return [[own[name] for name in own if name != compat.STEP_COUNT] for own in self._updater.states()]

    def set_trained(self, name: str, trained: bool) -> None:
        """Freezes or unfreezes a table."""
        if trained:
            self.allocate_state()
        else:
            self.drop_gradient(name)
        self.tbe.set_trained(name, trained)

    def drop_gradient(self, name: str) -> None:
        if self._with_gradient.any() and name in self._names:
            self._with_gradient &= self._names != name
            if self._with_gradient.any():
                self.accumulated.keep_only(self._with_gradient)
            else:
                self.accumulated.clear()

    def reset_rows(self, index: int, rows: torch.Tensor, values: torch.Tensor) -> None:
        """Gives rows of the TBE's table `index` new weights, and neither the state nor any gradient of the old ones."""
        tbe = self.tbe
        with tbe.edited_weights() as weights:
            weights[tbe.tables[index].name][rows, : values.size(1)] = values
            for states in self._row_states()[index : index + 1]:
                for state in states:
                    state.data.index_fill_(0, rows, 0)
        rows = rows + int(tbe.row_bounds[index])
        self.accumulated.forget(rows)
        for node in self.tbe.lookups:
            node.evicted.append(rows)

    def allocate_state(self) -> None:
        """Tables that were frozen when they were sharded have no optimizer state until they need it."""
        if not self.has_state and not self.tbe.settings.external:
            for table in self.tbe.tables:
                table.check_trainable()
            self.tbe.rebuild(self.tbe.kernel.config.fused_params | self.tbe.settings.tbe_params)
            self.has_state = True
            self._describe_state()

    def _describe_state(self) -> None:
        """Fills `params` and `state` as TorchRec's fused optimizers do. Wrappers share these dicts, so they stay."""
        if self.has_state:
            self._updater.allocate_state()
            self._counts_steps = any(map(compat.counts_steps, self._updater.states()))
        if not self.tbe.settings.external:
            # The TBE's own count is of forwards, so a state dict saves and loads this one in its place.
            counts = torch.from_numpy(self._counts).split(1)
            states = [
                {name: counts[index] if name == compat.STEP_COUNT else each for name, each in own.items()}
                for index, own in enumerate(self._updater.states())
            ]
            found = _stock_state(self.tbe, states, self._weights, self._group)
            for name, (placed, state) in found.items():
                key, weight = f"{self._prefix}.{name}.weight", self._weights[name]
                self.params[key], self.placed[key] = weight, placed
                if self.has_state or not self.tbe.settings.replicated:
                    self.state.setdefault(weight, {}).update(state)

    def zero_grad(self, set_to_none: bool = False) -> None:
        self.accumulated.clear()
        self._with_gradient[:] = False

    def state_dict(self) -> dict[str, Any]:
        self.tbe.padding.hide()
        return KeyedOptimizer(self.params, self.state, []).state_dict()  # its group may have other TBEs' tables

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if any(map(state_dict["state"].get, self.table_keys)):
            self.allocate_state()
        super().load_state_dict(state_dict)

    def set_optimizer_step(self, step: int) -> None:
        self._counts[:] = step

    def update_hyper_parameters(self, params_dict: dict[str, Any]) -> None:
        has_moments = "beta1" in OPTIMIZER_ARGUMENTS.get(self.tbe.settings.fused_params.get("optimizer", SGD), ())
        decays = has_moments or self.tbe.module.optimizer_args.weight_decay_mode
        if params_dict.get("weight_decay") and not decays:
            raise ConfigError(
                f"table {self.tbe.tables[0].name!r} was sharded without weight decay, so it cannot get any"
            )
        self.tbe.module.update_hyper_parameters(params_dict)


def _reaches_tables(node: Any) -> bool:
    """False in a backward that asks only for other gradients, such as those of the per-sample weights."""
    try:
        return compat.will_run(node.next_functions[0][0])
    except RuntimeError:
        raise ConfigError("torch.autograd.grad cannot return the gradient of a sharded table; use backward") from None


def _stock_state(
    tbe: Tbe,
    states: Sequence[Mapping[str, torch.Tensor]],
    weights: Mapping[str, torch.Tensor],
    group: dist.ProcessGroup,
) -> dict[str, tuple[Any, dict[str, Any]]]:
    """For each table's name, the weight by which an optimizer knows it, and its state, which aliases `states`.

    The state has the names, and lies in the ShardedTensors, that stock TorchRec gives it.
    """
    if tbe.settings.replicated:
        found: dict[str, tuple[Any, dict[str, Any]]] = {
            table.name: (
                weights[table.name],
                {
                    f"{table.name}.{key if index else 'momentum1'}": each
                    for index, (key, each) in enumerate(own.items())
                },
            )
            for table, own in zip(tbe.tables, states or [{}] * len(tbe.tables), strict=True)
        }
    else:
        # TorchRec takes only state that is on the table's device, and the count of steps is on the host.
        on_device = [
            {key: tbe.module.iter if key == compat.STEP_COUNT else each for key, each in own.items()} for own in states
        ]
        with compat.ranks_per_host(tbe.tables[0].ranks_per_host):
            stock = EmbeddingFusedOptimizer(tbe.kernel.config, tbe.module, group, all_optimizer_states=on_device)
        found = {key.removesuffix(".weight"): (weight, stock.state[weight]) for key, weight in stock.params.items()}
        for table, own in zip(tbe.tables, states, strict=False):
            if compat.STEP_COUNT in own:
                state, key = found[table.name][1], f"{table.name}.{compat.STEP_COUNT}"
                state[key] = _on_host(state[key], own[compat.STEP_COUNT])
    for table in {table.name: table for table in tbe.tables if table.padded}.values():
        weight, state = found[table.name]
        narrowed = {name: tbe.padding.narrowed(each, table, group) for name, each in state.items()}
        found[table.name] = weight if table.replicated else tbe.padding.narrowed(weight, table, group), narrowed
    return found


def _on_host(entry: ShardedTensor, count: torch.Tensor) -> ShardedTensor:
    """The same shards, each of which is `count`."""

    def moved(shard: Any) -> ShardMetadata:
        return ShardMetadata(shard.shard_offsets, shard.shard_sizes, f"rank:{shard.placement.rank()}/cpu")

    metadata = copy.copy(entry.metadata())
    metadata.shards_metadata = list(map(moved, metadata.shards_metadata))
    shards = [Shard(count, moved(shard.metadata)) for shard in entry.local_shards()]
    return compat.sharded_tensor(shards, metadata, compat.group_of(entry))
