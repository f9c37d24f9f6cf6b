"""The permute indices, which say where each shard's columns stand in the pooled output.

Stock TorchRec receives embeddings grouped by the rank that sent them, concatenates them, and permutes the columns of
column-wise tables in a further pass. recplug computes each shard's final columns once, here, and output_dist.py writes
them into the route's blocks. The unpack kernel then decodes every block straight into its place, so that the permute
happens inside `unpack` and costs no pass of its own.
"""

from collections.abc import Sequence

from recplug.embedding.layout import Layout


def permute_indices(name_order: Sequence[int], column_offsets: Sequence[int]) -> list[int]:
    """The shards in the order of the output: by their key's place in it, and then by their first column in the table.

    For example, `name_order=[1, 0, 1]` and `column_offsets=[8, 0, 0]` give `[1, 2, 0]`.
    """
    return sorted(range(len(name_order)), key=lambda shard: (name_order[shard], column_offsets[shard]))


def output_columns(layout: Layout) -> list[int]:
    """Each slot's first column in the pooled output. The row-wise shards of a table share theirs, and add up there."""
    starts: dict[tuple[int, int], int] = {}
    slots, places, width = layout.slots, {name: place for place, name in enumerate(layout.output_order)}, 0
    name_order = [places[layout.names[slot.output]] for slot in slots]
    for index in permute_indices(name_order, [slot.shard.column for slot in slots]):
        output, _, shard = slots[index]
        if (output, shard.column) not in starts:
            starts[output, shard.column] = width
            width += shard.width
    return [starts[slot.output, slot.shard.column] for slot in slots]
