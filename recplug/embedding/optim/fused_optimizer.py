"""A sharded collection's `fused_optimizer`. It also refuses the training loops that would miss the tables."""

import functools
import gc
import inspect
import time
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torchrec.optim.clipping import GradientClippingOptimizer
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizer

from recplug.embedding import frameworks
from recplug.embedding.lookup.parameters import TableParameter
from recplug.embedding.optim.arguments import SGD, config_line, has_optimizer, may_count_steps
from recplug.embedding.optim.table_optimizer import TableOptimizer
from recplug.embedding.resolve import Resolved
from recplug.errors import ConfigError
from recplug.utils import compat, distributed

Kind = TypeVar("Kind")


class CollectionOptimizer(CombinedOptimizer):
    """Holds the optimizers of this rank's TBEs, and exists on a rank that has none too.

    It has a parameter group for each optimizer and rate that the tables start with. The groups hold the collection's
    own parameters, and are the same on every rank and under every plan, as a scheduler's saved state needs.
    """

    def __init__(
        self,
        parts: Sequence[TableOptimizer],
        resolved: Resolved,
        weights: Mapping[str, TableParameter],
        prefix: str,
        group: dist.ProcessGroup,
    ) -> None:
        """`weights` has each table's parameter, and `prefix` is what comes before a table's name in its key."""
        self.parts, self._group, self._prefix, self._unsharded = parts, group, prefix, resolved.unsharded
        self._tables = {name: table for name, table in resolved.tables.items() if not table.external}
        self._weights = {name: weights[name] for name in self._tables}
        groups: dict[Any, dict[str, Any]] = {}
        group_of = {}
        for name, table in self._tables.items():
            rate = table.fused_params.get("learning_rate", 0.01)
            key = table.fused_params.get("optimizer", SGD), rate
            group_of[name] = groups.setdefault(key, {"params": [], "lr": rate})
            group_of[name]["params"].append(weights[name])
            weights[name].optimizer = weakref.ref(self)
        for part in parts:
            part.param_groups = [group_of.get(part.tbe.tables[0].name, part.param_groups[0])]
        self._groups = list(groups.values())
        self.scaling: Any = None  # that of the last backward; see scaling.py
        self.attached_scaler: torch.amp.GradScaler | None = None  # by `attach_scaler`
        self.created = time.monotonic()  # what a scaler has scaled before is not this model's
        self._has_gradients = self._has_stepped = self._others_stepped = False
        self._manual = [name for name, table in self._tables.items() if table.manual]
        self.world_size, self.has_shards = group.size(), not all(table.replicated for table in self._tables.values())
        self._by_default = [name for name, table in self._tables.items() if not has_optimizer(table.fused_params)]
        self._unchecked = self._by_default  # those of them that no backward has trained yet
        self._may_count = any(may_count_steps(table.fused_params) for table in self._tables.values())
        self._checks_counts = self._may_count
        self._uncounted: str | None = None  # a table that has state, but no count of steps
        self.closure_run: int | None = None  # the id of one that a torch optimizer has run since the last `step`
        if self._manual:
            _register_step_hooks()
            _manual.add(self)
        super().__init__(list(parts))

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return list(self._groups)

    @property
    def params(self) -> dict[str, TableParameter]:
        frameworks.check_saving_optimizer(self)  # a CombinedOptimizer reads this, and calls no part's `state_dict`
        return {f"{self._prefix}.{name}.weight": weight for name, weight in self._weights.items()}

    @property
    def has_state(self) -> bool:
        """Whether a table that trains has an optimizer with state. It is the same on every rank."""
        return any(self._tables[name].fused_params.get("optimizer", SGD) != SGD for name in self._trained(self._tables))

    def stepping_in_backward(self) -> list[str]:
        return self._trained(name for name, table in self._tables.items() if not table.manual)

    @torch.compiler.disable
    def step(self, closure: Any = None) -> None:
        if closure is not None and id(closure) != self.closure_run and (trained := self._trained(self._manual)):
            raise ConfigError(
                f"table {trained[0]!r} has `step: manual`, and would step before the closure has made its gradient; "
                "put the optimizer that runs the closure first, as in CombinedOptimizer([dense, model.fused_optimizer])"
            )
        self._has_gradients, self._has_stepped, self.closure_run = False, True, None
        if self.scaling:
            self.scaling.settle()
        for part in self.parts:
            part.step()

    def zero_grad(self, set_to_none: bool = False) -> None:
        self._has_gradients = False
        if self.scaling:
            self.scaling.on_zero_grad()
        super().zero_grad(set_to_none)

    def set_optimizer_step(self, step: int) -> None:
        self._checks_counts, self._uncounted = False, None
        super().set_optimizer_step(step)

    def update_hyper_parameters(self, params_dict: dict[str, Any]) -> None:
        super().update_hyper_parameters(params_dict)
        for group in self._groups:
            group["lr"] = params_dict.get("lr", group["lr"])

    def post_load_state_dict(self) -> None:
        self._checks_counts = self._may_count

    def drop_gradient(self, table: str) -> None:
        """What `weight.grad = None` means for a table."""
        if self.scaling:
            self.scaling.on_zero_grad()
        for part in self.parts:
            part.drop_gradient(table)

    def on_grad_read(self, table: str) -> None:
        """A table's `.grad` is None, so that no other optimizer steps it. Then torch's `zero_grad` and clipping would
        pass over the gradient that waits here, and nothing but that read shows that they were asked for it."""
        reader: Any = inspect.currentframe().f_back.f_back  # type: ignore[union-attr]  # the caller of `.grad`
        code, spec = reader.f_code, self._tables[table]
        if code is torch.nn.Module.zero_grad.__code__:
            return self.drop_gradient(table)
        if not self._weights[table].requires_grad:
            return
        if "clip_grad_value" in code.co_qualname and spec.max_gradient is not None:
            return
        if "clip_grad" in code.co_qualname:
            frameworks.check_clipping(table)
        if not (self._has_gradients and spec.manual):
            return
        if "clip_grad" in code.co_qualname or reader.f_globals.get("__name__") == GradientClippingOptimizer.__module__:
            raise ConfigError(
                f"table {table!r} is sharded, so torch's clipping cannot reach its gradient; call "
                "recplug.clip_grad_norm_(model, max_norm), or set `optimizer.max_gradient` to clip each value. To clip "
                "the dense layers alone, pass only their parameters"
            )

    def on_forward(self) -> None:
        """Runs on every rank. If an optimizer counts steps, it is a collective at first, and once after a load."""
        if torch.is_grad_enabled():
            frameworks.check_training(self)
        if self._checks_counts and torch.is_grad_enabled():
            found = distributed.gather([name for part in self.parts for name in part.uncounted()], self._group)
            self._checks_counts, self._uncounted = False, next((names[0] for names in found if names), None)

    def on_backward(self) -> None:
        """Runs on every rank, when a backward reaches the collection's result, before any of its tables steps."""
        if self._uncounted:
            raise ConfigError(
                f"table {self._uncounted!r} has loaded its optimizer's state without the count of steps, which a bias "
                "correction needs and TorchRec's state dict lacks; call model.fused_optimizer.set_optimizer_step with "
                "that count after loading, or use recplug.save_checkpoint"
            )
        if self._unchecked and (trained := self._trained(self._unchecked)):
            self._refuse_holders(trained, instances_of(Optimizer))
            self._unchecked = [name for name in self._unchecked if name not in trained]
            _watch_next_steps(self)
        elif self._others_stepped:
            _watching.discard(self)
        if not self._has_stepped and (trained := self._trained(self._manual)):
            if self._others_stepped:
                raise ConfigError(
                    f"table {trained[0]!r} has `step: manual`, so it trains only when model.fused_optimizer steps, and "
                    "this loop has stepped another optimizer without it; step both, as in "
                    "CombinedOptimizer([dense, model.fused_optimizer]), or freeze the table. If the loop steps it "
                    "later, call model.fused_optimizer.step() once before the loop"
                )
            _watch_next_steps(self)
        self._has_gradients = True

    def before_other_step(self, optimizer: Optimizer) -> None:
        self._refuse_holders(self._trained(self._by_default), [optimizer])  # which may be newer than the backward

    def after_other_step(self) -> None:
        """Not before it, since a backward in its closure belongs to that same step."""
        # A scaler calls the `step` of torch's fused optimizers even after an overflow.
        self._others_stepped |= compat.current_backward() < 0 and not (self.scaling and self.scaling.overflowed)

    def _trained(self, tables: Iterable[str]) -> list[str]:
        return [name for name in tables if self._weights[name].requires_grad]

    def _refuse_holders(self, tables: list[str], optimizers: Iterable[Optimizer]) -> None:
        """The default SGD would train these tables, while the script has given them, sharded or not, to another."""
        names = {id(each): name for name in tables for each in (self._weights[name], self._unsharded[name]())}
        # TorchRec's wrappers show the groups of the optimizer inside them, which is the one to name.
        for optimizer in (each for each in optimizers if names and not isinstance(each, KeyedOptimizer)):
            for group in getattr(optimizer, "param_groups", ()):
                held = next((names[id(each)] for each in group.get("params", ()) if id(each) in names), None)
                if held and not any(group is own for own in self._groups):
                    raise ConfigError(
                        f"your {type(optimizer).__name__} holds table {held!r}, but cannot step a sharded table, and "
                        f"the table has no optimizer of its own; {config_line(type(optimizer), group)}"
                    )


def instances_of(kind: type[Kind]) -> list[Kind]:
    """All that the process has. This takes a tenth of a second or so."""
    kinds = set(subclasses_of(kind))
    return [each for each in gc.get_objects() if type(each) in kinds]


def subclasses_of(kind: type[Kind]) -> list[type[Kind]]:
    return [kind, *(each for child in kind.__subclasses__() for each in subclasses_of(child))]


# The collections whose first training step is not over. They hear of each step of every optimizer in the process.
_watching: weakref.WeakSet[CollectionOptimizer] = weakref.WeakSet()
# Those that have manual tables, which hear of each closure.
_manual: weakref.WeakSet[CollectionOptimizer] = weakref.WeakSet()


def _watch_next_steps(optimizer: CollectionOptimizer) -> None:
    _register_step_hooks()
    _watching.add(optimizer)


@functools.cache
def _register_step_hooks() -> None:
    def before(optimizer: Optimizer, *_: Any) -> None:
        for each in list(_watching):
            each.before_other_step(optimizer)

    def after(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not isinstance(optimizer, KeyedOptimizer):  # those only pass a closure on
            for each in list(_manual):
                each.closure_run = id(args[1] if len(args) > 1 else kwargs.get("closure"))
        for each in list(_watching):
            each.after_other_step()

    register_optimizer_step_pre_hook(torch.compiler.disable(before))
    register_optimizer_step_post_hook(torch.compiler.disable(after))
