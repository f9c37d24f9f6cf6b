"""The optimizer that FBGEMM runs in a table's backward."""

from collections.abc import Mapping
from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.distributed.embedding_sharding import EmbeddingShardingInfo
from torchrec.distributed.utils import optimizer_type_to_emb_opt_type

from recplug.config import Optimizer
from recplug.errors import ConfigError
from recplug.utils import compat

_ON_CPU = {
    "sgd": EmbOptimType.EXACT_SGD,
    "adagrad": EmbOptimType.EXACT_ADAGRAD,
    "rowwise_adagrad": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
}
_ON_CUDA = _ON_CPU | {
    "adam": EmbOptimType.ADAM,
    "partial_rowwise_adam": EmbOptimType.PARTIAL_ROWWISE_ADAM,
    "lamb": EmbOptimType.LAMB,
    "partial_rowwise_lamb": EmbOptimType.PARTIAL_ROWWISE_LAMB,
    "lars_sgd": EmbOptimType.LARS_SGD,
}


def optimizer_params(optimizer: Optimizer, device_type: str) -> dict[str, Any]:
    """The config's optimizer as arguments of a TBE."""
    name = optimizer.name
    if device_type == "cpu" and name not in _ON_CPU:
        raise ConfigError(f"optimizer.name: FBGEMM has {name} only on a GPU; on CPU choose from {', '.join(_ON_CPU)}")
    extras = optimizer.model_dump(exclude={"name", "lr"}, exclude_none=True)
    used = () if "sgd" in name else ("eps",) if "adagrad" in name else ("eps", "beta1", "beta2")
    if unused := [key for key in extras if key not in used]:
        raise ConfigError(f"optimizer: {name} has no {unused[0]}; remove it")
    return {"optimizer": _ON_CUDA[name], "learning_rate": optimizer.lr, **extras}


def table_params(info: EmbeddingShardingInfo, optimizer: Optimizer | None, device_type: str) -> dict[str, Any]:
    """A table's fused parameters. The config's optimizer replaces what TorchRec found on the model and the sharder."""
    params = dict(info.fused_params or {})
    if optimizer is not None:
        replaced = compat.in_backward_arguments(info.param)
        params = {key: value for key, value in params.items() if key not in replaced}
        params |= optimizer_params(optimizer, device_type)
    return params


def optimizer_problem(params: dict[str, Any], device_type: str, dtype: torch.dtype, width: int) -> str | None:
    """Why FBGEMM would not train shards of this width as asked. It ignores arguments that its optimizer lacks."""
    kind = params.get("optimizer", EmbOptimType.EXACT_SGD)
    if device_type == "cpu" and kind not in (*_ON_CPU.values(), EmbOptimType.EMAINPLACE_ROWWISE_ADAGRAD):
        return f"recplug runs {kind.value} only on a GPU; on CPU choose from {', '.join(_ON_CPU)}"
    if params.get("momentum") and kind != EmbOptimType.LARS_SGD:
        return f"FBGEMM's {kind.value} has no momentum; remove it"
    if params.get("weight_decay") and kind in (EmbOptimType.EXACT_SGD, EmbOptimType.EXACT_ADAGRAD):
        return f"FBGEMM's {kind.value} has no weight_decay; remove it"
    if params.get("weight_decay") and device_type == "cpu" and dtype == torch.float32:
        return "FBGEMM has no weight_decay for FP32 tables on CPU; remove it"
    if (
        params.get("weight_decay")
        and kind == EmbOptimType.EXACT_ROWWISE_ADAGRAD
        and not params.get("weight_decay_mode")
    ):
        return f"FBGEMM's {kind.value} applies weight_decay only with a weight_decay_mode; add one"
    if width % 4 and "row_wise" in kind.value and kind != EmbOptimType.EXACT_ROWWISE_ADAGRAD:
        return f"its shards have {width} columns, and {kind.value} needs a multiple of 4"
    return None


def padding_correction(params: dict[str, Any], width: int, padded_width: int) -> tuple[float, dict[str, Any]]:
    """A factor for a padded table's gradient, and its fused parameters to go with that.

    Row-wise Adagrad takes the mean of a row's squared gradient over the padded width. With the gradient scaled up
    and the learning rate down by the root of the ratio, its state and its update are those of the true width.
    """
    if width == padded_width or params.get("optimizer") != EmbOptimType.EXACT_ROWWISE_ADAGRAD:
        return 1.0, params
    scale = (padded_width / width) ** 0.5
    return scale, params | ({"weight_decay": params["weight_decay"] * scale} if "weight_decay" in params else {})


def optimizer_name(weight: torch.Tensor, fused_params: Mapping[str, Any] | None) -> str:
    """The config's name for the optimizer that `apply_optimizer_in_backward`, or else the sharder, gave a table."""
    kind = compat.in_backward_class(weight)
    found = optimizer_type_to_emb_opt_type(kind) if kind else (fused_params or {}).get("optimizer")
    return next((name for name, each in _ON_CUDA.items() if each == found), found.value if found else "sgd")
