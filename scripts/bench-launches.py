"""The host's time to lay out and launch a step's exchange for a GPU, beside stock's whole step. It needs no GPU.

One step of row-wise tables with dedup runs on CPU in a simulated world. Its layouts, packs and unpacks are then
repeated down the Triton branch, with a copy for each upload and with the launches themselves stubbed out.
"""

import argparse
import statistics
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from triton import JITFunction

import recplug
from recplug.app.bench.run import hardware
from recplug.app.bench.simulate import shard_by_stock
from recplug.app.bench.simulated_world import simulated_world
from recplug.config import load_config
from recplug.embedding.output import partial_sums
from recplug.exchange import all_to_all
from recplug.exchange.route import Route
from recplug.utils import arrays, devices
from recplug.utils.log_filters import hide_routine_warnings

ROWS, WIDTH = 12_800, 16


def make_step(shard: Callable[..., Any], tables: int, batch_size: int) -> Callable[[], None]:
    names = [f"t{index}" for index in range(tables)]
    configs = [EmbeddingBagConfig(ROWS, WIDTH, name=name, feature_names=[name]) for name in names]
    config = load_config({"optimizer": {"name": "sgd"}, "tables": {"*": {"sharding": "row_wise", "dedup": True}}})
    model = shard(EmbeddingBagCollection(configs, device=torch.device("meta")), config)
    ids = torch.randint(ROWS, (tables * batch_size,), generator=torch.Generator().manual_seed(0))
    lengths = torch.ones_like(ids, dtype=torch.int32)
    return lambda: model(KeyedJaggedTensor(names, ids, lengths=lengths)).values().sum().backward()


def record_calls(step: Callable[[], None]) -> list[Callable[[], object]]:
    calls: list[Callable[[], object]] = []
    places = [
        (Route, "lay_out"),
        *((each, name) for each in (all_to_all, partial_sums) for name in ("pack", "unpack")),
    ]

    def recording(function: Callable[..., Any]) -> Callable[..., Any]:
        def record(*arguments: Any) -> Any:
            calls.append(partial(function, *arguments))
            return function(*arguments)

        return record

    with ExitStack() as stack:
        for owner, name in places:
            stack.enter_context(patch.object(owner, name, recording(getattr(owner, name))))
        step()
    return calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=128)
    parser.add_argument("--tables", type=int, default=64)
    parser.add_argument("--batch-size", type=int, default=8, help="of each rank")
    parser.add_argument("--repeats", type=int, default=100)
    options = parser.parse_args()
    hide_routine_warnings()
    warnings.simplefilter("ignore", FutureWarning)  # of stock's collectives
    torch.set_num_threads(1)
    # The world's clock becomes CPU time, which leaves out the turns of other processes.
    with patch.object(time, "perf_counter", time.process_time), simulated_world(options.ranks) as tally:
        stock, ours = (make_step(each, options.tables, options.batch_size) for each in (shard_by_stock, recplug.shard))
        calls, rounds, launches = record_calls(ours), [], []
        for _ in range(options.repeats + 2):  # the first two compile and settle
            launches.clear()
            start = tally.host_seconds()
            stock()
            stock_seconds = tally.host_seconds() - start
            with (
                patch.object(devices, "kernels_for", lambda _: "triton"),
                patch.object(arrays, "on_device", lambda array, _: torch.from_numpy(array).clone()),
                patch.object(JITFunction, "run", lambda kernel, *_, **__: launches.append(kernel)),
            ):
                start = tally.host_seconds()
                for call in calls:
                    call()
                rounds.append((stock_seconds, tally.host_seconds() - start))
    print(hardware(torch.device("cpu")))
    print(f"{options.ranks} simulated ranks, {options.tables} row-wise tables, dedup, batch {options.batch_size}")
    for name, pick in (("median", statistics.median), ("fastest", min)):
        theirs, own = (1e3 * pick(each) for each in zip(*rounds[2:], strict=True))
        print(f"{name}: {own:.2f} ms for {len(launches)} launches, {own / theirs:.0%} of stock's {theirs:.1f} ms step")


if __name__ == "__main__":
    main()
