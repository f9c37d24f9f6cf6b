"""What `bad_ids: modulo` and `drop` do with ids outside their table."""

from dataclasses import replace

import torch

from recplug.embedding.input.bags import Bags
from recplug.utils import segments


def wrap(bags: Bags, limits: torch.Tensor) -> Bags:
    """`limits` has the rows of each id's table. A negative id wraps like Python's `%`."""
    return replace(bags, ids=bags.ids.remainder(limits))


def drop(bags: Bags, bad: torch.Tensor) -> Bags:
    """The bags as if the marked ids had never been in them."""
    keep = ~bad
    lengths = segments.offsets(keep)[segments.offsets(bags.lengths)].diff().int()
    weights = None if bags.weights is None else bags.weights[keep]
    return Bags(lengths, bags.ids[keep], weights, bags.bag_counts, segments.sums(lengths, bags.bag_counts))
