"""A sharded table's parameter. It is a view of a TBE's memory, so what a user does to it has to reach the TBE."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import nn

from recplug.errors import ConfigError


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

    def refuse_other_gradients(self) -> None:
        """A gradient that comes from anything but the table's lookups would never be applied."""
        table, requires_grad = self.table, self.requires_grad

        def refuse(_: torch.Tensor) -> NoReturn:
            raise ConfigError(
                f"the loss depends on the parameter of the sharded table {table!r}, which trains through its lookups "
                "only; it cannot be tied to a layer or be part of a penalty, so use its .detach()"
            )

        torch.Tensor.requires_grad_(self, True).register_hook(refuse)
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


def _describe(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype} of shape {list(tensor.shape)} on {tensor.device}"
