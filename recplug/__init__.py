"""A TorchRec plugin that trains sharded embeddings faster and sends fewer bytes."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from recplug.app.data.row_lookup import row_lookup as row_lookup
    from recplug.checkpoint.contents import full_state_dict as full_state_dict
    from recplug.checkpoint.load import load_checkpoint as load_checkpoint
    from recplug.checkpoint.save import save_checkpoint as save_checkpoint
    from recplug.config import ShardingConfig as ShardingConfig
    from recplug.embedding.optim.clipping import clip_grad_norm_ as clip_grad_norm_
    from recplug.embedding.optim.scaling import attach_scaler as attach_scaler
    from recplug.embedding.report.profile import profile as profile
    from recplug.embedding.sharder import RecplugSequenceSharder as RecplugSequenceSharder
    from recplug.embedding.sharder import RecplugSharder as RecplugSharder
    from recplug.embedding.sharder import sharders as sharders
    from recplug.embedding.stats import bad_id_counts as bad_id_counts
    from recplug.embedding.stats import collision_stats as collision_stats
    from recplug.embedding.stats import wire_errors as wire_errors
    from recplug.embedding.stats import wire_stats as wire_stats
    from recplug.embedding.wrappers.dynamic_ids import DynamicIds as DynamicIds
    from recplug.errors import ConfigError as ConfigError
    from recplug.errors import InputError as InputError
    from recplug.exchange.codec import codec_registry as codec_registry
    from recplug.kernels.pack import decode as decode
    from recplug.kernels.pack import encode as encode
    from recplug.lockstep import in_step as in_step
    from recplug.metrics.twa import TWA as TWA
    from recplug.metrics.twa import TWAMetric as TWAMetric
    from recplug.planning.planner import plan as plan
    from recplug.registration import register as register
    from recplug.registration import unregister as unregister
    from recplug.serving.apply import apply_updates as apply_updates
    from recplug.serving.publish import publish as publish
    from recplug.serving.retrieval import top_k as top_k
    from recplug.sharding import shard as shard

# Names load on first use: importing TorchRec takes seconds, and `recplug --help` has to work without it.
# No module at the root may have one of these names, since importing it would put the module in their place.
_MODULE_OF = {
    "ConfigError": "errors",
    "DynamicIds": "embedding.wrappers.dynamic_ids",
    "InputError": "errors",
    "RecplugSequenceSharder": "embedding.sharder",
    "RecplugSharder": "embedding.sharder",
    "ShardingConfig": "config",
    "TWA": "metrics.twa",
    "TWAMetric": "metrics.twa",
    "apply_updates": "serving.apply",
    "attach_scaler": "embedding.optim.scaling",
    "bad_id_counts": "embedding.stats",
    "clip_grad_norm_": "embedding.optim.clipping",
    "codec_registry": "exchange.codec",
    "collision_stats": "embedding.stats",
    "decode": "kernels.pack",
    "encode": "kernels.pack",
    "full_state_dict": "checkpoint.contents",
    "in_step": "lockstep",
    "load_checkpoint": "checkpoint.load",
    "plan": "planning.planner",
    "profile": "embedding.report.profile",
    "publish": "serving.publish",
    "register": "registration",
    "row_lookup": "app.data.row_lookup",
    "save_checkpoint": "checkpoint.save",
    "shard": "sharding",
    "sharders": "embedding.sharder",
    "top_k": "serving.retrieval",
    "unregister": "registration",
    "wire_errors": "embedding.stats",
    "wire_stats": "embedding.stats",
}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'recplug' has no attribute {name!r}")
    try:
        module = importlib.import_module(f"recplug.{_MODULE_OF[name]}")
    except (ImportError, OSError) as error:  # a library that will not load is an OSError
        error.add_note("Run `recplug doctor` to check the install of torch, FBGEMM and TorchRec.")
        raise
    return getattr(module, name)


def __dir__() -> list[str]:
    return __all__
