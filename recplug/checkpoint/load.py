"""Reads a checkpoint into a model."""

import io
import logging
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.optim import Optimizer
from torchrec.distributed.model_parallel import get_unwrapped_module

from recplug.checkpoint import background
from recplug.checkpoint import folder as disk
from recplug.checkpoint.column_order import warn_of_another_order
from recplug.checkpoint.contents import ModelState
from recplug.checkpoint.dense import to_own_device
from recplug.checkpoint.fused import hand_over_learning_rates, make_room_for_state, regroupings, restore_schedules
from recplug.checkpoint.hooks import run_load_hooks
from recplug.checkpoint.managed import rehome_loaded_ids
from recplug.checkpoint.planners import LoadPlanner
from recplug.checkpoint.ranks import Participants
from recplug.checkpoint.store import Location, dcp_reader
from recplug.utils import compat

logger = logging.getLogger("recplug")


def load(folder: Location, model: nn.Module, optimizer: Optimizer | None, weights_only: bool) -> dict[str, Any]:
    ranks = Participants(model)
    background.wait(ranks)
    manifest = ranks.first(lambda: disk.read_manifest(folder))
    if not all(key.startswith(compat.COMPILED_PREFIX) for key in manifest["weights"]):  # as 0.1.0 saved a compiled one
        model = compat.uncompiled(model)
    if not weights_only:
        ranks.each(lambda: make_room_for_state(get_unwrapped_module(model), manifest["tables"]))
    contents = ranks.each(
        lambda: ModelState.of(model, None if weights_only else optimizer, with_fused=not weights_only)
    )
    every_table, contents = contents.tables, contents.without_untrained(manifest["tables"])
    data, files = folder / manifest["data"], sorted(manifest["files"].items())

    def check() -> None:
        contents.check_fits(manifest, folder)
        for name, expected in files[ranks.rank :: ranks.count]:
            disk.verify(data / name, expected)

    ranks.each(check)
    state = ranks.each(
        lambda: torch.load(io.BytesIO((data / disk.STATE_FILE).read_bytes()), to_own_device, weights_only=True)
    )

    saved_tables = {key: manifest["tables"][key] for key in contents.tables if key in manifest["tables"]}
    regrouped = {
        name: regrouping
        for key, saved in saved_tables.items()
        for name, regrouping in regroupings(contents.tables[key], saved["columns"]).items()
    }
    tensors = contents.tensors() | {name: regrouping.saved for name, regrouping in regrouped.items()}
    ranks.transfer(dcp.load, storage_reader=dcp_reader(data), planner=LoadPlanner(tensors))
    rehome_loaded_ids(contents)
    ranks.each(lambda: run_load_hooks(contents.module, contents.state_dict, folder))
    for regrouping in regrouped.values():
        regrouping.apply()
    restore_schedules(contents.tables, saved_tables)
    for key in sorted(every_table.keys() - contents.tables.keys()):
        if every_table[key].state:
            every_table[key].clear()
            logger.warning("Checkpoint %s has no optimizer state for %s, which starts with none.", folder, key)
    hand_over_learning_rates(contents.module)
    if contents.dense:
        contents.dense.load(state["dense"])
    ranks.first(lambda: warn_of_another_order(contents.module, manifest, folder))
    return state["extra"]
