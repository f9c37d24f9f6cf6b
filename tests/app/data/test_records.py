"""The cutting of text into cells, against Python's csv module."""

import csv
import io

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from recplug.app.data.files import records

CELLS = st.text('ab ,;"\n\ré', max_size=5)


@settings(max_examples=300)
@given(
    rows=st.lists(st.tuples(CELLS, st.sampled_from("xy"), CELLS), max_size=6),
    separator=st.sampled_from(",;\t"),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    quote_all=st.booleans(),
    cut=st.floats(0, 1),
)
def test_what_csv_writes_comes_back_with_its_lines_wherever_a_block_ends(rows, separator, newline, quote_all, cut):
    data, lines = b"", []
    for row in rows:
        lines.append(len(data.splitlines()))
        csv.writer(out := io.StringIO(), delimiter=separator, quoting=int(quote_all)).writerow(row)
        data += (out.getvalue()[:-2] + newline).encode()

    found, found_lines, start, line = [], [], 0, 0
    for end, final in ((int(cut * len(data)), False), (len(data), True)):
        block = data[start:end]
        result = records.split_records(block, separator.encode(), 3, b"", len(block), final)
        assert result.status == records.DONE or (result.status == records.NEEDS_MORE and not final)
        text, offsets = records.gather_columns(block, result.bounds, np.arange(3))
        for first, last in zip(offsets.T[:-1], offsets.T[1:], strict=True):
            found.append([text[a:b].tobytes().decode() for a, b in zip(first, last, strict=True)])
        found_lines += (line + result.lines).tolist()
        start, line = start + result.end, line + result.line_count
    assert found == [[cell.strip() for cell in row] for row in rows]
    assert found_lines == lines


def test_one_record_is_cut_alike_when_it_is_counted_and_when_it_is_read():
    assert records.split_one(b'"a\tb"\t"c\nd\t"\te\n', 0, b"\t") == ([b"a\tb", b"c\nd", b"e"], 14)


def test_stray_quotes_in_raw_rows_do_not_join_them_over_an_empty_line():
    data = b'1\t"a\n\n0\tb"\n'
    assert records.split_records(data, b"\t", 2, b"", len(data), True).lines.tolist() == [0, 2]
