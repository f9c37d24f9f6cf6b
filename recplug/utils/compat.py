"""Every private name of torch, TorchRec and FBGEMM that recplug touches, apart from what its subclasses inherit.

tests/utils/test_compat.py checks them. Importing this module imports torch alone, so that the kernels can use it.
"""

import importlib
import inspect
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import FrameType
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.distributed._shard.sharded_tensor import Shard as Shard
from torch.distributed._shard.sharded_tensor import ShardedTensor as ShardedTensor
from torch.distributed._shard.sharded_tensor import ShardedTensorMetadata
from torch.distributed._shard.sharded_tensor import ShardMetadata as ShardMetadata
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

# The modules that each hold their own binding of `get_default_sharders`.
DEFAULT_SHARDER_MODULES = (
    "torchrec.distributed.sharding_plan",
    "torchrec.distributed.model_parallel",
    "torchrec.distributed.shard",
    "torchrec.distributed.planner.planners",
)

# The logger on which torch.fx reports routine events while a pipeline traces the model.
FX_LOGGER = "torch.fx._symbolic_trace"

COMPILED_PREFIX = "_orig_mod."

# A fused parameter that only keeps tables with different values in different TBEs.
TBE_GROUP_KEY = "_batch_key"

# The name under which some of FBGEMM's optimizers have the TBE's count of steps in each table's state.
STEP_COUNT = "iter"
EXTRA_STATE = "_extra_state"  # the last part of the key of what `get_extra_state` returns

# The buffers of any collision module: the bounds of all shards' rows, and the count of training forwards.
SEGMENTS, STEPS = "_output_segments_tensor", "_current_iter_tensor"
# Those of an MCH module, and what it has in place of an id in an open slot.
MCH_PREFIX = "_mch_"
MCH_IDS, MCH_ROWS, MCH_COUNTS = "_mch_sorted_raw_ids", "_mch_remapped_ids_mapping", "_mch_counts"
MCH_EMPTY = torch.iinfo(torch.int64).max

# The fused parameters that TorchRec reads itself, and does not pass on to the TBE.
TORCHREC_FUSED_PARAMS = (
    *(TBE_GROUP_KEY, "use_one_tbe_per_table", "__register_ssd_table_list", "res_enabled_tables", "res_store_shards"),
)


def lookups(sharded: Any) -> list[Any]:
    """A sharded collection's own list of lookups, one for each sharding type."""
    return sharded._lookups


def kernels(sharded: Any) -> Iterator[Any]:
    """TorchRec's wrappers of this rank's TBEs, each with a `config` and an `emb_module`."""
    for lookup in lookups(sharded):
        yield from getattr(lookup, "module", lookup)._emb_modules


def tracking_mode(tracker: Any) -> str:
    """The name of a delta tracker's TrackingMode."""
    return tracker._mode.name


def check_delta_trackers(tracker_class: Any, check: Callable[[Any], None]) -> None:
    """From now on, each new tracker goes through `check` once it has found its modules, and before it hooks them."""
    start = tracker_class._validate_and_init_tracker_fns

    def checked(tracker: Any) -> None:
        check(tracker)
        start(tracker)

    tracker_class._validate_and_init_tracker_fns = checked


def mark_input_dist_ready(sharded: Any) -> None:
    """TorchRec's pipelines refuse a collection that has not said so."""
    sharded._has_uninitialized_input_dist = False


def set_fused_optimizer(sharded: Any, optimizer: torch.optim.Optimizer) -> None:
    sharded._optim = optimizer


def in_backward_optimizers(parameter: torch.Tensor) -> tuple[list[type], dict[str, Any]]:
    """The classes that `apply_optimizer_in_backward` was given for the parameter, and the first one's arguments."""
    return getattr(parameter, "_optimizer_classes", []), getattr(parameter, "_optimizer_kwargs", [{}])[0]


@contextmanager
def in_backward_arguments(parameter: Any, fused_params: dict[str, Any]) -> Iterator[None]:
    """Inside, TorchRec finds these in place of the arguments that the user gave, which it would edit."""
    before = dict(vars(parameter))
    parameter._optimizer_classes, parameter._optimizer_kwargs = [None], [fused_params]
    try:
        yield
    finally:
        vars(parameter).clear()
        vars(parameter).update(before)


def mark_stepped_in_backward(parameter: Any, optimizer: torch.optim.Optimizer) -> None:
    """Makes `in_backward_optimizer_filter` keep the parameter from a dense optimizer."""
    parameter._in_backward_optimizers = [optimizer]


def is_fused(parameter: Any) -> bool:
    return hasattr(parameter, "_in_backward_optimizers")


def tbe_storage(tbe: Any) -> torch.Tensor:
    """The flat tensor in which a dense or fused TBE keeps its tables."""
    if hasattr(tbe, "weights"):
        return tbe.weights
    return max(tbe.weights_dev, tbe.weights_host, tbe.weights_uvm, key=torch.numel)


@contextmanager
def with_empty_fp32_weights(tbe: Any) -> Iterator[None]:
    """Inside, a fused TBE has uninitialised FP32 weights. FBGEMM's kernels go by the type of these tensors."""
    places = tbe.weights_dev, tbe.weights_host, tbe.weights_uvm
    before = [each.data for each in places]
    try:
        for each in places:
            each.data = torch.empty_like(each, dtype=torch.float32)
        yield
    finally:
        for each, data in zip(places, before, strict=True):
            each.data = data


def set_tbe(kernel: Any, tbe: Any) -> None:
    kernel._emb_module = tbe


def without_group_key(fused_params: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fused_params.items() if key != TBE_GROUP_KEY}


def counts_steps(state_names: Iterable[str]) -> bool:
    """Whether an optimizer with this state uses the count: for a bias correction, or to decay a row by its age."""
    return any(kind in name.rpartition("/")[2] for name in state_names for kind in ("exp_avg_sq", "prev_iter"))


def set_step_count(tbe: Any, steps: int) -> None:
    """The count behind Adam's bias correction. A TBE adds one at each forward, on the host and on the device."""
    if int(tbe.iter_cpu) != steps and tbe.optimizer.name not in ("EXACT_SGD", "EXACT_ADAGRAD"):
        tbe.iter_cpu.fill_(steps)
        tbe.iter.fill_(steps)


def row_dots(
    left: torch.Tensor, left_rows: torch.Tensor, right: torch.Tensor, right_rows: torch.Tensor
) -> torch.Tensor:
    """`(left[left_rows] * right[right_rows]).sum(1)` in one kernel, without the two copies."""
    no_offsets = right_rows.new_zeros(1)
    return torch.ops.aten._embedding_bag_per_sample_weights_backward(left, right, right_rows, no_offsets, left_rows, 0)


def current_backward() -> int:
    """A number that is different for each call of backward."""
    return torch._C._current_graph_task_id()


def will_run(node: Any) -> bool:
    """Whether an autograd node is part of the current backward. For a leaf of `autograd.grad` it raises."""
    return torch._C._will_engine_execute_node(node)


def at_end_of_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_accumulating_gradient() -> bool:
    """Whether the caller runs in a hook of the autograd node that writes a parameter's `.grad`."""
    return isinstance(torch._C._current_autograd_node(), torch._C._functions.AccumulateGrad)  # type: ignore[attr-defined]


def after_backward(callback: Callable[[], None]) -> None:
    """Calls back once all other callbacks have run, DDP's among them. Inside a nested backward it never does."""

    def unless_nested() -> None:
        if torch._C._current_autograd_node() is None:
            callback()

    at_end_of_backward(lambda: at_end_of_backward(unless_nested))


def loss_scale(scaler: Any) -> torch.Tensor | None:
    """A GradScaler's scale, without waiting for the device. It has none before its first `scale`."""
    return scaler._scale


def replace_unscaling(scaler: Any, replacement: Callable[..., Any]) -> Callable[..., Any]:
    """Replaces, and returns, this one scaler's pass over an optimizer's gradients, by which it finds overflows."""
    original, scaler._unscale_grads_ = scaler._unscale_grads_, replacement
    return original


def unscale(values: torch.Tensor, found: torch.Tensor, inverse_scale: torch.Tensor) -> None:
    """Multiplies in place, and sets `found` to 1 if a value is not finite."""
    torch._amp_foreach_non_finite_check_and_unscale_([values], found, inverse_scale)


def inside_function_forward() -> bool:
    """Whether the caller runs in the forward of an autograd.Function, as under a reentrant activation checkpoint."""
    return not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def run_as_soon_as_ready(node: Any, order: int) -> None:
    """Autograd runs the youngest node first. This one comes before all ordinary ones, whenever it was made."""
    node._set_sequence_nr(2**62 + order)


def runs_as_soon_as_ready(node: Any) -> bool:
    return node._sequence_nr() >= 2**62


def as_plain_tensors() -> Any:
    """A context in which operators ignore the `__torch_function__` of tensor subclasses."""
    return torch._C.DisableTorchFunctionSubclass()


def version_of(tensor: torch.Tensor) -> tuple[int, int]:
    """It changes when torch writes to the tensor or replaces its memory, and not when NumPy writes to it."""
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def uncompiled(model: nn.Module) -> nn.Module:
    """The module inside the result of `torch.compile`, whose keys all start with `COMPILED_PREFIX`."""
    return dict(model.named_children()).get("_orig_mod", model)


def callers(*names: str) -> Iterator[FrameType]:
    """The running functions that have one of these names, from the innermost out."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name in names:
            yield frame
        frame = frame.f_back


def model_being_sharded() -> tuple[nn.Module | None, bool]:
    """The whole model, which TorchRec does not show to a sharder, and whether it shards a module once for all names."""
    for frame in callers("_init_dmp", "_shard_modules"):
        return frame.f_locals["module"], frame.f_code.co_name == "_init_dmp"
    return None, False


def is_syncing_module_states() -> bool:
    """Whether torch is about to overwrite a module's parameters with rank 0's, for DDP or for a framework."""
    return any(callers("_sync_module_states"))


def types_being_quantized() -> list[Any]:
    """The classes and names for which torch's eager quantization, if it is the caller, was given a config."""
    return [key for frame in callers("propagate_qconfig_") for key in frame.f_locals["qconfig_dict"] or ()]


def cancel_quantization() -> None:
    """Removes the configs that the caller has given to modules so far, which would win over those of its next try."""
    for frame in callers("propagate_qconfig_"):
        frame.f_globals["_remove_qconfig"](frame.f_locals["module"])


def calling_pipeline(kinds: tuple[type, ...]) -> tuple[Any, Any, Any]:
    """The pipeline, if any, whose `progress` is running; its iterator; and the batch that a plain one holds aside."""
    for frame in callers("progress"):
        if isinstance(pipeline := frame.f_locals.get("self"), kinds):
            return pipeline, frame.f_locals[frame.f_code.co_varnames[1]], frame.f_locals.get("next_batch")
    return None, None, None


def model_of(pipeline: Any) -> nn.Module:
    return pipeline._model


def disconnect(pipeline: Any) -> None:
    """Makes a TrainPipelineBase forget its current batch."""
    pipeline._connected = False


def wrap_next_batch(kind: Any, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the method by which this class of pipeline reads a batch, the pipeline and the iterator."""
    read = kind._next_batch
    kind._next_batch = lambda self, dataloader_iter: wrapper(read, self, dataloader_iter)


def has_hooks(module: nn.Module) -> bool:
    """Leaves out recplug's own that only an unsharded table needs."""
    after_forward = [each for each in module._forward_hooks.values() if not hasattr(each, "ends_with_sharding")]
    return any((after_forward, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks))


def group_of_model(model: nn.Module) -> Any:
    """The process group of a sharded or replicated model, or None for any other."""
    for module in model.modules():
        if (env := getattr(module, "_env", None)) and hasattr(env, "process_group"):
            return env.process_group
        if isinstance(module, nn.parallel.DistributedDataParallel):
            return module.process_group
    return None


def data_parallel_module(sharded: Any) -> Any:
    """What a DistributedModelParallel has wrapped its dense layers in."""
    return sharded._dmp_wrapped_module


def running_ddp() -> Any:
    """The DistributedDataParallel whose forward the caller is in, if any."""
    return nn.parallel.DistributedDataParallel._active_ddp_module


def comm_hook_owners(ddp: Any) -> list[object]:
    """The objects whose methods are a DistributedDataParallel's comm hooks."""
    return [getattr(hook, "__self__", None) for hook, _ in ddp._comm_hooks]


def awaits_first_backward(ddp: Any) -> bool:
    """Whether a DistributedDataParallel has yet to record its static graph."""
    return ddp.static_graph and not ddp._static_graph_delay_allreduce_enqueued


def end_first_backward(ddp: Any) -> None:
    """Inside that backward, does what DDP leaves to a node on the model's outputs, if it finds tensors among them."""
    if awaits_first_backward(ddp):
        at_end_of_backward(ddp.reducer._delay_all_reduce)
        ddp._static_graph_delay_allreduce_enqueued = True


def option_that_bypasses_comm_hook(ddp: Any) -> str | None:
    """The option, if any, under which a DistributedDataParallel keeps some bucket from its comm hook."""
    options = {
        "delay_all_reduce_named_params": ddp._delay_all_reduce_params,
        "skip_all_reduce_unused_params": getattr(ddp, "skip_all_reduce_unused_params", False),
        "torch.compile's python_reducer": getattr(ddp, "_use_python_reducer", False),
    }
    return next((name for name, value in options.items() if value), None)


def is_aggregated(computation: Any) -> bool:
    """Whether a metric's state is over all ranks already, by `sync` or in TorchRec's CPU-offloaded metric module."""
    return bool(computation._is_synced or not computation._to_sync)


def map_state_entry(sharded: Any, table: str, change: Callable[[ShardedTensor], ShardedTensor]) -> None:
    """Replaces the ShardedTensor that a collection saves for a table, and whose shards say what it loads."""
    entry = change(sharded._model_parallel_name_to_sharded_tensor[table])
    sharded._model_parallel_name_to_sharded_tensor[table] = entry
    sharded._model_parallel_name_to_local_shards[table] = entry.local_shards()


def sharded_tensor(shards: list[Shard], metadata: ShardedTensorMetadata, group: Any) -> ShardedTensor:
    """Builds one without a collective."""
    return ShardedTensor._init_from_local_shards_and_global_metadata(shards, metadata, group)


# A ShardedTensor's own `size` and `dtype` warn that the class is deprecated, though it is what TorchRec uses.
def shape_of(tensor: Any) -> tuple[int, ...]:
    return tuple(tensor.metadata().size if isinstance(tensor, ShardedTensor) else tensor.shape)


def dtype_of(tensor: Any) -> torch.dtype:
    return tensor.metadata().tensor_properties.dtype if isinstance(tensor, ShardedTensor) else tensor.dtype


def group_of(tensor: ShardedTensor) -> Any:
    return tensor._process_group


def timeout_seconds(group: Any) -> float:
    """That of a gloo group's collectives. Under TORCH_DISTRIBUTED_DEBUG=DETAIL the backend has a wrapper."""
    backend = group._get_backend(torch.device("cpu"))
    return getattr(backend, "wrapped_pg", backend).options._timeout.total_seconds()


@contextmanager
def ranks_per_host(count: int | None) -> Iterator[None]:
    """TorchRec sizes a grid's optimizer state by the launcher's ranks per host, and the plan may have other hosts."""
    comm: Any = importlib.import_module("torchrec.distributed.comm")
    before = comm._NODE_GROUP_SIZE_2D
    comm._NODE_GROUP_SIZE_2D = count or before
    try:
        yield
    finally:
        comm._NODE_GROUP_SIZE_2D = before


@contextmanager
def stock_hosts(per_host: int) -> Iterator[None]:
    """Stock's two-level shardings take the ranks of a host from the launcher, and keep their groups in globals."""
    with (
        mock.patch.dict("os.environ", LOCAL_WORLD_SIZE=str(per_host)),
        mock.patch.multiple("torchrec.distributed.comm", _INTRA_PG=None, _CROSS_PG=None),
    ):
        yield


def wrapped_optimizer(wrapper: Any) -> torch.optim.Optimizer:
    return wrapper._optimizer


def base_rate(warmup: Any) -> float:
    """What a WarmupOptimizer multiplies by its schedule."""
    return warmup._lr


def set_base_rate(warmup: Any, rate: float) -> None:
    warmup._lr = rate


def find_warmup_stage(warmup: Any) -> None:
    """A WarmupOptimizer's state has its step and the index of a stage, which may have been that of other stages."""
    if state := warmup.state.get(warmup._warmup_param):
        step = int(state["warmup"][0])
        state["warmup"] = torch.tensor([step, sum(step > stage.max_iters for stage in warmup._stages)])


def counting_tbe(optimizer: Any) -> Any:
    """The TBE of one of TorchRec's own fused optimizers, if it counts its steps."""
    tbe = getattr(optimizer, "_emb_module", None)
    return tbe if hasattr(tbe, "iter_cpu") else None


def is_profiling() -> bool:
    return torch.autograd._profiler_enabled()


def keep_gpu_busy(cycles: int) -> None:
    torch.cuda._sleep(cycles)


def wrapped_collection(module: nn.Module) -> Any:
    """The collection inside a feature-processed or managed-collision one. Any other module is returned as it is."""
    children = dict(module.named_children())
    return children.get("_embedding_module", children.get("_embedding_bag_collection", module))


def output_keys(collection: Any) -> list[str]:
    """The keys of one of TorchRec's pooled collections, sharded or not, in the order of its result's columns."""
    return list(collection._embedding_names)


def bag_configs(collection: Any) -> list[Any]:
    """The tables of one of TorchRec's pooled collections, sharded or not."""
    return collection._embedding_bag_configs


def wrapped_sharder(sharder: Any) -> Any:
    return getattr(sharder, "_e_sharder", None) or sharder._ebc_sharder


def feature_processors(wrapper: Any) -> nn.Module:
    return wrapper._feature_processors


def collision_modules(owner: Any) -> Mapping[str, Any]:
    """By table, of a ManagedCollisionCollection or the module that has one, sharded or not. Others have none."""
    return getattr(getattr(owner, "_managed_collision_collection", owner), "_managed_collision_modules", {})


def managed_configs(wrapper: Any) -> Any:
    """The tables of an unsharded managed-collision collection."""
    return wrapper._managed_collision_collection.embedding_configs()


def unsupported_collision_option(module: Any) -> str | None:
    """An option with which a collision module changes a batch's lengths, or needs more of it than its ids."""
    options = "disable_fallback", "enable_per_feature_lookups", "write_runtime_meta_dim"
    return next((option for option in options if getattr(module, f"_{option}", False)), None)


def preprocesses_ids(module: Any) -> bool:
    is_stock = type(module).preprocess.__module__.startswith("torchrec.modules.")
    return not is_stock or getattr(module, "_input_hash_func", None) is not None


def taken_identities(module: Any) -> torch.Tensor | None:
    """For each row of a HashZch module, which always says that it has no open slot, whether an id has it."""
    return module._hash_zch_identities[:, 0] != -1 if hasattr(module, "_hash_zch_identities") else None


def make_room_in_history(module: Any, count: int) -> None:
    """An MCH module sizes its history of ids by its first batch, and forgets those that then do not fit."""
    size = getattr(module, "_input_history_buffer_size", -1)
    if size >= 0 and (needed := module._current_history_buffer_offset + count) > size:
        _resize_history(module, needed + needed // 4)


def _resize_history(module: Any, size: int) -> None:
    padding, module._input_history_buffer_size = (0, size - module._input_history_buffer_size), size
    module._history_accumulator = nn.functional.pad(module._history_accumulator, padding)
    for name, values in module._history_metadata.items():
        module._history_metadata[name] = values = nn.functional.pad(values, padding)
        setattr(module, f"_history_{name}", values)


def _history_columns(module: Any) -> list[torch.Tensor]:
    if module._input_history_buffer_size < 0:
        module._init_history_buffers({})
    return [module._history_accumulator, *module._history_metadata.values()]


def steps_since_eviction(module: Any) -> int:
    return getattr(module, "_current_iter", 0) - getattr(module, "_last_eviction_iter", 0)


def history(module: Any) -> tuple[torch.Tensor, int]:
    """The ids that wait for an MCH module's next eviction, as [ids, 1 + metadata], and the room for such ids."""
    columns = [each[: module._current_history_buffer_offset] for each in _history_columns(module)]
    return torch.stack(columns, 1), module._input_history_buffer_size


def set_history(module: Any, waiting: torch.Tensor, room: int, steps: int) -> None:
    """`steps` have passed since the last eviction. After more than the module's interval, it would never evict."""
    _history_columns(module)
    _resize_history(module, max(room, len(waiting)))
    for column, values in zip(_history_columns(module), waiting.unbind(1), strict=True):
        column[: len(values)] = values
    module._current_history_buffer_offset, module._current_iter = len(waiting), int(module._current_iter_tensor)
    module._last_eviction_iter = module._current_iter - min(steps, module._eviction_interval - 1)


def mch_state(module: Any, state: Mapping[str, Any] | None = None, prefix: str = "") -> tuple[Any, ...]:
    """An MCH module's ids, their rows, the policy's metadata by name, all shards' bounds, and the count of steps.

    They are its own buffers, or else their entries in `state`.
    """
    state = dict(module.named_buffers()) if state is None else state
    ids, rows, segments, steps = (state[prefix + name] for name in (MCH_IDS, MCH_ROWS, SEGMENTS, STEPS))
    return ids, rows, {name: state[prefix + MCH_PREFIX + name] for name in module._mch_metadata}, segments, steps


def has_loaded_other_step(module: Any) -> bool:
    return module._current_iter != int(module._current_iter_tensor)


def forget_history(module: Any) -> None:
    """Drops what an MCH module keeps beside its state dict. It reads its count of steps anew at the next one."""
    module._current_iter = module._last_eviction_iter = -1
    module._current_history_buffer_offset, module._evicted = 0, False


def managed_weight_key(state: Mapping[str, Any], module_prefix: str) -> str | None:
    """The key of the table, if any, whose collision module has this prefix in `state`."""
    wrapper, _, table = module_prefix.rpartition("_managed_collision_collection._managed_collision_modules.")
    keys = (f"{wrapper}_embedding_module.{holder}.{table}weight" for holder in ("embedding_bags", "embeddings"))
    return next((key for key in keys if key in state), None)


def storage_info(file: str, start: int, size: int) -> Any:
    """Where a chunk lies, as the metadata of `torch.distributed.checkpoint` records it."""
    return importlib.import_module("torch.distributed.checkpoint.filesystem")._StorageInfo(file, start, size)


def forget_regroupings(model: nn.Module) -> None:
    """A KTRegroupAsDict keeps the order of keys that its first input had."""
    for module in model.modules():
        if isinstance(module, importlib.import_module("torchrec.modules.regroup").KTRegroupAsDict):
            module._is_inited = False


def before_thread_pools_close(function: Callable[[], None]) -> None:
    """Calls it at exit. Thread pools close in a hook of the same kind, and the last to be registered runs first."""
    importlib.import_module("concurrent.futures.thread")
    threading._register_atexit(function)  # type: ignore[attr-defined]


def assert_in_graph(condition: torch.Tensor, message: str) -> None:
    """A check that `torch.export` keeps in its program."""
    torch.ops.aten._assert_async.msg(condition, message)
