"""Brings a served model up to date. All that it needs is read and checked before the model changes."""

import os
import tempfile
import zlib
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import safetensors.torch
import torch
from torch import nn
from torchrec.distributed.types import ShardedModule

from recplug.checkpoint.column_order import output_orders, take_orders
from recplug.checkpoint.folder import read_manifest
from recplug.checkpoint.store import Location, inside, locate
from recplug.errors import ConfigError, InputError, quote
from recplug.serving.quantize import dequantized
from recplug.serving.updates import UPDATE, ServedState, numbers_in, unwrapped, update_folder
from recplug.utils import compat

_SPOOLED_BYTES = 1 << 28  # checked files wait in memory up to this size, and beyond it in a temporary file
_KINDS = {"rows": "a plain table", "ids": "a table with DynamicIds", "dense": "no table"}

Manifest = dict[str, Any]


class _Applied(NamedTuple):
    """The last update that a model has taken. It is an attribute of the model, so that a copy has it too."""

    number: int
    id: str
    steps: list[int]  # each DynamicIds' training forwards, in which it would have changed its ids by itself


def apply_updates(folder: str | os.PathLike[str], model: nn.Module, after: int | None = None) -> int:
    """Brings an unsharded model up to the last update that `recplug.publish` has written to a folder.

    The model changes in place, so no other thread may use it meanwhile. Keep it in `eval()`, where it admits no ids.

    Args:
        folder: A path, or an fsspec URL as a string.
        model: The trainer's model, unsharded, on any real device.
        after: What the last call returned for this model. Without it, and for a model that has taken no update since
            it was built or loaded, the call begins at the last full update.

    Returns:
        The number of the last update, which the model now has.

    Raises:
        InputError: Before the model changes, if the folder has no update, or one that is needed is missing, damaged
            or another model's, or has a value that an fp16 tensor of the model cannot hold.
        ConfigError: If the model is sharded, or a managed table has another module than `DynamicIds`.

    Example:
        from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

        trainer, served = (EmbeddingBagCollection([EmbeddingBagConfig(1000, 32, "user")]) for _ in range(2))
        recplug.publish("updates", recplug.shard(trainer))
        number = recplug.apply_updates("updates", served)
        number = recplug.apply_updates("updates", served, after=number)
    """
    if after is not None and (isinstance(after, bool) or not isinstance(after, int) or after < 0):
        raise ConfigError(f"`after` is an update's number or None, not {quote(after)}")
    module, root = unwrapped(model), locate(folder)
    if any(isinstance(each, ShardedModule) for each in module.modules()):
        raise ConfigError(
            "apply_updates takes an unsharded model; to bring a sharded one up to date, load a checkpoint"
        )
    state, applied = ServedState.of(module), getattr(module, "recplug_update", None)
    steps = [int(each.steps) for each in state.id_maps.values()]
    try:
        applied = applied if after and applied and applied.steps == steps else None
        last, updates = _needed(root, after or 0, applied)
        if not updates:
            return last["number"]
        if problem := _misfit(last, state, module):
            raise InputError(f"update {last['number']} in {root} is another model's: {problem}")
        with tempfile.SpooledTemporaryFile(_SPOOLED_BYTES) as spool:
            sizes = [[spool.write(content) for content in _checked_files(root, each)] for each in updates]
            spool.seek(0)
            if narrow := _fp16_keys(state):
                for update, own_sizes in zip(updates, sizes, strict=True):
                    _check_range(update, _parts(update, spool, own_sizes), narrow)
                spool.seek(0)
            if not hasattr(module, "recplug_update"):
                module.register_load_state_dict_post_hook(_forget_update)
            _forget_update(module)  # in case of an interruption
            for update, own_sizes in zip(updates, sizes, strict=True):
                _apply(update, _parts(update, spool, own_sizes), state)
    except OSError as error:
        raise InputError(f"cannot read the updates in {root}: {error}") from error
    for key, shards in state.dense.items():  # extra state is a copy, which its module has yet to take
        path, _, name = key.rpartition(".")
        if name == compat.EXTRA_STATE:
            module.get_submodule(path).set_extra_state(*shards.local.values())
    orders = output_orders(module)
    take_orders(module, {path: order for path, order in last["output_orders"].items() if order != orders[path]})
    vars(module)["recplug_update"] = _Applied(last["number"], last["id"], steps)
    return last["number"]


def _forget_update(module: nn.Module, *_: Any) -> None:
    """The model's weights are no longer those of an update, so the next call begins at the last full one."""
    vars(module)["recplug_update"] = None


def _needed(root: Location, after: int, applied: _Applied | None) -> tuple[Manifest, list[Manifest]]:
    """The last update, and those that lead to it from the one that the model has, or else from the last full one."""
    if not (numbers := numbers_in(root)):
        raise InputError(f"{root} holds no update; recplug.publish writes them")
    start_over = "leave `after` out to begin at the last full update"
    if after > numbers[-1]:
        raise InputError(f"`after` is {after}, but the last update in {root} is {numbers[-1]}; {start_over}")
    if applied and after > applied.number:
        raise InputError(f"`after` is {after}, which leaves a gap: this model has update {applied.number}")
    last = _manifest(root, numbers[-1])
    first = max(last["last_full"], applied.number + 1 if applied else 0)
    updates = [*(_manifest(root, number) for number in range(first, last["number"])), last][
        : last["number"] + 1 - first
    ]
    previous = applied.id if applied and first > last["last_full"] else None
    for update in updates:
        if update["parent"] != previous:
            raise InputError(
                f"update {update['number']} in {root} is another model's: it does not follow the one before it that "
                f"this model has or would get; {start_over if applied else 'publish a full update'}"
            )
        previous = update["id"]
    if first > last["number"]:
        if previous != last["id"]:
            raise InputError(f"the updates in {root} are another model's than those that this one has; {start_over}")
        return last, []
    return last, updates


def _manifest(root: Location, number: int) -> Manifest:
    folder = update_folder(root, number)
    if not (folder / UPDATE.manifest).exists():
        raise InputError(f"{root} has a gap: update {number} is missing")
    manifest = read_manifest(folder, UPDATE)
    if manifest.get("number") != number:
        raise InputError(f"{folder} is damaged: it holds update {manifest.get('number')}")
    return manifest


def _misfit(update: Manifest, state: ServedState, module: nn.Module) -> str | None:
    theirs, own = update["tensors"], state.describe()
    for key in own | theirs:
        if key not in own or key not in theirs:
            return f"only the {'model' if key in own else 'update'} has {key}"
        if theirs[key]["kind"] != own[key]["kind"]:
            return f"{key} is {_KINDS[theirs[key]['kind']]} in it, and {_KINDS[own[key]['kind']]} in the model"
        shape, own_shape = theirs[key]["shape"], own[key]["shape"]
        has_room = key in state.id_maps and shape[0] <= own_shape[0] and shape[1] == own_shape[1]
        if shape != own_shape and not has_room:
            return f"{key} has shape {shape} in it, and {own_shape} in the model"
    keys, own_keys = (
        {path: sorted(order) for path, order in each.items()}
        for each in (update["output_orders"], output_orders(module))
    )
    return None if keys == own_keys else f"its pooled outputs have the keys {keys}, and the model's {own_keys}"


def _checked_files(root: Location, update: Manifest) -> Iterator[bytes]:
    data = inside(update_folder(root, update["number"]), update["data"])
    for file in update["files"]:
        try:
            content = (path := inside(data, file["name"])).read_bytes()
        except FileNotFoundError:
            raise InputError(f"update {update['number']} is damaged: {path} is missing") from None
        if zlib.crc32(content) != file["crc32"]:
            raise InputError(f"update {update['number']} is damaged: the checksum of {path} differs")
        yield content


def _parts(update: Manifest, spool: IO[bytes], sizes: list[int]) -> Iterator[dict[str, Any]]:
    """Each part's entry in the manifest, together with its tensors."""
    for file, size in zip(update["files"], sizes, strict=True):
        parts = [dict(part) for part in file["parts"]]
        for name, tensor in safetensors.torch.load(spool.read(size)).items():
            index, _, field = name.partition(".")
            parts[int(index)][field] = tensor
        yield from parts


def _fp16_keys(state: ServedState) -> set[str]:
    tensors = ((key, tensor) for key, each in (state.tables | state.dense).items() for tensor in each.local.values())
    return {key for key, tensor in tensors if tensor.dtype == torch.float16}


def _check_range(update: Manifest, parts: Iterator[dict[str, Any]], fp16_keys: set[str]) -> None:
    for part in (part for part in parts if part["key"] in fp16_keys and "values" in part):
        values = dequantized(part["values"], part.get("scales"))
        if (values.half().isinf() & values.isfinite()).any():
            raise InputError(
                f"update {update['number']} has a value beyond 65,504 in {part['key']}, which is fp16 in the model"
            )


@torch.inference_mode()  # no_grad could not write to a model that was built in inference mode
def _apply(update: Manifest, parts: Iterator[dict[str, Any]], state: ServedState) -> None:
    no_ids = torch.empty(0, dtype=torch.int64, device="cpu")
    if update["parent"] is None:
        for id_map in state.id_maps.values():
            id_map.serve(no_ids, id_map.held()[0])
    for part in parts:
        key = part["key"]
        (target,) = (state.tables.get(key) or state.dense[key]).local.values()
        if "gone" in part:
            state.id_maps[key].serve(no_ids, part["gone"])
        elif "offsets" in part:
            values = part["values"]
            box = zip(part["offsets"], values.shape, strict=True)
            target[tuple(slice(start, start + size) for start, size in box)] = values.to(target)
        else:
            values = dequantized(part["values"], part.get("scales")).to(target)
            rows = state.id_maps[key].serve(part["ids"], no_ids) if "ids" in part else part["rows"]
            target[rows.to(target.device), part["column"] : part["column"] + values.size(1)] = values
