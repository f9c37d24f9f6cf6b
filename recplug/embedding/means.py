"""MEAN pooling where FBGEMM's own would be wrong."""

from dataclasses import replace

import torch

from recplug.embedding.input.bags import Bags
from recplug.utils import segments
from recplug.utils.arrays import Ints


def divide_weights(bags: Bags, is_mean: Ints) -> Bags:
    """Turns the weighted means of the marked runs into weighted sums.

    With weights, FBGEMM's CPU backward leaves out the division by the bag's length that its forward makes.
    """
    assert bags.weights is not None
    marked = segments.spread(is_mean, bags.bag_counts, bags.lengths.device).bool()
    divisors = bags.per_id(torch.where(marked, bags.lengths, 1))
    return replace(bags, weights=bags.weights / divisors)
