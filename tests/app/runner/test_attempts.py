from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch.distributed as dist

from recplug.app.runner.run import fresh_store


def test_each_attempt_gets_a_store_that_its_ranks_alone_share():
    store = dist.HashStore()
    for _ in range(2):
        with ThreadPoolExecutor(3) as pool:
            first, *others = pool.map(lambda rank: fresh_store(store, rank, 3, timedelta(seconds=60)), range(3))
        assert not first.check(["address"])
        first.set("address", "here")
        assert all(other.check(["address"]) for other in others)
