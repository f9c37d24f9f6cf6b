"""A step whose stages run on three streams, as under TorchRec's pipelines. The streams only log."""

from unittest import mock

import torch
import torch.distributed as dist

import recplug
from recplug.exchange import all_to_all
from recplug.utils import devices
from tests.embedding.twins import T, collection, make_batch
from tests.ranks import on_ranks


class LoggedStream:
    def __init__(self):
        self.waited_for, self.recorded = [], set()

    def wait_stream(self, other):
        self.waited_for.append(other)

    def guards(self, *tensors):
        return all(tensor.data_ptr() in self.recorded for tensor in tensors)


def _step_on_three_streams():
    tables = [T("t")]
    sharded = recplug.shard(collection(tables), {"tables": {"t": {"sharding": "column_wise", "dedup": True}}}).module
    ids, lookup, main = LoggedStream(), LoggedStream(), LoggedStream()
    with (
        mock.patch.object(devices, "current_stream", return_value=ids) as current,
        mock.patch.object(torch.Tensor, "record_stream", lambda tensor, on: on.recorded.add(tensor.data_ptr())),
        mock.patch.object(all_to_all, "pack", wraps=all_to_all.pack) as pack,
        mock.patch.object(all_to_all._AllToAll, "may_send_back", return_value=False),
    ):
        ctx = sharded.create_context()
        received = sharded.input_dist(ctx, make_batch(tables, 40, dist.get_rank())).wait().wait()
        current.return_value = lookup
        result = sharded.compute_and_output_dist(ctx, received)
        assert lookup.waited_for == [ids] and lookup.guards(received[0].words, *ctx.expected.row_map)

        current.return_value = main
        values = result.values()
        assert main.waited_for == [lookup] and main.guards(pack.call_args.args[2])

        # Autograd runs each node on the stream of its forward.
        result._awaitables[0].on_backward(lambda: setattr(current, "return_value", lookup))
        values.backward(torch.ones_like(values))
        assert lookup.waited_for == [ids, main] and lookup.guards(*pack.call_args.args[0])


def test_each_stage_waits_for_the_last_and_keeps_its_tensors_alive():
    on_ranks(2, _step_on_three_streams)


def test_one_stream_hands_nothing_over():
    stream, tensor = LoggedStream(), mock.Mock()
    with mock.patch.object(devices, "current_stream", return_value=stream):
        devices.take_over([tensor], stream, torch.device("cuda"))
    assert not stream.waited_for and not tensor.record_stream.called
