"""Which field of a text row is which column. Rows that are to be scored may come with or without their label."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise, product, starmap
from typing import NamedTuple

from recplug.data.files.numbers import is_flag, is_number, parse
from recplug.errors import InputError

_ROW_IDS = "unnamed first columns, taken for row ids and ignored"
_TRAILING_SEPARATORS = "separators that end each row ignored"


class FieldLayout(NamedTuple):
    """How a file's fields differ from the columns that its header or data.columns names."""

    dropped: int | None = None  # the index of the label's column, if the rows lack it
    leading: bool = False  # a row id comes first
    trailing: bool = False  # a separator ends the row

    def width(self, columns: int) -> int:
        return columns - (self.dropped is not None) + self.leading + self.trailing

    def field(self, column: int) -> int:
        return column + self.leading - (self.dropped is not None and column > self.dropped)

    def notes(self) -> Counter[str]:
        lacking = "files with a field too few, taken to lack the label"
        return +Counter(
            {
                lacking: int(self.dropped is not None),
                _ROW_IDS: int(self.leading),
                _TRAILING_SEPARATORS: int(self.trailing),
            }
        )


def counts_up(ids: Sequence[str]) -> bool:
    return all(each.isdecimal() and len(each) < 40 for each in ids) and all(
        int(later) == int(earlier) + 1 for earlier, later in pairwise(ids)
    )


def find_layout(
    rows: list[list[str]],
    columns: int,
    wanted: list[int],
    numeric: list[int],
    label: int | None,
    optional: bool,
    where: str,
) -> FieldLayout:
    """The layout that the first rows fit. If several do, and they give the `wanted` columns other fields, it refuses.

    `wanted`, `numeric` and `label` are indices among the `columns`. The rows may lack the label if it is `optional`.
    """
    if not rows:
        return FieldLayout()
    width = Counter(map(len, rows)).most_common(1)[0][0]
    fields = list(zip(*(row for row in rows if len(row) == width), strict=True))
    choices = product((None, label) if optional and label is not None else (None,), (False, True), (False, True))
    layouts = [layout for layout in starmap(FieldLayout, choices) if layout.width(columns) == width]
    if len(layouts) < 2:
        return layouts[0] if layouts and not layouts[0].leading else FieldLayout()
    counted, distinct = len(fields[0]) > 1 and counts_up(fields[0]), len(set(fields[0])) == len(fields[0])

    def labels(layout: FieldLayout) -> Sequence[str]:
        return () if label is None or layout.dropped is not None else fields[layout.field(label)]

    def fits(layout: FieldLayout) -> bool:
        flags = bool(labels(layout)) and all(map(is_flag, labels(layout)))
        return (
            (not layout.leading or counted or (distinct and (flags or (width > columns and len(fields[0]) == 1))))
            and not (layout.trailing and any(fields[-1]))
            and all(map(_are_numbers, (labels(layout), *(fields[layout.field(column)] for column in numeric))))
        )

    fitting = list(filter(fits, layouts))
    if len({tuple(map(layout.field, wanted)) for layout in fitting}) == 1:
        # As in training, a row id that does not count up is believed only before a label in the first column.
        if not fitting[0].leading or counted or (label == 0 and len(fields[0]) > 2):
            return fitting[0]
        return FieldLayout()  # which fails at the first row
    if not fitting and (
        width > columns or _are_numbers(labels(FieldLayout())) or (label == 0 and distinct and columns > 2)
    ):
        return FieldLayout()  # which fails at a bad cell, or has row ids in the label's place
    doubt = "they have the label" if width == columns else "the extra one is the first or the last"
    or_else = ", or remove the label's" if width == columns else ""
    raise InputError(
        f"{where}: its rows have {width} fields, and it is not clear whether {doubt}, since a row id or a separator "
        f"at the end may be among them; give the file a header that names every field{or_else}"
    )


def _are_numbers(cells: Sequence[str]) -> bool:
    """Whether at least half of the filled cells are numbers, so that one bad cell does not decide a layout."""
    filled = [cell for cell in cells if cell != "?" and not math.isnan(parse(cell, "open"))]
    return 2 * sum(is_number(cell) or is_flag(cell) for cell in filled) >= len(filled)
