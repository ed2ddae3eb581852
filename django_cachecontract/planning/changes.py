"""What a statement did, as the outbox stores it, and the dependency keys that it affects."""

from __future__ import annotations

from functools import lru_cache

import msgspec

from .dependency_keys import DEPENDENCY_KEY_BYTES, canonical, digest_of
from .watches import Watch, Watches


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
        if any(len(bytes.fromhex(name)) != DEPENDENCY_KEY_BYTES for name in self.names):
            raise ValueError("not a name")

    @classmethod
    def of_keys(cls, verb: str, *names: bytes) -> Change:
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

    def affected_keys(self, watches: Watches) -> set[bytes]:
        names = set(map(bytes.fromhex, self.names))
        if watching := watches.get(self.table):
            rows = {tuple(map(canonical, row)) for row in self.rows} or {()}
            for watch_id, places in _narrowest(watching, self.columns, self.changed):
                for key in {tuple([row[place] for place in places]) for row in rows}:
                    names.add(digest_of(watch_id, *key))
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
