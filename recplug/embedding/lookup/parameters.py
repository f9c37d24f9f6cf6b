"""A sharded table's parameter. It is a view of a TBE's memory, so what a user does to it has to reach the TBE."""

import re
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn, Self

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torchrec import EmbeddingBagCollection, EmbeddingCollection

from recplug.embedding import frameworks
from recplug.errors import ConfigError
from recplug.utils import compat

# What picks rows or columns, multiplies by the matrix, draws by its shape, or hands it to other ranks or libraries.
_NEEDS_THE_WHOLE = re.compile(
    "__(getitem|setitem|iter|r?matmul|array|dlpack|reduce_ex)__|m?[TH]|t_?|(transpose|index_|scatter|arg).*|permute"
    "|matmul|mm|mv|addmm|linear|einsum|inner|cdist|cosine_similarity|embedding(_bag)?|gather|take|select|narrow"
    "|numpy|tolist|broadcast|all_reduce|.*(uniform|normal)_"
)
# Their results are no values of the table, belong to several parameters, or serve to find an autograd node.
_NOT_ABOUT_VALUES = re.compile("(_|requires_)?grad|_base|backward|size|stride|numel|new.*|.*_like|view_as|_foreach_.*")
_FLATTENS = ("flatten", "ravel", "view", "reshape", "unique", "histc")


class TableParameter(nn.Parameter):
    """This rank's shards of a table, one below another, or an empty tensor if it has none.

    Freezing or unfreezing it calls `on_requires_grad`, and new `data` is copied into the TBE.
    """

    table = ""
    on_requires_grad: Callable[[str, bool], None] | None = None
    # Of a padded table: what `detach` and `data` have given out, which padding.py moves along with the parameter.
    aliases: weakref.WeakValueDictionary[int, torch.Tensor] | None = None
    optimizer: Callable[[], Any] | None = None  # a weak reference to the CollectionOptimizer, which has its gradient

    @property
    def grad(self) -> torch.Tensor | None:
        if optimizer := self.optimizer and self.optimizer():
            optimizer.on_grad_read(self.table)
        return super().grad

    @grad.setter
    def grad(self, gradient: torch.Tensor | None) -> None:
        if not (optimizer := self.optimizer and self.optimizer()):
            torch.Tensor.grad.__set__(self, gradient)  # type: ignore[union-attr]
        elif gradient is None or not gradient.any():
            optimizer.drop_gradient(self.table)
        else:
            raise ConfigError(f"table {self.table!r} is sharded, so it gets a gradient through its lookups only")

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
        return self._remember(super().data)

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        if (values.shape, values.dtype, values.device) != (self.shape, self.dtype, self.device):
            raise ConfigError(
                f"table {self.table!r} is sharded, and its part here is {_describe(self)}, so it cannot become "
                f"{_describe(values)}; cast, move or replace it before sharding, or use load_state_dict"
            )
        self.data.copy_(values)

    def detach(self) -> torch.Tensor:
        return self._remember(super().detach())

    def _remember(self, alias: torch.Tensor) -> torch.Tensor:
        if self.aliases is not None:
            self.aliases[id(alias)] = alias
        return alias

    def register_hook(self, hook: Callable[..., Any]) -> NoReturn:
        _refuse_hook(self.table)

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


class TablePart(torch.Tensor):
    """A tensor that has only this rank's part of a table, and refuses to be used as if it were the whole.

    What works value by value gives a part again. The values may also be flattened, or reduced to a number.
    """

    table: str

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        with compat.as_plain_tensors():
            if _NOT_ABOUT_VALUES.fullmatch(name) or (part := _find_part([args, list(kwargs.values())])) is None:
                return func(*args, **kwargs)
            index = args[1] if name in ("__getitem__", "__setitem__") else None
            takes_all = index is ... or (isinstance(index, slice) and index == slice(None))
            if (_NEEDS_THE_WHOLE.fullmatch(name) and not takes_all) or kwargs.get("dim") is not None:
                _refuse_as_whole(part.table, name)
            if name == "detach" and compat.is_syncing_module_states():
                _refuse_replication(part.table)
            result = func(*args, **kwargs)
            first = result[0] if isinstance(result, tuple | list) and result else result
            if not isinstance(first, torch.Tensor) or first.dim() == 0:
                return result
            if first.dim() == 1 and name in _FLATTENS:
                return result.as_subclass(torch.Tensor)
            if first is not result or result.shape != part.shape:
                _refuse_as_whole(part.table, name)
            if not any(result is each for each in (*args, *kwargs.values())):  # or it has worked in place
                result = result.as_subclass(TablePart)
                result.table = part.table
            return result

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.detach().clone()


class PartParameter(TablePart, TableParameter):
    """The parameter of a table of which some rank lacks a part."""


def _find_part(value: Any) -> TablePart | None:
    if isinstance(value, tuple | list):
        return next((part for part in map(_find_part, value) if part is not None), None)
    return value if isinstance(value, TablePart) else None


class TableHolder(nn.Module):
    """Stands where the unsharded collection has an nn.EmbeddingBag or nn.Embedding."""

    weight: TableParameter

    def __init__(self, weight: TableParameter) -> None:
        super().__init__()
        self.weight = weight
        _watch_for_ddp()

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if getattr(self, name, param) is not param:
            self._refuse()
        super().register_parameter(name, param)

    def register_forward_hook(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse_hook(self.weight.table)

    register_forward_pre_hook = register_backward_hook = register_forward_hook
    register_full_backward_hook = register_full_backward_pre_hook = register_forward_hook

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("padding_idx", "max_norm", "scale_grad_by_freq") and value is not None and value is not False:
            raise ConfigError(f"table {self.weight.table!r} is sharded, and would ignore {name}")
        tables = {nn.Embedding, nn.EmbeddingBag, EmbeddingCollection, EmbeddingBagCollection}
        if name == "qconfig" and (value is not None or tables.intersection(compat.types_being_quantized())):
            compat.cancel_quantization()
            raise ConfigError(
                f"table {self.weight.table!r} is sharded, and cannot be quantized; call recplug.full_state_dict(model) "
                "on every rank, load it into the unsharded model, and quantize that"
            )
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if name == "weight":  # parametrizations and pruning start with this
            self._refuse()
        super().__delattr__(name)

    def _refuse(self) -> NoReturn:
        raise ConfigError(
            f"table {self.weight.table!r} is sharded, so its parameter cannot be replaced or tied; copy values into it"
        )


@cache
def _watch_for_ddp() -> None:
    """DDP registers its module before it compares or broadcasts any parameter."""

    def check(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if isinstance(parent, nn.parallel.DistributedDataParallel) and child is not None:
            for key, parameter in child.named_parameters():
                if isinstance(parameter, TableParameter) and key not in parent.parameters_to_ignore:
                    _refuse_replication(parameter.table)

    register_module_module_registration_hook(check)


def _refuse_replication(table: str) -> NoReturn:
    raise ConfigError(
        f"table {table!r} is sharded, and DDP would overwrite each rank's part with rank 0's. recplug.shard has put "
        "the dense layers under DDP already, so use its model as it is. For accelerator.prepare, "
        f"{frameworks.USE_ACCELERATOR}. In Lightning, {frameworks.USE_STRATEGY}"
    )


def _refuse_as_whole(table: str, operation: str) -> NoReturn:
    raise ConfigError(
        f"table {table!r} is sharded, so `{operation}` would see only this rank's part of it. Look rows up through the "
        f"collection, find each query's best rows by recplug.top_k(model, {table!r}, queries, k), get the whole table "
        "from recplug.full_state_dict(model), set it by init_fn or load_state_dict, or make it data_parallel. Its "
        "entry in the state dict has this rank's shards, with their places"
    )


def _refuse_hook(table: str) -> NoReturn:
    raise ConfigError(
        f"table {table!r} is sharded, so a hook on it would never be called; put the hook on the collection, or watch "
        "only the dense layers"
    )


def _describe(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype} of shape {list(tensor.shape)} on {tensor.device}"
