"""Finds the wanted columns among those that a file names."""

import unicodedata
from collections.abc import Sequence

from recplug.errors import InputError, did_you_mean


def loosely(name: str) -> str:
    """Alike for `User ID`, `user_id` and `userId`."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", name).casefold())) or name


def find_columns(wanted: Sequence[str], names: Sequence[str], where: str) -> dict[str, int]:
    """The place of each wanted column. `where` says whose the names are, as the subject of an error."""
    loose = [loosely(name) for name in names]
    columns: dict[int, str] = {}
    for column in wanted:
        key = loosely(column)
        found = [place for place, name in enumerate(loose) if name == key]
        found = [place for place in found if names[place] == column] or found
        if not found:
            unused = [name[:40] for name in names if name and name not in wanted]
            hint = f"; {did_you_mean(column, unused)}" if unused else ""
            raise InputError(f"{where} has no column named {column!r}{hint}")
        if len(found) > 1:
            raise InputError(f"{where} has {len(found)} columns named {column!r}; rename all but one")
        if (other := columns.setdefault(found[0], column)) != column:
            raise InputError(f"{where} has one column for both {other!r} and {column!r}; spell them alike")
    return {column: place for place, column in columns.items()}
