"""Which optimizer a table gets, as arguments of its TBE. The model, the sharder and the config each have a say.

`apply_optimizer_in_backward` overrides the sharder's fused parameters, as in TorchRec. The config's `optimizer`
replaces what those two gave, and a table's own block changes only the keys that it has.

FBGEMM's TBE takes every argument, and ignores those that it has no use for. What is said here of that is checked by
tests/embedding/optim/test_tbe_arguments.py on CPU, and for CUDA is from the source of FBGEMM's kernels.
"""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen,
    WeightDecayMode,
)
from torchrec.distributed.utils import optimizer_type_to_emb_opt_type

from recplug.config import Optimizer, OwnOptimizer, ShardingConfig
from recplug.errors import ConfigError
from recplug.utils import compat

SGD, ADAGRAD, ROWWISE = EmbOptimType.EXACT_SGD, EmbOptimType.EXACT_ADAGRAD, EmbOptimType.EXACT_ROWWISE_ADAGRAD
KINDS = {
    "sgd": SGD,
    "adagrad": ADAGRAD,
    "rowwise_adagrad": ROWWISE,
    "adam": EmbOptimType.ADAM,
    "partial_rowwise_adam": EmbOptimType.PARTIAL_ROWWISE_ADAM,
    "lamb": EmbOptimType.LAMB,
    "partial_rowwise_lamb": EmbOptimType.PARTIAL_ROWWISE_LAMB,
    "lars_sgd": EmbOptimType.LARS_SGD,
}
ADAMS = (EmbOptimType.ADAM, EmbOptimType.PARTIAL_ROWWISE_ADAM)
_OWN = (SGD, ADAGRAD, ROWWISE, *ADAMS)
RMSPROP = [kind for kind in EmbOptimType if kind.name == "ROWWISE_RMSPROP_AR"]  # from FBGEMM 1.9 on
ON_CPU = (*_OWN, EmbOptimType.EMAINPLACE_ROWWISE_ADAGRAD, *RMSPROP)

_ROWWISE = ("eps", "weight_decay", "weight_decay_mode", "max_norm")
_MOMENTS = ("eps", "beta1", "beta2", "weight_decay")
OPTIMIZER_ARGUMENTS: dict[EmbOptimType, tuple[str, ...]] = {
    SGD: (),
    ADAGRAD: ("eps",),
    ROWWISE: (*_ROWWISE, "counter_based_regularization", "cowclip_regularization", "global_weight_decay"),
    EmbOptimType.EMAINPLACE_ROWWISE_ADAGRAD: (*_ROWWISE, "emainplace_mode"),
    EmbOptimType.ENSEMBLE_ROWWISE_ADAGRAD: (*_ROWWISE, "ensemble_mode", "optimizer_state_dtypes"),
    EmbOptimType.ADAM: _MOMENTS,
    EmbOptimType.PARTIAL_ROWWISE_ADAM: (*_MOMENTS, "optimizer_state_dtypes"),
    EmbOptimType.LAMB: _MOMENTS,
    EmbOptimType.PARTIAL_ROWWISE_LAMB: _MOMENTS,
    **dict.fromkeys(RMSPROP, ("eps", "ar_alpha", "ema_beta", "min_shrinkage")),
}
_OF_ANY_OPTIMIZER = {"momentum", "eta"}.union(*OPTIMIZER_ARGUMENTS.values())
_CHANGE_THE_RESULT = ("momentum", "weight_decay", "max_norm")
_FOR_THE_CACHE = (
    *("cache_algorithm", "cache_load_factor", "cache_sets", "cache_reserved_memory", "cache_precision"),
    *("record_cache_metrics", "gather_uvm_cache_stats", "multipass_prefetch_config", "prefetch_pipeline"),
)
_FOR_A_GPU = ("enforce_hbm", "uvm_non_rowwise_momentum", "uvm_host_mapped", "use_experimental_tbe")
_SET_BY_TORCHREC = (
    *("self", "embedding_specs", "feature_table_map", "pooling_mode", "weights_precision", "device", "table_names"),
    *("embedding_shard_info", "res_params"),
)
_TAKEN = {*inspect.signature(SplitTableBatchedEmbeddingBagsCodegen.__init__).parameters, *compat.TORCHREC_FUSED_PARAMS}


class Site(NamedTuple):
    """What decides whether an argument has an effect, apart from the other arguments."""

    device_type: str
    dtype: torch.dtype
    width: int
    compute_kernel: str
    own_kernel: bool = False
    replicated: bool = False
    pooled: bool = True


def name_of(kind: EmbOptimType | str) -> str:
    """The config's name for an optimizer. One that FBGEMM lacks is a string already."""
    return next((name for name, each in KINDS.items() if each == kind), getattr(kind, "value", str(kind)))


def has_own_kernel(params: Mapping[str, Any]) -> bool:
    """Whether recplug's CPU kernel does all that the arguments ask for. The rarer ones are left to FBGEMM's."""
    watchers = ("stats_reporter_config", "tbe_input_multiplexer_config", "enable_raw_embedding_streaming")
    is_plain = _decay_mode(params) in ("NONE", "L2", "DECOUPLE") and not any(map(params.get, watchers))
    return params.get("optimizer", SGD) in _OWN and is_plain


def may_count_steps(params: Mapping[str, Any]) -> bool:
    """False where the update surely does not depend on the number of the step."""
    is_plain = _decay_mode(params) in ("NONE", "L2", "DECOUPLE")
    return not (is_plain and params.get("optimizer", SGD) in (SGD, ADAGRAD, ROWWISE))


def _decay_mode(params: Mapping[str, Any]) -> str:
    return getattr(params.get("weight_decay_mode"), "name", "NONE")


def optimizer_problem(params: Mapping[str, Any], site: Site) -> str | None:
    """Why these shards would not be trained as asked."""
    kind, on_cpu = params.get("optimizer", SGD), site.device_type == "cpu"
    name, decays = name_of(kind), params.get("weight_decay")
    way_out = "or make the table data_parallel, with `optimizer: {name: external}`"
    if kind == EmbOptimType.LARS_SGD:
        return "FBGEMM cannot give the state of lars_sgd, which TorchRec needs; choose another optimizer"
    if kind not in OPTIMIZER_ARGUMENTS:
        return f"its optimizer is {name}, which FBGEMM does not have; choose another in the config, {way_out}"
    if on_cpu and kind not in ON_CPU:
        choices = ", ".join(name for name, each in KINDS.items() if each in ON_CPU)
        return f"recplug runs {name} only on a GPU; on CPU choose from {choices}"
    if on_cpu and kind in ADAMS and not site.own_kernel:
        return f"FBGEMM's backward has {name} only on a GPU; leave backward_kernel at auto"
    for key, value in params.items():
        if key not in _TAKEN or (key in _CHANGE_THE_RESULT and value and key not in OPTIMIZER_ARGUMENTS[kind]):
            return f"FBGEMM's {name} has no {key}; remove it, {way_out}"
        if key in _SET_BY_TORCHREC:
            return f"TorchRec sets {key} itself; remove it from fused_params"
    mode = _decay_mode(params)
    extras = vars(params["extra_optimizer_config"]) if params.get("extra_optimizer_config") else {}
    asked = {"max_norm": params.get("max_norm"), mode: mode == "DECOUPLE_GLOBAL", **extras}
    asked["optimizer_state_dtypes"] = params.get("optimizer_state_dtypes")
    if on_cpu and (lacking := next((key for key, value in asked.items() if value), None)):
        return f"FBGEMM has no {lacking} on CPU; remove it"
    if mode == "DECOUPLE_GLOBAL" and not site.pooled:
        return "FBGEMM has DECOUPLE_GLOBAL only for pooled tables; choose DECOUPLE as the weight_decay_mode"
    if decays and on_cpu and site.dtype == torch.float32 and not site.own_kernel:
        return (
            "FBGEMM's backward has no weight_decay for FP32 tables on CPU; remove it, or leave backward_kernel at auto"
        )
    if decays and "weight_decay_mode" in OPTIMIZER_ARGUMENTS[kind] and mode == "NONE":
        return f"FBGEMM's {name} applies weight_decay only with a weight_decay_mode; add one"
    if site.width % 4 and "row_wise" in kind.value and kind != ROWWISE and not site.own_kernel:
        return f"its shards have {site.width} columns, and {name} needs a multiple of 4"
    return None


def ignored_arguments(params: Mapping[str, Any], site: Site) -> dict[str, str]:
    """Those that are set and have no effect, each with the reason."""
    kind, mode = params.get("optimizer", SGD), _decay_mode(params)
    reasons = dict.fromkeys(_OF_ANY_OPTIMIZER - {*OPTIMIZER_ARGUMENTS.get(kind, ())}, f"{name_of(kind)} has none")
    reasons |= dict.fromkeys(("embedding_table_index_type", "embedding_table_offset_type"), "`indices` sets it")
    for key, needed in (("counter_based_regularization", "COUNTER"), ("cowclip_regularization", "COWCLIP")):
        reasons |= {} if mode == needed else {key: f"it needs a weight_decay_mode of {needed}"}
    if mode != "DECOUPLE_GLOBAL":
        reasons["global_weight_decay"] = "it needs a weight_decay_mode of DECOUPLE_GLOBAL"
    reasons["is_qr_tbe"] = "it is for MTIA devices"
    if not params.get("gradient_clipping"):
        reasons["max_gradient"] = "it needs gradient_clipping"
    if site.dtype == torch.float32:
        reasons["stochastic_rounding"] = "it is for FP16 tables"
    if site.device_type == "cpu":
        reasons |= dict.fromkeys(_FOR_A_GPU, "it is for a GPU")
    if site.compute_kernel != "fused_uvm_caching":
        reasons |= dict.fromkeys(_FOR_THE_CACHE, "it is for the fused_uvm_caching kernel")
    return {key: reasons[key] for key, value in params.items() if key in reasons and value}


_TORCH_ADAMS = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SparseAdam)
_HOW_TORCH_RUNS = ("foreach", "fused", "capturable", "differentiable", "decoupled_weight_decay")
_NEUTRAL_AT_ZERO = ("lr_decay", "initial_accumulator_value", "dampening", "nesterov", "amsgrad", "maximize")
_OFF_AT_ZERO = ("momentum", "weight_decay")


def model_params(weight: torch.Tensor, sharder: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """What `apply_optimizer_in_backward` gave a table, in the TBE's words. Whatever has no such word stays as it is.

    An argument that both it and the `sharder`'s fused parameters leave out has the default of the class that it names.
    """
    classes, given = compat.in_backward_optimizers(weight)
    if not classes:
        return {}
    arguments = inspect.signature(classes[0]).parameters.values()
    defaults = {each.name: each.default for each in arguments if each.default and each.default is not each.empty}
    own = _in_tbe_words(classes, given)
    return {
        key: value
        for key, value in _in_tbe_words(classes, defaults | given).items()
        if key in own or key not in (sharder or {})
    }


def _in_tbe_words(classes: list[type], given: Mapping[str, Any]) -> dict[str, Any]:
    params = {
        "learning_rate" if key == "lr" else key: float(value) if key == "lr" else value
        for key, value in given.items()
        if key not in (*_HOW_TORCH_RUNS, "betas") and (key not in _NEUTRAL_AT_ZERO or value)
    }
    params |= dict(zip(("beta1", "beta2"), given.get("betas", ()), strict=False))
    if len(classes) > 1:
        return params | {"optimizer": " and ".join(each.__name__ for each in classes)}
    if classes[0] is torch.optim.Adam and params.get("weight_decay") and not given.get("decoupled_weight_decay"):
        return params | {"optimizer": "Adam with an L2 weight_decay, unlike AdamW"}
    try:
        kind = EmbOptimType.ADAM if classes[0] in _TORCH_ADAMS else optimizer_type_to_emb_opt_type(classes[0])
    except ValueError:
        kind = classes[0].__name__
    if kind == ROWWISE and params.get("weight_decay"):  # what TorchRec's class does on the unsharded model
        params.setdefault("weight_decay_mode", WeightDecayMode.L2)
    return {"optimizer": kind} | params


def config_line(kind: type, group: Mapping[str, Any]) -> str:
    """Tells how to give the tables what a parameter group of a torch optimizer has."""
    taken = inspect.signature(kind).parameters
    params = _in_tbe_words([kind], {key: value for key, value in group.items() if key in taken and key != "params"})
    params = {key.replace("learning_rate", "lr"): v for key, v in params.items() if v or key not in _OFF_AT_ZERO}
    params.pop("weight_decay_mode", None)  # L2, which is also the config's
    own = params.pop("optimizer")
    if own in KINDS.values() and params.keys() <= {"lr", *OPTIMIZER_ARGUMENTS.get(own, ())}:
        line = ", ".join(f"{key}: {value}" for key, value in {"name": name_of(own), **params}.items())
        return f"to give the tables the same, put `optimizer: {{{line}}}` in the sharding config"
    return (
        "FBGEMM has none like it, so set another `optimizer` in the sharding config, or leave the table to yours with "
        "`{sharding: data_parallel, optimizer: {name: external}}` under `tables`"
    )


def has_optimizer(params: Mapping[str, Any]) -> bool:
    """False if a table with these fused parameters is left with FBGEMM's default."""
    return bool(params.keys() & {"optimizer", "learning_rate"})


def optimizer_params(optimizer: Optimizer | None, device_type: str) -> dict[str, Any]:
    """The config's optimizer as arguments of a TBE, or none if the config leaves the choice to the model."""
    if optimizer is None or not optimizer.chooses:
        return {}
    params = {"optimizer": KINDS[optimizer.name], "learning_rate": optimizer.lr}
    return _with_arguments(params, optimizer, "optimizer", device_type)


def _with_arguments(
    params: dict[str, Any], block: Optimizer | OwnOptimizer, key: str, device_type: str
) -> dict[str, Any]:
    kind = params.get("optimizer", SGD)
    if block.name and device_type == "cpu" and kind not in ON_CPU:
        choices = ", ".join(name for name, each in KINDS.items() if each in ON_CPU)
        raise ConfigError(f"{key}.name: FBGEMM has {block.name} only on a GPU; on CPU choose from {choices}")
    extras = block.model_dump(include={"eps", "beta1", "beta2", "weight_decay"}, exclude_none=True)
    if extras.get("weight_decay") == 0 and "weight_decay" not in params:
        del extras["weight_decay"]
    elif kind == ROWWISE and extras.get("weight_decay"):
        extras["weight_decay_mode"] = params.get("weight_decay_mode", WeightDecayMode.L2)
    if unused := [name for name in extras if name not in OPTIMIZER_ARGUMENTS.get(kind, extras)]:
        raise ConfigError(f"{key}: {name_of(kind)} has no {unused[0]}; remove it")
    return params | extras


def table_params(
    table: str, weight: torch.Tensor, given: Mapping[str, Any], config: ShardingConfig, device_type: str
) -> dict[str, Any]:
    """A table's fused parameters. `given` has the sharder's, with the model's laid over them."""
    params, own = dict(given), config.table(table).optimizer
    if own.name == "external":
        return _without_optimizer(params, weight)
    if chosen := optimizer_params(config.optimizer, device_type):
        params = {key: value for key, value in params.items() if key not in model_params(weight)} | chosen
    if own.name and KINDS[own.name] != params.get("optimizer", SGD):
        rate = {key: value for key, value in params.items() if key == "learning_rate"}
        params = _without_optimizer(params, weight) | rate
    params |= {"optimizer": KINDS[own.name]} if own.name else {}
    params |= {} if own.lr is None else {"learning_rate": own.lr}
    return _with_arguments(params, own, f"the optimizer of table {table!r}", device_type)


def _without_optimizer(params: Mapping[str, Any], weight: torch.Tensor) -> dict[str, Any]:
    dropped = {"optimizer", "learning_rate", "momentum", "eta", *model_params(weight)}.union(
        *OPTIMIZER_ARGUMENTS.values()
    )
    return {key: value for key, value in params.items() if key not in dropped}


def choice_warning(weight: torch.Tensor, given: Mapping[str, Any], params: Mapping[str, Any] | None) -> str | None:
    """What a user would not expect of the optimizer that a table ends with. An external table has no `params`."""
    if params is None:
        own = model_params(weight)
        return f"has {_describe(own, [])} from the model, which `name: external` replaces with yours." if own else None
    if not has_optimizer(params):
        return "has no optimizer, so it gets TorchRec's default, SGD at 0.01. Set `optimizer` in the sharding config."
    changed = [key for key in given if key not in params or params[key] != given[key]]
    if changed:
        source = "the model" if model_params(weight) else "fused_params"
        before, after = (_describe(each, changed) for each in (given, params))
        return f"has {before} from {source}, which the sharding config replaces with {after}."
    if model_params(weight) and "learning_rate" not in params:  # TorchRec's placeholder classes have no defaults
        return f"has no lr in its {compat.in_backward_optimizers(weight)[0][0].__name__}, so it gets FBGEMM's 0.01."
    return None


def _describe(params: Mapping[str, Any], keys: list[str]) -> str:
    others = [f", {key}={params[key]}" for key in keys if key in params and key not in ("optimizer", "learning_rate")]
    return f"{name_of(params.get('optimizer', SGD))}(lr={params.get('learning_rate', 0.01)}{''.join(others)})"


def padding_correction(params: dict[str, Any], width: int, padded_width: int) -> tuple[float, dict[str, Any]]:
    """A factor for a padded table's gradient, and its fused parameters to go with that.

    Row-wise Adagrad takes the mean of a row's squared gradient over the padded width. With the gradient scaled up
    and the learning rate down by the root of the ratio, its state and its update are those of the true width.
    """
    if width == padded_width or params.get("optimizer") != ROWWISE:
        return 1.0, params
    scale = (padded_width / width) ** 0.5
    return scale, params | ({"weight_decay": params["weight_decay"] * scale} if "weight_decay" in params else {})


def optimizer_name(table: str, weight: torch.Tensor, sharder: Mapping[str, Any] | None, config: ShardingConfig) -> str:
    """The config's name for the optimizer that a table ends with. `sharder` has its sharder's fused parameters."""
    params = {**(sharder or {}), **model_params(weight), **optimizer_params(config.optimizer, "cuda")}
    return config.table(table).optimizer.name or name_of(params.get("optimizer", SGD))
