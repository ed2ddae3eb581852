"""How entries and writes find each other.

An entry lists the *names* of what it depends on, and a change is turned into the names that it
affects. Names are digests of tables, columns and values, never of contracts, so that releases with
different contracts invalidate for each other.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b

import msgspec

NAME_BYTES = 8
Value = str | None


def name_of(*parts: Value) -> bytes:
    return blake2b(ascii(parts).encode(), digest_size=NAME_BYTES).digest()


#: Every entry depends on this name.
EVERYTHING = name_of("everything")
#: Tells each process to read the switches again.
SWITCHES = name_of("switches")
#: Tells each process to let go of its entries' bytes, rather than only distrust them.
ERASE = name_of("erase")


def canonical(value: object) -> Value:
    """One spelling of a column's value, from a driver, a query parameter or JSON."""
    if value is None:
        return None
    return str(int(value)) if isinstance(value, bool) else str(value)


def purge_name(contract: str | None = None, tenant: object = None, key: object = None) -> bytes:
    """The name of a contract, a tenant, a contract within a tenant, or one normalised key."""
    parts = map(str, key) if isinstance(key, tuple) else ()
    name = name_of("purge", contract, canonical(tenant), "key" if key is not None else "", *parts)
    return b"\0\0" + name[2:]  # Recognisable, since no stale value may be served after a purge.


@dataclass(frozen=True)
class Watch:
    """A way of depending on a table: on the rows with given values in ``columns``."""

    table: str
    #: The tenant's column comes first. With none, the watch depends on every row.
    columns: tuple[str, ...]
    #: The columns whose values matter. None means all of them.
    reads: tuple[str, ...] | None = None

    @cached_property
    def id(self) -> str:
        return name_of(self.table, *self.columns, None, *(self.reads or "*")).hex()

    def name(self, values: Sequence[Value] = ()) -> bytes:
        return name_of(self.id, *values)

    def affected_by(self, changed: Iterable[str] | None) -> bool:
        return changed is None or self.reads is None or any(c in self.reads for c in changed)


Watches = Mapping[str, frozenset[Watch]]


def by_table(watches: Iterable[Watch]) -> dict[str, frozenset[Watch]]:
    tables: dict[str, frozenset[Watch]] = {}
    for watch in watches:
        tables[watch.table] = tables.get(watch.table, frozenset()) | {watch}
    return tables


class Change(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """What one statement did to one table. As JSON, this is an outbox row's payload."""

    table: str
    verb: str
    #: What is known of the rows, before and after. With no columns, the change is table-wide.
    columns: tuple[str, ...] = ()
    rows: tuple[tuple[str | int | bool | None, ...], ...] = ()
    #: The columns that an UPDATE set. None for any other statement.
    changed: tuple[str, ...] | None = None
    #: Names given outright, in hex, as a purge does.
    names: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if any(len(row) != len(self.columns) for row in self.rows):
            raise ValueError("a row doesn't match the columns")
        if self.columns and not self.rows:
            raise ValueError("columns without rows")
        if any(len(bytes.fromhex(name)) != NAME_BYTES for name in self.names):
            raise ValueError("not a name")

    @classmethod
    def of_names(cls, verb: str, *names: bytes) -> Change:
        return cls("", verb, names=tuple(name.hex() for name in names))

    @classmethod
    def decode(cls, payload: str) -> Change:
        """Raises ValueError for a payload that this release can't read."""
        try:
            return _decode(payload)
        except (msgspec.DecodeError, TypeError) as error:
            raise ValueError(str(error)) from error

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()

    def affected_names(self, watches: Watches) -> set[bytes]:
        names = set(map(bytes.fromhex, self.names))
        for watch in watches.get(self.table, ()):
            if not watch.affected_by(self.changed):
                continue
            # As narrow as the change allows: the exact key, else the tenant, else the whole watch.
            for columns in (watch.columns, watch.columns[:1], ()):
                if all(column in self.columns for column in columns):
                    break
            places = [self.columns.index(column) for column in columns]
            keys = {tuple([canonical(row[i]) for i in places]) for row in self.rows or [()]}
            names.update(map(watch.name, keys))
        return names


_decode = msgspec.json.Decoder(Change).decode
