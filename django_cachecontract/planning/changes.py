"""What a statement did, as the outbox stores it, and the dependency keys that it affects."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from operator import itemgetter
from typing import Any

import msgspec
from django.apps import apps

from ..contracts import registry
from ..contracts.table_contract import TableContract
from ..exceptions import InvalidContract
from .dependency_keys import DEPENDENCY_KEY_BYTES, Value, canonical
from .tables import column_name, table_name, tables
from .watches import Watch, Watches

#: Values of other types, such as 1.0 and 1.00, can be equal and yet be spelled differently.
_EXACT_TYPES = {str, int, bool, type(None)}

Row = tuple[Value, ...]


class Change(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """What one statement did to one table. As JSON, this is an outbox row's payload."""

    table: str
    verb: str
    #: What is known of the rows, before and after. With no columns, the change is table-wide.
    columns: tuple[str, ...] = ()
    rows: tuple[tuple[Any, ...], ...] = ()
    #: The columns that an UPDATE set. None for any other statement.
    changed: tuple[str, ...] | None = None
    #: Dependency keys given outright, in hex, as a purge does.
    names: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not {*map(len, self.rows)} <= {len(self.columns)}:
            raise ValueError("a row doesn't match the columns")
        if self.columns and not self.rows:
            raise ValueError("columns without rows")
        if self.names and {len(bytes.fromhex(n)) for n in self.names} != {DEPENDENCY_KEY_BYTES}:
            raise ValueError("not a dependency key")

    @classmethod
    def of_keys(cls, verb: str, *keys: bytes) -> Change:
        return cls("", verb, names=tuple(key.hex() for key in keys))

    @classmethod
    def decode(cls, payload: str) -> Change:
        """Raises ValueError for a payload that this release can't read."""
        try:
            return _decode(payload).exact()
        except (msgspec.DecodeError, TypeError) as error:
            raise ValueError(str(error)) from error

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()

    def exact(self) -> Change:
        """Without the columns that a migration has given a type that keys can't be made of."""
        if {*map(type, chain.from_iterable(self.rows))} <= _EXACT_TYPES:
            return self
        columns = zip(self.columns, zip(*self.rows, strict=True), strict=True)
        return self.only([name for name, held in columns if {*map(type, held)} <= _EXACT_TYPES])

    def only(self, columns: Collection[str]) -> Change:
        """The wider change that knows no more than these columns."""
        places = [place for place, name in enumerate(self.columns) if name in columns]
        rows = dict.fromkeys(tuple([row[place] for place in places]) for row in self.rows)
        kept = tuple(self.columns[place] for place in places)
        return msgspec.structs.replace(self, columns=kept, rows=tuple(rows) if kept else ())

    def by_tenant(self, watches: Watches) -> Change:
        """The wider change that says which tenants were written, but not which rows."""
        return self.only(tenant_columns(self.table, watches.get(self.table, frozenset())))

    def affected_keys(self, watches: Watches) -> set[bytes]:
        keys = set(map(bytes.fromhex, self.names))
        if watching := watches.get(self.table):
            spelled = _spelled(self.rows, len(self.columns))
            for watch, pick in _narrowest(watching, self.columns, self.changed):
                rows = set(map(pick, spelled)) or {()}
                keys.update(watch.keys_written(rows, self.changed))
        return keys


def _spelled(rows: tuple[tuple[Any, ...], ...], width: int) -> list[Row]:
    values = list(chain.from_iterable(rows))
    is_plain = {*map(type, values)} <= {int, str}  # Most changes need no call for each value.
    spelled = map(str if is_plain else canonical, values)
    return list(zip(*[spelled] * width, strict=True))


def _picker(places: list[int]) -> Callable[[Row], Row]:
    """Given one place, ``itemgetter()`` would return the bare value, so that takes a slice."""
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


@lru_cache(maxsize=1_000)
def _narrowest(
    watches: frozenset[Watch], known: tuple[str, ...], changed: tuple[str, ...] | None
) -> list[tuple[Watch, Callable[[Row], Row]]]:
    """What each affected watch takes of a row: the exact key, else the tenant, else nothing."""
    found = []
    for watch in watches:
        if watch.affected_by(changed):
            options = (watch.columns, watch.columns[:1], ())
            columns = next(each for each in options if set(each) <= set(known))
            found.append((watch, _picker([known.index(column) for column in columns])))
    return found


@lru_cache(maxsize=1_000)
def tenant_columns(table: str, watches: frozenset[Watch]) -> frozenset[str]:
    """The columns still worth reporting when a write has too many rows to list.

    A watch falls back to its first column. That is the tenant's, where the table has one.
    """
    first = {watch.columns[0] for watch in watches if watch.columns}
    if (known := tables().get(table)) and len(known.primary_key) == 1:
        first -= set(known.primary_key)
    with suppress(InvalidContract):
        first = first.intersection(_leading_to_tenants(table)) or first
    return frozenset(first)


def _leading_to_tenants(table: str) -> Iterable[str]:
    tenants = registry.tenant_model()
    fields = [
        field
        for model in apps.get_models(include_auto_created=True)
        for field in model._meta.local_concrete_fields
        if tenants and field.related_model is tenants
    ]
    for contract in registry.contracts().values():
        fields += contract.tenant_steps if isinstance(contract, TableContract) else ()
    return [column_name(f) for f in fields if table_name(f.model._meta.db_table) == table]


_decode = msgspec.json.Decoder(Change).decode
