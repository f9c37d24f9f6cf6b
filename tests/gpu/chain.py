"""The exchange against plain torch, on every rank of a group. It needs no TorchRec.

All values are small multiples of a half, so sums are exact in any order, and results have to be equal.
"""

from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from recplug.exchange.all_to_all import Exchange
from recplug.exchange.dense_gradients import DenseGradients
from recplug.exchange.message import Message
from recplug.exchange.route import Block, BlockRows, Route
from recplug.formats import reference
from recplug.formats.blocks import NONE, RowMap, block, work_list
from recplug.formats.spec import FORMAT_NAMES, WireFormat
from recplug.kernels import dedup, pack, parts, segments
from recplug.kernels.scan import scan
from recplug.utils.arrays import ints, starts_of, sums_between
from tests.kernels.input_cases import make_bags

# Each table is row-wise. A bucket is a shard of a table, and the ranks hold the buckets in turn.
TABLES, SHARDS, SHARD_ROWS, DIM = 2, 2, 5, 40
BUCKETS, ROWS = TABLES * SHARDS, SHARDS * SHARD_ROWS
KEY_OF_TABLE = ints([2, 0])  # no table reads the batch's second key

assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0, check_device=False)


def whole_numbers(seed, *shape):
    return torch.randint(-9, 10, shape, generator=torch.Generator().manual_seed(seed)).float()


def after_the_wire(rows, name):
    """What the reference makes of the rows, encoded and decoded."""
    wire_format, result = WireFormat(name), torch.empty(rows.shape)
    blocks = work_list([block(wire_format, *rows.shape)])
    wire = torch.empty(len(rows) * wire_format.row_bytes(rows.size(1)), dtype=torch.uint8)
    reference.pack([rows], blocks, wire)
    reference.unpack(wire, blocks, [result])
    return result


def _held_by(rank):
    return range(rank, BUCKETS, dist.get_world_size())


def _route(forward, backward):
    rank, size = dist.get_rank(), dist.get_world_size()
    formats, own = [WireFormat(name) for name in (forward, backward, forward)], len(_held_by(rank))
    sent = [Block(entry // own, 0, 0, DIM, formats, entry) for entry in range(size * own)]
    received = [Block(peer, 0, each * DIM, DIM, formats, each) for peer in range(size) for each in _held_by(peer)]
    return Route(sent, received, rank, size, [each.alignment for each in formats])


def _look_up(bags, weights):
    """Sends each bucket's bags to its rank. Returns the sums of those that came here, and their count in each run."""
    size, own, device = dist.get_world_size(), ints(_held_by(dist.get_rank())), weights.device
    bags = bags.of_runs(ints(each for peer in range(size) for each in _held_by(peer)))
    peers = len(own) * np.arange(size + 1)

    def send(tensor, counts, received_counts):
        splits = (sums_between(each, peers).tolist() for each in (counts, received_counts))
        return Message(tensor, *splits, dist.group.WORLD).wait()

    ones = np.ones(BUCKETS, np.int64)
    bag_counts, id_counts = (
        send(torch.tensor(each, device=device), ones, ones).cpu().numpy() for each in (bags.bag_counts, bags.id_counts)
    )
    lengths = send(bags.lengths, bags.bag_counts, bag_counts)
    ids, factors = (send(each, bags.id_counts, id_counts) for each in (bags.ids, bags.weights))
    rows = weights[segments.shifted(ids, np.tile(own * SHARD_ROWS, size), id_counts)] * factors[:, None]
    bag_of_id = segments.repeated(torch.arange(len(lengths), device=device), lengths, len(ids))
    return rows.new_zeros(len(lengths), DIM).index_add(0, bag_of_id, rows), bag_counts


def _partial_sums(exchange, batch, weights):
    """[samples, buckets, DIM]: each bag's sum over each shard, by the kernels and the exchange."""
    device, samples = weights.device, int(batch.bag_counts[0])
    tensors = (each.to(device) for each in (batch.lengths, batch.ids, batch.weights))
    found = scan(*tensors, batch.bag_counts, KEY_OF_TABLE, ints([ROWS] * TABLES))
    assert found.bags and not found.bad_ids and not found.bad_weights
    place, distinct = dedup.distinct(found.bags, torch.ones(TABLES, dtype=torch.int64, device=device))
    assert len(distinct.lengths) < TABLES * samples
    count_to = partial(torch.arange, device=device)
    ranges = parts.RowRanges(ROWS * count_to(TABLES), SHARD_ROWS * count_to(BUCKETS))
    bags, bag_of_part = parts.split(distinct, *parts.locate(distinct, ranges), BUCKETS)
    sums, counts = _look_up(bags, weights)

    # A part's row on the wire fills those of all samples with that bag, in its bucket's columns.
    part = torch.full((SHARDS, len(distinct.lengths)), -1, device=device)
    shard_of_part = segments.spread(np.arange(BUCKETS) % SHARDS, bags.bag_counts, device)
    part[shard_of_part, bag_of_part] = count_to(len(bag_of_part))
    part = part[:, place].view(SHARDS, TABLES, samples).permute(2, 1, 0).reshape(samples, BUCKETS)
    filled = part >= 0
    starts, order = segments.group(part[filled], len(bag_of_part))
    row_map = RowMap(starts, filled.nonzero()[order, 0], torch.empty(0, device=device))
    rows = BlockRows(bags.bag_counts, 0 * bags.bag_counts)
    rows = rows._replace(maps=starts_of(bags.bag_counts), divisors=np.full(BUCKETS, NONE), row_map=row_map)
    sent, shapes = BlockRows(counts, starts_of(counts)), [(samples, BUCKETS * DIM)]
    (result,) = exchange.start([sums], sent, shapes, torch.float32, rows, dist.get_world_size()).wait()
    return torch.where(filled[..., None], result.view(samples, BUCKETS, DIM), 0)


def _in_plain_torch(batch, weights, gradient, forward, backward):
    """One rank's partial sums, and its share of the weights' gradient. Equal bags share one row on the wire."""
    samples, lengths = len(gradient), batch.lengths.tolist()
    ids, factors = batch.ids.split(lengths), batch.weights.split(lengths)
    sums, weight_gradient = torch.empty_like(gradient), torch.zeros_like(weights)
    for table, key in enumerate(KEY_OF_TABLE):
        numbers, own = {}, range(key * samples, (key + 1) * samples)
        copy_of = torch.tensor(
            [numbers.setdefault((*ids[i].tolist(), *factors[i].tolist()), len(numbers)) for i in own]
        )
        reads = torch.zeros(len(numbers), ROWS)  # each distinct bag's factor for each row
        for number, bag in zip(copy_of, own, strict=True):
            reads[number] = torch.zeros(ROWS).index_add(0, ids[bag], factors[bag])
        for bucket, shard_reads in enumerate(reads.split(SHARD_ROWS, dim=1), table * SHARDS):
            rows = slice(bucket * SHARD_ROWS, (bucket + 1) * SHARD_ROWS)
            sums[:, bucket] = after_the_wire(shard_reads @ weights[rows], forward)[copy_of]
            summed = torch.zeros(len(numbers), DIM).index_add(0, copy_of, gradient[:, bucket])
            weight_gradient[rows] = shard_reads.T @ after_the_wire(summed, backward)
    return sums, weight_gradient


def embeddings(device, forward, backward):
    """Two steps of scan, dedup, split, the ids' messages and the exchange, with batches that differ by rank."""
    rank, size = dist.get_rank(), dist.get_world_size()
    exchange = Exchange(_route(forward, backward), dist.group.WORLD, torch.device(device))
    weights = whole_numbers(0, BUCKETS * SHARD_ROWS, DIM)
    is_own = (torch.arange(len(weights)) // SHARD_ROWS % size == rank)[:, None]
    for step in range(2):
        samples = [(24 if device == "cpu" else 3000) + 5 * step + 3 * peer for peer in range(size)]
        batches = [make_bags([count] * 3, 3, ROWS, count, weighted=True) for count in samples]
        gradients = [whole_numbers(count, count, BUCKETS, DIM) for count in samples]
        for batch in batches:
            batch.weights.add_(0.5)
        expected = [_in_plain_torch(b, weights, g, forward, backward) for b, g in zip(batches, gradients, strict=True)]
        shards = (weights * is_own).to(device).requires_grad_()
        sums = _partial_sums(exchange, batches[rank], shards)
        sums.backward(gradients[rank].to(device))
        assert_equal(sums.detach(), expected[rank][0])
        assert_equal(shards.grad, is_own * sum(gradient for _, gradient in expected) / size)
    assert (exchange.wire_bytes > 0) == (size > 1)


def message_gradient(device):
    rank, size = dist.get_rank(), dist.get_world_size()
    sent = whole_numbers(rank, size, rank + 1).to(device).requires_grad_()
    message = Message(sent.flatten(), [rank + 1] * size, list(range(1, size + 1)), dist.group.WORLD)
    received = message.wait_with_gradient(0.5)
    (received * (rank + 1)).sum().backward()
    assert_equal(received.detach(), torch.cat([whole_numbers(peer, size, peer + 1)[rank] for peer in range(size)]))
    assert_equal(sent.grad, torch.arange(1, size + 1)[:, None].expand_as(sent) / 2)


def packed_bytes(device):
    """The exchange takes no collective on a single rank, so this one puts the backend between pack and unpack."""
    rank, size, wire_format = dist.get_rank(), dist.get_world_size(), WireFormat("mx4")
    rows = 8 if device == "cpu" else 2**16
    blocks = work_list([block(wire_format, size * rows, DIM)])
    sent, received = torch.zeros(2, size * rows * wire_format.row_bytes(DIM), dtype=torch.uint8, device=device)
    values = [whole_numbers(peer, size, rows, DIM) for peer in range(size)]
    matrix = values[rank].flatten(0, 1).to(device, copy=True)
    pack.pack([matrix], blocks, sent)
    dist.all_to_all_single(received, sent, async_op=True).wait()
    pack.unpack(received, blocks, [matrix])
    assert_equal(matrix, after_the_wire(torch.cat([each[rank] for each in values]), "mx4"))


class _Dots(nn.ParameterList):
    """Its inputs are its parameters' gradients."""

    def __call__(self, gradients):
        return sum(parameter @ gradient for parameter, gradient in zip(self, gradients, strict=True))


def dense_comm(device, name):
    """Two steps under DDP, which makes several buckets of its one for the second."""
    rank, size, sizes = dist.get_rank(), dist.get_world_size(), [7, 300, 64 if device == "cpu" else 2**20 + 3]
    model = _Dots(torch.zeros(each) for each in sizes).to(device)
    ddp = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.001)
    ddp.register_comm_hook(None, DenseGradients(name, dist.group.WORLD).hook)
    for step in range(2):
        gradients = [[whole_numbers(10 * step + peer, each) for each in sizes] for peer in range(size)]
        model.zero_grad()
        ddp([each.to(device) for each in gradients[rank]]).backward()
        for parameter, by_rank in zip(model, zip(*gradients, strict=True), strict=True):
            mean = after_the_wire(torch.stack(by_rank), name).mean(0, keepdim=True)
            assert_equal(parameter.grad, after_the_wire(mean, name)[0])


CASES = {
    **{
        f"embeddings-{forward}-{backward}": partial(embeddings, forward=forward, backward=backward)
        for forward, backward in zip(FORMAT_NAMES, [*FORMAT_NAMES[1:], FORMAT_NAMES[0]], strict=True)
    },
    **{f"dense_comm-{name}": partial(dense_comm, name=name) for name in FORMAT_NAMES[1:]},
    **{case.__name__: case for case in (message_gradient, packed_bytes)},
}
