from recplug.embedding.output.permute_indices import permute_indices
from recplug.exchange.route import BACKWARD, FORWARD, Block, BlockRows, Route
from recplug.formats import blocks as b
from recplug.formats.spec import WireFormat
from recplug.utils.arrays import ints

MX4, FP32 = WireFormat("mx4"), WireFormat("fp32")


def block(peer, matrix, column, width, forward, backward, entry):
    return Block(peer, matrix, column, width, (forward, backward, forward), entry)


def test_shards_sort_by_name_then_column():
    assert permute_indices(name_order=[1, 0, 1, 0], column_offsets=[8, 4, 0, 0]) == [3, 1, 2, 0]


def test_a_wire_layout_by_hand():
    """Rank 0 of 2 owns an MX4 block of 32 columns and an fp32 one of 4. Rank 1 owns an MX4 block of 16."""
    places = [(0, 32, MX4, FP32), (32, 4, FP32, FP32)]
    owned = [block(peer, 0, *place, 2 * peer + index) for peer in (0, 1) for index, place in enumerate(places)]
    asked = [block(0, 0, 16, 32, MX4, FP32, 0), block(0, 0, 48, 4, FP32, FP32, 1), block(1, 0, 0, 16, MX4, MX4, 2)]
    route = Route(owned, asked, rank=0, world_size=2, alignments=(4, 4))
    rows = BlockRows(ints([2, 2, 3, 3]), ints([0, 0, 2, 2])), BlockRows(ints([2, 2, 2]), ints([0, 0, 0]))

    forward = route.lay_out(*rows, FORWARD)
    assert forward.send_splits == [0, 112]
    assert forward.payload_bytes == 52 + 48  # 3 rows of 17 bytes, rounded up so that the fp32 block is aligned
    assert forward.receive_splits == [0, 32]
    assert forward.pack[:, b.OFFSET].tolist() == [0, 64, 128, 180]
    assert forward.unpack[:, b.OFFSET].tolist() == [0, 64, 256]
    assert (forward.send, forward.receive) == (slice(128, 240), slice(256, 288))

    backward = route.lay_out(*rows, BACKWARD)
    assert (backward.send_splits, backward.receive_splits) == ([0, 32], [0, 3 * 36 * 4])
    assert backward.unpack[:, b.ROW].tolist() == [0, 0, 2, 2]
