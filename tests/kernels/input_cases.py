"""The input dist's Triton kernels against their references, on a GPU or in the interpreter. It needs no TorchRec."""

import importlib
import pkgutil
from contextlib import ExitStack
from dataclasses import replace
from unittest import mock

import numpy as np
import torch

from recplug.kernels import cuda, dedup, parts, segments
from recplug.kernels.bags import AUTO, Bags
from recplug.kernels.scan import scan
from recplug.utils import devices
from recplug.utils.arrays import ints, on_device, starts_of


def _moved(value, device):
    if isinstance(value, Bags):
        return replace(value, **{name: _moved(getattr(value, name), device) for name in ("lengths", "ids", "weights")})
    if isinstance(value, parts.RowRanges):
        return parts.RowRanges(*(each.to(device) for each in value))
    return value.to(device) if isinstance(value, torch.Tensor) else value


_HERE = object()  # stands for the device among a function's arguments


def _plain(value):
    if isinstance(value, Bags):
        ends = [each.tolist() for each in value.ends()]
        return [
            _plain(each) for each in (value.lengths, value.ids, value.weights, value.bag_counts, value.id_counts)
        ], ends
    if isinstance(value, tuple):
        return [_plain(each) for each in value]
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.detach().view(torch.int32).tolist()
    return value.tolist() if isinstance(value, torch.Tensor | np.ndarray) else value


def assert_as_reference(device, function, *arguments):
    results = []
    for kernels, place in (("torch", "cpu"), ("triton", device)):
        with mock.patch.object(devices, "kernels_for", return_value=kernels):
            results.append(function(*(torch.device(place) if a is _HERE else _moved(a, place) for a in arguments)))
    assert _plain(results[1]) == _plain(results[0])
    return results[1]


def make_bags(bag_counts, longest, rows, seed, weighted=False, dtype=torch.int64):
    generator, bag_counts = torch.Generator().manual_seed(seed), ints(bag_counts)
    lengths = torch.randint(longest + 1, [int(bag_counts.sum())], generator=generator, dtype=torch.int32)
    ids = torch.randint(rows, [int(lengths.sum())], generator=generator, dtype=dtype)
    weights = torch.randint(2, ids.shape, generator=generator) / 2 if weighted else None
    return Bags(lengths, ids, weights, bag_counts, ints(int(each.sum()) for each in lengths.split(bag_counts.tolist())))


def shapes(rows):
    """No bag; only empty ones; more runs than a tile has elements; many copies; bags longer than a tile."""
    yield make_bags([0, 0], 0, rows, 0)
    yield make_bags([3, 0, 2], 0, rows, 1, weighted=True)
    yield make_bags([1, 0, 2] * 400, 2, rows, 2, dtype=torch.int32)
    yield make_bags([0, 1500, 1, 700, 0], 3, rows, 3, weighted=True)
    yield make_bags([2, 3], 2500, rows, 4)


def runs(device):
    for bags in shapes(1000):
        counts, order = bags.id_counts, np.random.default_rng(0).permutation(len(bags.id_counts))
        starts, shifts = starts_of(counts)[order], 2**40 - 7 * np.arange(len(counts))
        assert_as_reference(device, segments.gather, bags.ids, starts, counts[order])
        targets, size = starts_of(counts[order] + 2), int((counts + 2).sum())
        placed = segments.Runs(starts, counts[order], targets)
        assert_as_reference(device, placed.of, bags.ids, size, torch.int32)
        assert_as_reference(device, segments.positions, starts, counts[order], _HERE)
        assert_as_reference(device, segments.spread, shifts, counts, _HERE)
        assert_as_reference(device, segments.shifted, bags.ids, shifts, counts)
        assert_as_reference(device, Bags.of_runs, bags, order[::2].copy())


def gradient_of_runs(device):
    def gradient(weights):
        weights = weights.clone().requires_grad_()
        gathered = segments.gather(weights, ints([5, 0, 4]), ints([2, 0, 2]))
        return gathered, *torch.autograd.grad(gathered, weights, 1 + torch.arange(4.0, device=weights.device))

    assert assert_as_reference(device, gradient, torch.arange(8.0))[1].tolist() == [0, 0, 0, 0, 3, 5, 2, 0]


def good_batches(device):
    for bags in shapes(50):
        keys = np.random.default_rng(0).integers(len(bags.bag_counts), size=len(bags.bag_counts) + 1)
        arguments = bags.lengths.to(bags.ids.dtype), bags.ids, bags.weights, bags.bag_counts, keys, 50 + 0 * keys
        found = assert_as_reference(device, scan, *arguments)
        assert found.bags and not found.bad_ids and not found.bad_weights and found.bags.lengths.dtype == torch.int32


def bad_batches(device):
    lengths, ids, weights = torch.ones(3000, dtype=torch.int64), torch.arange(3000) % 5, torch.ones(3000)

    def outcome(name, changes):
        tensors = {"lengths": lengths.clone(), "ids": ids.clone(), "weights": weights.clone()}
        for index, value in changes.items():
            tensors[name][index] = value
        # No output reads the second key, and two tables share the third.
        found = assert_as_reference(device, scan, *tensors.values(), ints([1000] * 3), ints([2, 0, 2]), ints([9, 7, 5]))
        return found.bags is None, found.bad_ids, found.bad_weights

    for changes in ({2999: 2}, {0: 0}, {1100: -1, 1101: 3}, {7: 2**63 - 1, 8: 2**63 - 1, 9: 5}, {5: -(2**40)}):
        assert outcome("lengths", changes) == (True, False, False)
    for index, value, bad in [(999, 6, False), (999, 7, True), (1000, -1, False), (2000, 5, True), (2999, 2**32, True)]:
        assert outcome("ids", {index: value}) == (False, bad, False)
    assert outcome("ids", {0: -1}) == (False, True, False)
    for index, value, bad in [
        (0, torch.nan, True),
        (1999, torch.inf, False),
        (2999, -torch.inf, True),
        (1, 3e38, False),
    ]:
        assert outcome("weights", {index: value, 2: 3e38}) == (False, False, bad)


def distinct_bags(device):
    for bags in shapes(3):
        for wanted in (torch.ones(len(bags.bag_counts), dtype=torch.int64), torch.arange(len(bags.bag_counts)) % 2):
            assert_as_reference(device, dedup.distinct, bags, wanted)
        assert_as_reference(device, dedup.distinct, bags, AUTO - torch.arange(len(bags.bag_counts)) // 2 % 3)
    for length in (0, 1):  # runs on both sides of AUTO's two bounds, whose repeats are empty bags or have an id
        sizes, repeats = ints([40, 40, 1600, 1600]), ints([15, 16, 199, 200])
        ids = torch.cat([(torch.arange(n) - r).clamp(min=0) for n, r in zip(sizes, repeats, strict=True)])
        bags = Bags.of_one(ids, sizes).keeping(ids + length > 0)
        found = assert_as_reference(device, dedup.distinct, bags, torch.full([4], AUTO))
        assert found.bags.bag_counts.tolist() == [40, 24, 1600, 1400]
    copies = Bags.of_one(torch.full([5000], 2**40), ints([2500, 2500]))
    assert assert_as_reference(device, dedup.distinct, copies, torch.tensor([1, 1])).bags.bag_counts.tolist() == [1, 1]


def equal_hashes(device):
    """Two bags that differ, although their hashes do not: the hash is a sum, and its terms can be inverted."""

    def signed(value):
        return (value + 2**63) % 2**64 - 2**63

    def stirred(value):
        return int(dedup._stirred(torch.tensor(signed(value))))

    inverse = pow(dedup._MIX, -1, 2**64)
    for first in range(3, 99):
        term = signed(stirred(stirred(1) ^ 1) + stirred(stirred(2) ^ 2) - stirred(stirred(1) ^ first))
        if (mixed := term * inverse % 2**64) < 2**63:  # no other value comes out of the shift and xor
            break
    last = signed((mixed ^ mixed >> 32) * inverse) ^ stirred(2)
    assert stirred(stirred(2) ^ last) == term
    bags = Bags(torch.tensor([2, 2, 2]).int(), torch.tensor([1, 2, first, last, 1, 2]), None, ints([3]), ints([6]))
    assert assert_as_reference(device, dedup.distinct, bags, torch.tensor([1])).place.tolist() == [0, 1, 0]


def split_by_rows(bags, ranges):
    found, bag_of_part = parts.split_by_rows(bags, ranges)
    return replace(found, ids=found.ids.long()), bag_of_part


def buckets(device):
    for rows in (10, 2**33):
        for bags in shapes(min(rows, 2**31 - 1)):
            starts = rows * torch.arange(len(bags.bag_counts))
            # The second bucket of each table has no rows.
            ranges = parts.RowRanges(starts, (starts[:, None] + torch.tensor([0, 3, 3, rows // 8 + 4])).flatten())
            assert_as_reference(device, parts.locate, bags, ranges)
            assert_as_reference(device, split_by_rows, bags, ranges)


CASES = {
    case.__name__: case
    for case in (runs, gradient_of_runs, good_batches, bad_batches, distinct_bags, equal_hashes, buckets)
}


def kernels():
    """Every kernel that is not pack's, by name. A function that kernels call returns a value, and a kernel none."""
    modules = [
        importlib.import_module(f"{cuda.__name__}.{module.name}")
        for module in pkgutil.iter_modules(cuda.__path__)
        if module.name not in ("pack", "formats", "long_rows", "schedule")
    ]
    return {
        f"{module.__name__.rpartition('.')[2]}.{name}": value
        for module in modules
        for name, value in vars(module).items()
        if hasattr(value, "fn") and value.fn.__annotations__["return"] is None
    }


def launch_every_kernel(bags, rows, shards):
    """Takes a batch through the input dist's steps. Each table has `rows` rows in `shards` buckets."""
    device, tables = bags.ids.device, np.arange(len(bags.bag_counts))
    edges = on_device(np.arange(shards * len(tables)) * rows // shards, device)
    bags = scan(bags.lengths, bags.ids, bags.weights, bags.bag_counts, tables[::-1].copy(), rows + 0 * tables).bags
    bags = dedup.distinct(bags, on_device(1 + 0 * tables, device)).bags
    bags, bag_of_part = split_by_rows(bags, parts.RowRanges(edges[::shards].contiguous(), edges))
    segments.shifted(bag_of_part, starts_of(bags.bag_counts), bags.bag_counts)


def launches(weighted, dtype):
    """In the interpreter: each kernel's last arguments, with dtypes for tensors, or None if it did not run."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(devices, "kernels_for", return_value="triton"))
        spies = {name: stack.enter_context(mock.patch.object(k, "run", wraps=k.run)) for name, k in kernels().items()}
        launch_every_kernel(make_bags([5, 4], 3, 8, 0, weighted, dtype), 8, 2)
        if weighted:  # the other branch of each of the two kernels on runs
            segments.Runs(ints([1]), ints([2]), targets=ints([3])).of(torch.arange(4), 5, torch.int32)
            segments.spread(ints([7]), ints([2]), torch.device("cpu"))
    return {
        name: [each.dtype if torch.is_tensor(each) else each for each in spy.call_args.args] if spy.called else None
        for name, spy in spies.items()
    }
