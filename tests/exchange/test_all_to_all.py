import tracemalloc

import pytest
import torch
import torch.distributed as dist

from recplug.exchange.all_to_all import Exchange
from recplug.exchange.route import Block, BlockRows, Route
from recplug.formats.spec import WireFormat
from recplug.utils.arrays import ints
from recplug.utils.buffers import BufferPool
from tests.ranks import on_ranks

CPU = torch.device("cpu")
ROWS, WIDTH = 8192, 256


def _bytes_allocated_by_a_step(name):
    wire, rank = WireFormat(name), dist.get_rank()
    source = [Block(peer, 0, 0, WIDTH, 3 * [wire], peer) for peer in (0, 1)]
    target = [Block(peer, 0, WIDTH * (1 - peer), WIDTH, 3 * [wire], peer) for peer in (0, 1)]
    looked_up, gradient = torch.ones(2 * ROWS, WIDTH, requires_grad=True), torch.ones(ROWS, 2 * WIDTH)
    rows = ints([ROWS, ROWS])

    def step():
        exchange = Exchange(Route(source, target, rank, 2), dist.group.WORLD, CPU)
        request = exchange.start(
            [looked_up],
            BlockRows(rows, ints([0, ROWS])),
            [(ROWS, 2 * WIDTH)],
            torch.float32,
            BlockRows(rows, ints([0, 0])),
        )
        return torch.autograd.grad(request.wait(), looked_up, gradient)

    step()  # compiles the kernels
    tracemalloc.start()  # sees NumPy's memory, as the profiler sees torch's
    step()
    pooled = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    return pooled + sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())


@pytest.mark.parametrize(("name", "row_bytes"), [("fp32", 1024), ("mx4", 136)])
def test_a_step_holds_only_its_results_and_the_wire(name, row_bytes):
    results = 2 * (2 * ROWS * WIDTH * 4)  # the output, and the gradient
    wire = 3 * ROWS * row_bytes  # own, sent and received
    for allocated in on_ranks(2, _bytes_allocated_by_a_step, name):
        # The pool reserves an eighth more. Backward takes a second wire if gloo has not yet let go of the first.
        assert any(1 <= allocated / (results + wires * wire) <= 1.15 for wires in (1, 2))


def test_the_pool_reuses_memory_only_when_no_view_is_left():
    pool = BufferPool(capacity=2)
    first = pool.empty((1024, 1024), torch.float32, CPU)
    address, view = first.data_ptr(), first[3]
    del first
    second = pool.empty((1024, 1024), torch.float32, CPU)
    assert second.data_ptr() != address
    del view
    assert pool.empty((1000, 1024), torch.float32, CPU).data_ptr() == address
