"""A sharded table's parameter. It is a view of a TBE's memory, so what a user does to it has to reach the TBE."""

import logging
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from recplug.errors import ConfigError
from recplug.utils import compat

logger = logging.getLogger("recplug")


class TableParameter(nn.Parameter):
    """This rank's shards of a table, one below another, or an empty tensor if it has none.

    Freezing or unfreezing it calls `on_requires_grad`, and new `data` is copied into the TBE.
    """

    table = ""
    on_requires_grad: Callable[[str, bool], None] | None = None

    @property
    def requires_grad(self) -> bool:
        return super().requires_grad

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self.requires_grad_(requires_grad)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        if self.on_requires_grad:
            self.on_requires_grad(self.table, requires_grad)
        super().requires_grad_(requires_grad)
        return self

    @property
    def data(self) -> torch.Tensor:
        return super().data

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        if (values.shape, values.dtype, values.device) != (self.shape, self.dtype, self.device):
            raise ConfigError(
                f"table {self.table!r} is sharded, and its part here is {_describe(self)}, so it cannot become "
                f"{_describe(values)}; cast, move or replace it before sharding, or use load_state_dict"
            )
        self.data.copy_(values)

    def register_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        return _never_called(self.table, "gradient")

    register_post_accumulate_grad_hook = register_hook

    def add_gradient(self, gradient: torch.Tensor) -> None:
        """An external table's `.grad` grows as autograd would make it."""
        if compat.is_fused(self):
            raise ConfigError(f"table {self.table!r} is external, so its optimizer has to step after backward")
        if self.grad is None:
            self.grad = gradient.to(self.dtype, memory_format=torch.contiguous_format, copy=True)
        else:
            self.grad += gradient

    def refuse_other_gradients(self) -> None:
        """A gradient that comes from anything but the table's lookups would never be applied."""
        table, requires_grad = self.table, self.requires_grad

        def refuse(gradient: torch.Tensor | None) -> None:
            if gradient is not None:
                raise ConfigError(
                    f"the loss depends on the parameter of the sharded table {table!r}, which trains through its "
                    "lookups only; it cannot be tied to a layer or be part of a penalty, so use its .detach()"
                )

        torch.Tensor.register_hook(torch.Tensor.requires_grad_(self, True), refuse)
        torch.Tensor.requires_grad_(self, requires_grad)


class TableHolder(nn.Module):
    """Stands where the unsharded collection has an nn.EmbeddingBag or nn.Embedding."""

    weight: TableParameter

    def __init__(self, weight: TableParameter, state_entry: torch.Tensor | None) -> None:
        """`state_entry` is a tensor to stand for the weight in a state dict, in place of a new view of it."""
        super().__init__()
        self.weight, self._state_entry = weight, state_entry

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if getattr(self, name, param) is not param:
            self._refuse()
        super().register_parameter(name, param)

    def register_forward_hook(self, *args: Any, **kwargs: Any) -> RemovableHandle:
        return _never_called(self.weight.table, "module")

    register_forward_pre_hook = register_full_backward_hook = register_full_backward_pre_hook = register_forward_hook

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("padding_idx", "max_norm", "scale_grad_by_freq") and value is not None and value is not False:
            raise ConfigError(f"table {self.weight.table!r} is sharded, and would ignore {name}")
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:  # parametrizations and pruning start with this
        self._refuse()

    def _refuse(self) -> NoReturn:
        raise ConfigError(
            f"table {self.weight.table!r} is sharded, so its parameter cannot be replaced or tied; copy values into it"
        )

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._state_entry is not None and not keep_vars:
            destination[f"{prefix}weight"] = self._state_entry


def _never_called(table: str, kind: str) -> RemovableHandle:
    """Profilers and loggers put hooks on everything in a model, so this is no error."""
    logger.warning("Table %r is sharded, so a %s hook on it is never called; put it on the collection.", table, kind)
    return RemovableHandle(OrderedDict())


def _describe(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype} of shape {list(tensor.shape)} on {tensor.device}"
