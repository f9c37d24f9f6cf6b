"""Dedup in four kernels and a sort. Ids are hashed, compared and copied one by one, however long their bag is."""

import torch
import triton
import triton.language as tl

from recplug.kernels.bags import AUTO, FEWEST_REPEATS, ONE_IN, Bags
from recplug.kernels.cuda.segments import before, first_of_tile, kernel, launch, search, tile
from recplug.utils.arrays import HASH_FACTOR

_MIX, _AUTO, _FEWEST_REPEATS, _ONE_IN = map(tl.constexpr, (HASH_FACTOR, AUTO, FEWEST_REPEATS, ONE_IN))


def distinct(bags: Bags, wanted: torch.Tensor) -> tuple[torch.Tensor, Bags]:
    lengths, ids, count, id_count, runs = bags.lengths, bags.ids, len(bags.lengths), len(bags.ids), len(wanted)
    ends, run_ends = lengths.cumsum(0), bags.ends()[0]
    if not count:
        return ends, bags
    bits = None if bags.weights is None else bags.weights.view(torch.int32)
    hashes, repeats = ends.new_zeros(count + runs).split([count, runs])
    bag_of_id, first, place = map(ends.new_empty, (id_count, count, count))
    kept = ends.new_empty(2 * count)  # for each bag whether it stays, and then for each the ids that stay

    launch(_hash, max(count, id_count), ids, bits, ends, run_ends, hashes, bag_of_id, id_count, count, runs)
    launch(_propose, count, *hashes.sort(stable=True), lengths, run_ends, wanted, first, kept, repeats, count, runs)
    proposed = bag_of_id, first, kept, run_ends, wanted, repeats
    launch(_compare, max(count, id_count), ids, bits, lengths, ends, *proposed, id_count, count, runs)
    new_ends, new_lengths, new_ids = ends.new_empty(2, runs), torch.empty_like(lengths), torch.empty_like(ids)
    new_bits = None if bits is None else torch.empty_like(bits)
    sources = ids, bits, lengths, ends, run_ends, bag_of_id, first, kept.cumsum(0)
    targets = new_ids, new_bits, new_lengths, new_ends, place
    launch(_compact, max(count, id_count, runs), *sources, *targets, id_count, count, runs)
    return place, Bags.cut_to(
        new_ends, new_lengths, new_ids, None if new_bits is None else new_bits.view(torch.float32)
    )


@triton.jit
def _stirred(values: tl.tensor) -> tl.tensor:
    product = values * _MIX
    return (product ^ (product >> 32)) * _MIX


@kernel
def _hash(
    ids: tl.tensor,
    bits: tl.tensor,
    ends: tl.tensor,
    run_ends: tl.tensor,
    hashes: tl.tensor,
    bag_of_id: tl.tensor,
    id_count: tl.int64,
    count: tl.int64,
    runs: tl.int64,
) -> None:
    """A bag's hash is a sum of integers, so the order of the atomics does not matter."""
    if first_of_tile() < count:
        bag, live = tile(count)
        tl.atomic_add(hashes + bag, _stirred(search(run_ends, runs, bag)), live, sem="relaxed")
    if first_of_tile() < id_count:
        index, exists = tile(id_count)
        own_bag = search(ends, count, index)
        code = _stirred(_stirred(index - before(ends, own_bag) + 1) ^ tl.load(ids + index).to(tl.int64))
        if bits is not None:
            code = _stirred(code ^ tl.load(bits + index).to(tl.int64))
        tl.atomic_add(hashes + own_bag, code, exists, sem="relaxed")
        tl.store(bag_of_id + index, own_bag, exists)


@kernel
def _propose(
    hashes: tl.tensor,
    order: tl.tensor,
    lengths: tl.tensor,
    run_ends: tl.tensor,
    wanted: tl.tensor,
    first: tl.tensor,
    kept: tl.tensor,
    repeats: tl.tensor,
    count: tl.int64,
    runs: tl.int64,
) -> None:
    """Takes each bag for a copy of the first with its hash, if that has its run and its length. `hashes` are sorted."""
    index, live = tile(count)
    bag, other = tl.load(order + index), tl.load(order + search(hashes, count, tl.load(hashes + index), False))
    run, length = search(run_ends, runs, bag), tl.load(lengths + bag)
    alike = (tl.load(wanted + run) != 0) & (other >= before(run_ends, run)) & (tl.load(lengths + other) == length)
    stays = (other == bag) | ~alike
    tl.store(first + bag, tl.where(stays, bag, other), live)
    tl.store(kept + bag, stays.to(tl.int64), live)
    tl.store(kept + count + bag, tl.where(stays, length, 0), live)
    tl.atomic_add(repeats + run, 1, live & ~stays & (tl.load(wanted + run) == _AUTO), sem="relaxed")


@kernel
def _compare(
    ids: tl.tensor,
    bits: tl.tensor,
    lengths: tl.tensor,
    ends: tl.tensor,
    bag_of_id: tl.tensor,
    first: tl.tensor,
    kept: tl.tensor,
    run_ends: tl.tensor,
    wanted: tl.tensor,
    repeats: tl.tensor,
    id_count: tl.int64,
    count: tl.int64,
    runs: tl.int64,
) -> None:
    """Keeps a bag after all if an id differs, or if its run has too few repeats for AUTO.

    Programs that race over one bag all write the same values.
    """
    if first_of_tile() < id_count:
        index = tile(id_count)[0]
        own_bag = tl.load(bag_of_id + index)
        other = index + tl.load(ends + tl.load(first + own_bag)) - tl.load(ends + own_bag)
        differs = tl.load(ids + index) != tl.load(ids + other)
        if bits is not None:
            differs |= tl.load(bits + index) != tl.load(bits + other)
        tl.store(first + own_bag, own_bag, differs)
        tl.store(kept + own_bag, 1, differs)
        tl.store(kept + count + own_bag, tl.load(lengths + own_bag, differs, other=0), differs)
    if first_of_tile() < count:
        bag = tile(count)[0]
        run = search(run_ends, runs, bag)
        found, size = tl.load(repeats + run), tl.load(run_ends + run) - before(run_ends, run)
        too_few = (tl.load(wanted + run) == _AUTO) & ((found < _FEWEST_REPEATS) | (found * _ONE_IN < size))
        tl.store(first + bag, bag, too_few)
        tl.store(kept + bag, 1, too_few)
        tl.store(kept + count + bag, tl.load(lengths + bag, too_few, other=0), too_few)


@kernel
def _compact(
    ids: tl.tensor,
    bits: tl.tensor,
    lengths: tl.tensor,
    ends: tl.tensor,
    run_ends: tl.tensor,
    bag_of_id: tl.tensor,
    first: tl.tensor,
    totals: tl.tensor,
    new_ids: tl.tensor,
    new_bits: tl.tensor,
    new_lengths: tl.tensor,
    new_ends: tl.tensor,
    place: tl.tensor,
    id_count: tl.int64,
    count: tl.int64,
    runs: tl.int64,
) -> None:
    """`totals` is the running sum of `kept`, whose second half goes on from the number of bags that stay."""
    staying = tl.load(totals + count - 1)
    if first_of_tile() < count:
        bag, live = tile(count)
        original = tl.load(first + bag)
        new_bag = tl.load(totals + original) - 1
        tl.store(place + bag, new_bag, live)
        tl.store(new_lengths + new_bag, tl.load(lengths + bag), live & (original == bag))
    if first_of_tile() < id_count:
        index, exists = tile(id_count)
        own_bag = tl.load(bag_of_id + index)
        stays = exists & (tl.load(first + own_bag) == own_bag)
        target = index + tl.load(totals + count + own_bag) - staying - tl.load(ends + own_bag)
        tl.store(new_ids + target, tl.load(ids + index), stays)
        if bits is not None:
            tl.store(new_bits + target, tl.load(bits + index), stays)
    if first_of_tile() < runs:
        run, is_run = tile(runs)
        end = tl.load(run_ends + run)
        tl.store(new_ends + run, before(totals, end), is_run)
        tl.store(new_ends + runs + run, before(totals, count + end) - staying, is_run)
