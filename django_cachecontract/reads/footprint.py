"""How much process memory an entry holds. It errs high, so that ``PROCESS_MEMORY`` is a cap."""

from __future__ import annotations

from functools import lru_cache, partial
from sys import getsizeof
from typing import Any
from uuid import UUID

from ..backends.memory import Entry
from .instances import IMMUTABLE, Layout
from .sources import RowSource, Source

# In bytes: an entry with its place on a shelf, a name, a row's template without its dict, and the
# largest value that a field converts another to.
_ENTRY, _NAME, _TEMPLATE, _CONVERTED = 900, 56, 250, 112
#: ``getsizeof()`` is right for these. It leaves out a UUID's integer.
_FLAT = IMMUTABLE - {UUID}


def footprint(entry: Entry, source: Source, vary: tuple[str, ...]) -> int:
    size = (
        _ENTRY + len(entry.dependency_keys) * _NAME + size_of(entry.key + vary) + size_of(entry.raw)
    )
    if isinstance(source, RowSource):
        size += len(entry.raw) * _size_of_template(source.layout)
    elif not isinstance(entry.copy, partial):
        size += size_of(entry.copy())  # An immutable result is kept beside its pickle.
    return size


@lru_cache(maxsize=1_024)
def _size_of_template(layout: Layout) -> int:
    values = getsizeof({name: None for name in layout.places})  # noqa: C420 (it grows as theirs do)
    related = sum(map(_size_of_template, layout.related))
    return _TEMPLATE + values + len(layout.converters) * _CONVERTED + related


def size_of(value: Any) -> int:
    if isinstance(value, tuple | list):
        parts = value
    elif isinstance(value, dict):
        parts = [*value, *value.values()]
    else:
        return getsizeof(value) + (0 if type(value) in _FLAT else _CONVERTED)
    each = getsizeof if _FLAT.issuperset(map(type, parts)) else size_of
    return getsizeof(value) + sum(map(each, parts))
