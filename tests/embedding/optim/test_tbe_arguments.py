"""What recplug says of each argument of FBGEMM's TBE, against what the TBE does with it on CPU."""

import inspect

import pytest
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import CacheAlgorithm, PoolingMode, RecordCacheMetrics

from recplug.embedding.lookup.tbe import fused_tbe
from recplug.embedding.optim.arguments import ADAGRAD, RMSPROP, ROWWISE, SGD, Site, ignored_arguments, optimizer_problem

MODE = fbgemm.WeightDecayMode
# Each argument's unusual value, and after it the others that it is tried with.
TRIED = [
    {"learning_rate": 0.5},
    {"eps": 0.5},
    {"momentum": 0.5},
    {"eta": 0.5},
    {"beta1": 0.5},
    {"beta2": 0.5},
    {"max_norm": 0.01},
    {"max_gradient": 0.01},
    {"max_gradient": 0.01, "gradient_clipping": True},
    {"gradient_clipping": True},
    {"weight_decay": 0.5},
    {"weight_decay": 0.5, "weight_decay_mode": MODE.L2},
    {"weight_decay": 0.5, "weight_decay_mode": MODE.DECOUPLE},
    {"weight_decay_mode": MODE.DECOUPLE_GLOBAL, "weight_decay": 0.5},
    {"ensemble_mode": fbgemm.EnsembleModeDefinition(step_ema=1, step_swap=1)},
    {"emainplace_mode": fbgemm.EmainplaceModeDefinition(step_ema=1)},
    {"counter_based_regularization": fbgemm.CounterBasedRegularizationDefinition(counter_halflife=1)},
    {"cowclip_regularization": fbgemm.CowClipDefinition(counter_halflife=1)},
    {"global_weight_decay": fbgemm.GlobalWeightDecayDefinition(start_iter=1)},
    {"optimizer_state_dtypes": {"momentum1": SparseType.BF16}},
    {"extra_optimizer_config": fbgemm.UserEnabledConfigDefinition(use_rowwise_bias_correction=True)},
    {"extra_optimizer_config": fbgemm.UserEnabledConfigDefinition(use_writeback_bwd_prehook=True)},
    {"cache_algorithm": CacheAlgorithm.LFU},
    {"cache_precision": SparseType.FP16},
    {"record_cache_metrics": RecordCacheMetrics(True, True)},
    {"multipass_prefetch_config": fbgemm.MultiPassPrefetchConfig(2), "prefetch_pipeline": True},
    *({key: 1} for key in ("cache_load_factor", "cache_sets", "cache_reserved_memory")),
    *({key: True} for key in ("gather_uvm_cache_stats", "prefetch_pipeline", "use_experimental_tbe", "is_qr_tbe")),
    *({key: True} for key in ("enforce_hbm", "uvm_non_rowwise_momentum", "uvm_host_mapped")),
    {"embedding_table_index_type": torch.int32},
    {"embedding_table_offset_type": torch.int32},
]
if RMSPROP:
    TRIED += [{"ar_alpha": 0.5}, {"ema_beta": 0.5}, {"min_shrinkage": 0.99, "ar_alpha": 50}]
# These choose the optimizer, or are about the output, the checks, the logs or the memory, and do that on CPU too.
NOT_ABOUT_THE_UPDATE = {
    *("optimizer", "output_dtype", "bounds_check_mode", "stats_reporter_config", "tbe_input_multiplexer_config"),
    *("enable_raw_embedding_streaming", "preallocated_host_buffers"),
    "stochastic_rounding",  # which recplug does itself on CPU
}


def trained(params, dtype):
    """The weights after some steps, or None if FBGEMM refuses the arguments."""
    torch.manual_seed(0)
    params = {"weights_precision": SparseType.from_dtype(dtype), "stochastic_rounding": False} | params
    try:
        tbe = fused_tbe([(5, 8)], torch.device("cpu"), pooling_mode=PoolingMode.SUM, **params)
        for _ in range(3):
            tbe(torch.tensor([0, 1, 1, 3]), torch.tensor([0, 2, 4])).backward(torch.linspace(-3, 5, 16).view(2, 8))
    except (AssertionError, RuntimeError, ValueError, NotImplementedError, AttributeError):
        return None
    return tbe.split_embedding_weights()[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("kind", [SGD, ADAGRAD, ROWWISE, *RMSPROP], ids=lambda kind: kind.name)
def test_an_argument_has_an_effect_unless_recplug_says_otherwise(kind, dtype):
    site, wrong = Site("cpu", dtype, 8, "fused"), []
    for arguments in TRIED:
        key, params = next(iter(arguments)), {"optimizer": kind, **arguments}
        with_it = trained(params, dtype)
        without = trained({name: value for name, value in params.items() if name != key}, dtype)
        has_effect = with_it is not None and (without is None or not torch.equal(with_it, without))
        if has_effect == bool(optimizer_problem(params, site) or key in ignored_arguments(params, site)):
            wrong.append((arguments, "has an effect" if has_effect else "raises" if with_it is None else "is ignored"))
    assert not wrong


def test_every_argument_is_accounted_for():
    site = Site("cpu", torch.float32, 8, "fused")
    names = inspect.signature(fbgemm.SplitTableBatchedEmbeddingBagsCodegen.__init__).parameters
    untried = set(names) - {key for arguments in TRIED for key in arguments} - NOT_ABOUT_THE_UPDATE
    assert [name for name in untried if not optimizer_problem({name: 1}, site)] == []
