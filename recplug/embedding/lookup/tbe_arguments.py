"""What FBGEMM's TBE does with each of its arguments. It takes them all, and ignores those that it has no use for.

tests/embedding/test_tbe_arguments.py runs the TBE to check this. What holds on CUDA is from FBGEMM's kernels' source.
"""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import SplitTableBatchedEmbeddingBagsCodegen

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
