"""Trains a transformer to predict a user's next items, and retrieves them from its sharded table with `top_k`.

Run it with `python examples/sequence_model.py`, or put `torchrun --standalone --nproc-per-node 2` in place of `python`.
It makes up its histories, unless `--data` names a Parquet file of users, items and times. The latest tenth of the
events is held out, and each user's first basket in it is predicted. Each item's bias starts from its popularity.
"""

import argparse
from contextlib import suppress
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchrec import EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

import recplug

HISTORY, DIM, BATCH, NEGATIVES = 64, 64, 16, 256
CONFIG = {"optimizer": {"name": "rowwise_adagrad", "lr": 0.1}, "tables": {"item": {"sharding": "row_wise"}}}


class NextItem(nn.Module):
    def __init__(self, counts: Tensor) -> None:
        super().__init__()
        table = EmbeddingConfig(len(counts), DIM, "item", feature_names=["history", "target", "negative"])
        self.items = EmbeddingCollection([table])
        # Column 0 is an item's bias, which starts from its popularity. Inputs lack it, and queries have a 2 there.
        self.items.embeddings["item"].weight.data[:, 0] = counts.clamp(min=1).log() / 2
        self.positions = nn.Parameter(torch.zeros(HISTORY, DIM))
        self.layer = nn.TransformerEncoderLayer(DIM, 2, 2 * DIM, dropout=0.0, batch_first=True, norm_first=True)

    def forward(self, history: Tensor, target: Tensor, negative: Tensor) -> tuple[Tensor, Tensor]:
        """A query for each place in the histories, and the rows of the other ids. Ids are [batch, n], padded by -1."""
        ids = {"history": history, "target": target, "negative": negative}
        values = torch.cat([each[each >= 0] for each in ids.values()])
        lengths = torch.cat([(each >= 0).sum(1) for each in ids.values()])
        rows = self.items(KeyedJaggedTensor(list(ids), values, lengths=lengths).to(self.positions.device))
        causal = nn.Transformer.generate_square_subsequent_mask(HISTORY, self.positions.device)
        inputs = nn.functional.pad(rows["history"].to_padded_dense(HISTORY)[..., 1:], (1, 0)) + self.positions
        states = nn.functional.pad(self.layer(inputs, causal, is_causal=True)[..., 1:], (1, 0), value=2.0)
        return states, torch.cat([rows["target"].values(), rows["negative"].values()])


class Events:
    """All events, sorted by user and time. A basket is what a user has at one time, and its order is shuffled."""

    def __init__(self, users: np.ndarray, items: np.ndarray, times: np.ndarray) -> None:
        users, items, times = (np.unique(each, return_inverse=True)[1] for each in (users, items, times))
        order = np.lexsort((np.random.default_rng(0).random(len(users)), times, users))
        users, self.items, times = (torch.from_numpy(each[order]) for each in (users, items, times))
        self.is_past = times < times.kthvalue(len(times) * 9 // 10 + 1).values  # the latest tenth is held out
        self.past = self.items[self.is_past]
        self.counts = self.past.bincount(minlength=int(self.items.max()) + 1)
        self.user_start = torch.searchsorted(users, users)
        baskets = users * len(times) + times
        self.basket_start, self.basket_end = (torch.searchsorted(baskets, baskets, right=end) for end in (False, True))
        # The events at which a history may end. A test is a user's past, and the first basket after it.
        (ends,) = torch.where(self.is_past[:-1] & (users[:-1] == users[1:]))
        self.train, self.test = ends[self.is_past[ends + 1]], ends[~self.is_past[ends + 1]]
        if not len(self.train) or not len(self.test):
            raise SystemExit("no user has two times to train on, or none has a past and also a time in the last tenth")

    def batch(self, ends: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The histories that end at these events, their targets, and the place from which each target is predicted.

        That is the end of the basket before the target's, so no item sees its own basket. All are [ends, HISTORY].
        """
        starts = torch.maximum(self.user_start[ends], ends - HISTORY + 1)[:, None]
        events = starts + torch.arange(HISTORY)
        is_padding, events = events > ends[:, None], events.minimum(ends[:, None])
        places = (self.basket_start[events + 1] - 1 - starts).masked_fill(is_padding, -1).clamp(min=-1)
        history = self.items[events].masked_fill(is_padding, -1)
        return history, self.items[events + 1].masked_fill(places < 0, -1), places


def read(path: str, names: list[str]) -> list[np.ndarray]:
    present = pq.read_schema(path).names
    if missing := [name for name in names if name not in present]:
        raise SystemExit(f"{path} has no column {missing[0]!r}; choose --user, --item and --time from {present}")
    table = pq.read_table(path, columns=names)
    for name in names:
        table = table.filter(~pc.field(name).is_null(nan_is_null=True))
    if not len(table):
        raise SystemExit(f"{path} has no row with all of {names}")
    users, items, times = (np.asarray(table[name]) for name in names)
    return [users, items, parsed(times) if isinstance(times[0], str) else times]


def parsed(times: np.ndarray) -> np.ndarray:
    """Sorted as text, a later time could come first, and the future would leak into training."""
    for zone in (None, "UTC"):
        with suppress(pa.ArrowInvalid):
            return np.asarray(pa.array(times).cast(pa.timestamp("ns", zone)))
    raise SystemExit(f"times have to be numbers, timestamps or ISO 8601 text of one kind; the first is {times[0]!r}")


def made_up() -> list[np.ndarray]:
    """Each of 500 users keeps to one of 20 shelves, which have 50 items each."""
    users, offsets, times = np.random.default_rng(0).integers([500, 50, 100], size=(8000, 3)).T
    return [users, users % 20 * 50 + offsets, times]


def sampled_softmax(queries: Tensor, candidates: Tensor, counts: Tensor, per_user: Tensor) -> Tensor:
    """Query i has to pick candidate i among all the batch's targets and negatives, which were drawn by their `counts`.

    `per_user` has each user's number of queries, since a user's other targets are no negatives.
    """
    offsets = counts.log().neg().repeat(len(queries), 1)
    for start, end in pairwise([0, *per_user.cumsum(0).tolist()]):
        offsets[start:end, start:end].masked_fill_(~torch.eye(end - start, dtype=torch.bool), -torch.inf)
    logits = torch.addmm(offsets.to(queries.device), queries, candidates.T)
    return nn.functional.cross_entropy(logits, torch.arange(len(logits), device=logits.device))


def train(model: DistributedModelParallel, events: Events, steps: int) -> None:
    dense = dict(in_backward_optimizer_filter(model.named_parameters()))
    adam = KeyedOptimizerWrapper(dense, lambda parameters: torch.optim.Adam(parameters, lr=0.003))
    optimizer = CombinedOptimizer([adam, model.fused_optimizer])
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    torch.manual_seed(dist.get_rank())
    for _ in range(steps):
        history, target, places = events.batch(events.train[torch.randint(len(events.train), (BATCH,))])
        negative = events.past[torch.randint(len(events.past), (BATCH, NEGATIVES // BATCH))]
        states, candidates = model(history, target, negative)
        is_target = target >= 0
        queries = states[torch.arange(BATCH)[:, None], places][is_target]
        counts = events.counts[torch.cat([target[is_target], negative.flatten()])]
        loss = sampled_softmax(queries, candidates, counts, is_target.sum(1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()


@torch.no_grad()
def evaluate(model: DistributedModelParallel, events: Events, k: int) -> tuple[float, float]:
    """The model's recall@k, and that of the k most popular items."""
    model.eval()
    rank, ranks = dist.get_rank(), dist.get_world_size()
    totals, popular = torch.zeros(3, dtype=torch.int64), set(events.counts.argsort(descending=True)[:k].tolist())
    # Lookups and `top_k` are collectives, so all ranks get the same number of batches.
    for ends in events.test.tensor_split(ranks * (len(events.test) // (256 * ranks) + 1))[rank::ranks]:
        history = events.batch(ends)[0]
        states, _ = model(history, history[:, :0], history[:, :0])
        queries = states[torch.arange(len(ends)), (history >= 0).sum(1) - 1]
        _, ids = recplug.top_k(model, "item", queries, k)
        for end, found in zip(ends, ids.tolist(), strict=True):
            basket = set(events.items[end + 1 : events.basket_end[end + 1]].tolist())
            totals += torch.tensor([len(basket.intersection(found)), len(basket & popular), len(basket)])
    dist.all_reduce(totals := totals.to(model.device))
    recall, popularity = (totals[:2] / totals[2]).tolist()
    if rank == 0:
        print(f"recall@{k} {recall:.4f}; popularity's {popularity:.4f}; on {totals[2]:,} held-out items")
    return recall, popularity


def main(arguments: list[str] | None = None) -> tuple[float, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a Parquet file with one event a row; rows with a null or NaN are left out")
    for column in ("user", "item", "time"):
        parser.add_argument(f"--{column}", default=column, help=f"the name of the {column} column")
    parser.add_argument("--config", help="a file, or the name of a shipped config; its keys replace those of CONFIG")
    parser.add_argument("--steps", type=int, help="by default 1,000 on a file, and 40 without")
    parser.add_argument("-k", type=int, default=100, help="how many items each user gets")
    flags = parser.parse_args(arguments)
    events = Events(*read(flags.data, [flags.user, flags.item, flags.time]) if flags.data else made_up())
    if not 1 <= flags.k <= len(events.counts):
        raise SystemExit(f"-k has to be between 1 and the number of items, {len(events.counts):,}")
    default_steps = 1000 if flags.data else 40

    torch.manual_seed(0)
    config = CONFIG | recplug.ShardingConfig.load(flags.config).model_dump(exclude_unset=True)
    model = recplug.shard(NextItem(events.counts), config)
    train(model, events, default_steps if flags.steps is None else flags.steps)
    return evaluate(model, events, flags.k)


if __name__ == "__main__":
    main()
