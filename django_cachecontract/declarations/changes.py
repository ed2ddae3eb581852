"""How entries and writes find each other.

An entry lists the *names* of what it depends on, and a change is turned into the names that it
affects. Names are digests of tables, columns and values, never of contracts, so that releases with
different contracts invalidate for each other.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from hashlib import blake2b

import msgspec

NAME_BYTES = 8
Value = str | None
_PURGE = b"\0\0"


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
    return _PURGE + name[len(_PURGE) :]


def is_purge(name: bytes) -> bool:
    """After a change to such a name, no stale value may be served."""
    return name.startswith(_PURGE) or name == EVERYTHING


class Watch(msgspec.Struct, frozen=True, dict=True, cache_hash=True):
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
        if watching := watches.get(self.table):
            rows = {tuple(map(canonical, row)) for row in self.rows} or {()}
            for watch_id, places in _narrowest(watching, self.columns, self.changed):
                for key in {tuple([row[place] for place in places]) for row in rows}:
                    names.add(name_of(watch_id, *key))
        return names


@lru_cache(maxsize=1_000)
def _narrowest(
    watches: frozenset[Watch], known: tuple[str, ...], changed: tuple[str, ...] | None
) -> list[tuple[str, list[int]]]:
    """For each affected watch, where its columns are: the exact key, else the tenant, else none."""
    found = []
    for watch in watches:
        if watch.affected_by(changed):
            options = (watch.columns, watch.columns[:1], ())
            columns = next(each for each in options if set(each) <= set(known))
            found.append((watch.id, [known.index(column) for column in columns]))
    return found


_decode = msgspec.json.Decoder(Change).decode
