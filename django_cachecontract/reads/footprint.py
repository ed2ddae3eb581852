"""How much process memory an entry holds. It errs high, so that ``PROCESS_MEMORY`` is a cap."""

from __future__ import annotations

from functools import partial
from sys import getsizeof
from typing import Any

from ..stores.memory import Entry
from .instances import IMMUTABLE

# Beyond the values themselves: an entry with its place on a shelf, each name, and each cell's
# place in a template with the value that a field may have converted it to.
_ENTRY, _NAME, _CELL = 800, 56, 90
_ROUNDING = 16


def footprint(entry: Entry, cells: int, vary: tuple[str, ...]) -> int:
    size = _ENTRY + len(entry.names) * _NAME + cells * _CELL
    size += _size_of((entry.key, *vary, entry.raw))
    if type(entry.raw) is bytes and not isinstance(entry.copy, partial):
        size += getsizeof(entry.copy())  # An immutable result is kept beside its pickle.
    return size


def _size_of(value: Any) -> int:
    if isinstance(value, dict):
        parts = [*value, *value.values()]
    elif isinstance(value, tuple | list):
        parts = value  # type: ignore[assignment]
    else:
        return getsizeof(value) + _ROUNDING
    each = getsizeof if IMMUTABLE.issuperset(map(type, parts)) else _size_of
    return getsizeof(value) + sum(map(each, parts))
