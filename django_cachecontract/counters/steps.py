"""The durable queue: steps in our own table, and the lock under which they are moved."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from hashlib import blake2b
from typing import Any, NamedTuple, TypeVar

import msgspec
from django.core.exceptions import ValidationError
from django.db import OperationalError, connections
from django.db.models import QuerySet
from django.db.transaction import atomic

from ..backends.connection_state import ConnectionState
from ..compat.connections import Connection
from ..freshness.database import Database
from ..models.counters import CounterProgress, CounterStep
from .contract import MAX_STEP, CounterContract

#: Values per statement.
CHUNK = 300
_MAX_SAVED_LATELY = 50
Item = TypeVar("Item")


class Address(NamedTuple):
    """Which row an amount is for. As JSON it is stored, so its fields must not change."""

    #: PostgreSQL's, as SQL. Empty on other databases.
    schema: str
    tenant: str | None
    key: tuple[int | str, ...]
    #: The amount's scale, since a migration may change the column's while it waits.
    places: int

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()


decode_address = msgspec.json.Decoder(Address).decode


def digest(label: str, address: str) -> str:
    return blake2b(f"{label} {address}".encode(), digest_size=16).hexdigest()


def chunks(items: Sequence[Item], size: int = CHUNK) -> Iterator[Sequence[Item]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def table(database: Database) -> str:
    return f"{database.catalog.prefix or ''}{CounterStep._meta.db_table}"


def append(
    database: Database,
    state: ConnectionState,
    label: str,
    amounts: Iterable[tuple[str, int]],
    problem: str = "",
) -> None:
    """Add a step for each address. It is plain SQL, because the ORM would double an add's cost."""
    rows = []
    for address, amount in amounts:
        while amount:  # A sum may be too large for one step.
            part = max(-1000 * MAX_STEP, min(amount, 1000 * MAX_STEP))
            rows.append((label, address, digest(label, address), part, problem))
            amount -= part
    for some in chunks(rows, 150):
        state.execute(
            f"INSERT INTO {table(database)} (counter, address, digest, amount, problem) "
            f"VALUES {', '.join(['(%s, %s, %s, %s, %s)'] * len(some))}",
            [value for row in some for value in row],
        )


def delete(database: Database, state: ConnectionState, ids: Sequence[int]) -> None:
    for some in chunks(ids, 5_000):
        listed = ", ".join(map(str, some))
        sql = f"DELETE FROM {table(database)} WHERE id IN ({listed})"
        if state.connection.vendor == "mysql":
            # For IN, InnoDB may scan, and wait for steps that aren't committed. A join looks up.
            sql = (
                f"DELETE step FROM JSON_TABLE('[{listed}]', '$[*]' COLUMNS (id BIGINT PATH '$')) i "
                f"STRAIGHT_JOIN {table(database)} step FORCE INDEX (PRIMARY) ON step.id = i.id"
            )
        state.execute(sql)


class Saved(NamedTuple):
    """The ids of the buffers that have become steps, as ``CounterProgress`` has them."""

    through: int = 0
    lately: str = ""

    def includes(self, buffer_id: int) -> bool:
        return buffer_id <= self.through or str(buffer_id) in self.lately.split()

    def plus(self, buffer_id: int) -> Saved:
        ids = sorted([*map(int, self.lately.split()), buffer_id])
        through = max([self.through, *ids[:-_MAX_SAVED_LATELY]])
        return Saved(through, " ".join(map(str, ids[-_MAX_SAVED_LATELY:])))

    @property
    def highest(self) -> int:
        return max([self.through, *map(int, self.lately.split())])


class Waiting(NamedTuple):
    """What one statement saw."""

    #: The sums of the steps, by digest.
    units: dict[str, int]
    folds: int
    saved: Saved


def waiting(
    database: Database, state: ConnectionState, label: str, digests: Sequence[str]
) -> Waiting:
    progress = f"{database.catalog.prefix or ''}{CounterProgress._meta.db_table}"
    rows = state.query(
        f"SELECT digest, SUM(amount), 0, '' FROM {table(database)} WHERE problem = '' "
        f"AND digest IN ({', '.join(['%s'] * len(digests))}) GROUP BY digest "
        f"UNION ALL SELECT '', folds, saved_through, saved_lately FROM {progress} "
        "WHERE counter = %s",
        [*digests, label],
    )
    units = {name: int(total) for name, total, *_ in rows}
    saved = (Saved(int(through), lately) for name, _, through, lately in rows if not name)
    return Waiting(units, units.pop("", 0), next(saved, Saved()))


def progress_of(state: ConnectionState, label: str) -> CounterProgress:
    with state.untracked():
        rows = CounterProgress.objects.using(state.connection.alias)
        return rows.get_or_create(pk=label, defaults={"nonce": secrets.token_hex(16)})[0]


def exclusively(
    state: ConnectionState, label: str, work: Callable[[CounterProgress], Item]
) -> Item | None:
    """Do the work in a transaction, with the counter's progress locked and then stored.

    Returns None rather than wait for a lock, since a request may be doing this.
    """
    connection, dialect = state.connection, state.dialect
    rows = CounterProgress.objects.using(connection.alias).filter(pk=label)
    is_ours = not state.is_open  # Inside a test, it is the test's.
    transaction: Any = atomic(using=connection.alias)
    if is_ours:
        transaction = dialect.unobtrusive_transaction(connection, state.query)
    try:
        with transaction:
            if connection.vendor == "mysql" and is_ours:
                # With no patience at all, MariaDB's SKIP LOCKED fails at a locked row.
                state.execute("SET SESSION innodb_lock_wait_timeout = 1")
            with state.untracked():
                progress = rows.select_for_update(skip_locked=True).first()
            if progress is None:
                return None
            result = work(progress)
            with state.untracked():
                progress.save()
            return result
    except OperationalError as error:
        if dialect.is_busy(error.__cause__):
            return None
        raise


def find_rows(
    contract: CounterContract, rows: QuerySet[Any], keys: Sequence[tuple[Any, ...]], *columns: Any
) -> dict[tuple[Any, ...], tuple[Any, ...]]:
    """For each key that has a row, the row's own primary key and these columns."""
    names = [part.field.attname for part in contract.key_fields]
    listed, width = rows.order_by().values_list(*names, *columns), len(names)
    found: dict[tuple[Any, ...], tuple[Any, ...]] = {}
    connection = connections[rows.db]
    keys = [key for key in keys if _can_be_sent(contract, connection, key)]

    def split(row: tuple[Any, ...]) -> tuple[Any, ...]:
        return contract.identify((row[:width],))[0], *row[width:]

    for some in chunks(keys):
        matched = map(split, listed.filter(pk__in=[as_pk(key) for key in some]))
        found |= {row[0]: row for row in matched}
    for key in keys:
        # The database may take two spellings of a text for one key.
        if key not in found and any(isinstance(part, str) for part in key):
            found.update((key, split(row)) for row in listed.filter(pk=as_pk(key))[:1])
    return found


def _can_be_sent(contract: CounterContract, connection: Connection, key: tuple[Any, ...]) -> bool:
    """No row has a key that the driver refuses, and asking for it would fail the whole batch."""
    try:
        values = [
            part.target.get_db_prep_value(value, connection)
            for part, value in zip(contract.key_fields, key, strict=True)
        ]
    except (ValueError, ValidationError, ArithmeticError):
        return False
    numbers = (value for value in values if isinstance(value, int))
    return connection.vendor != "sqlite" or all(-(2**63) <= each < 2**63 for each in numbers)


def as_pk(key: tuple[Any, ...]) -> Any:
    return key[0] if len(key) == 1 else key
