"""What the databases' ways of capturing rows have in common."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from ...backends.databases.facts import TableFacts
from ...compat.connections import Connection
from ...planning.changes import Change
from ...planning.tables import Table
from ..call import Call
from ..statements import Write

#: A statement that changes more rows than this reports their tenants, and not their keys.
MAX_ROWS = 500
#: One that changes more tenants than this invalidates the table.
MAX_TENANTS = 5_000
#: The same, for values that take more bytes than this.
MAX_PAYLOAD = 256 * 1024


@dataclass(frozen=True)
class Columns:
    """What to learn from a statement's rows. Columns go by their lower-case names."""

    statement: Write
    table: Table
    facts: TableFacts
    #: The change when nothing is known of the rows.
    whole: Change
    #: Those that watches are keyed by.
    watched: tuple[str, ...]
    #: Those of them that are worth reporting when there are too many rows.
    tenants: frozenset[str]
    #: Those of them that may end with another value than they had.
    moved: frozenset[str]
    #: Whether the models say that it writes one row at most. That saves work, and nothing more.
    is_one_row: bool


class Level(NamedTuple):
    """A degree of detail. A change is reported at the first level that it fits."""

    columns: tuple[str, ...]
    #: How many sets of values it may list.
    limit: int
    #: Whether it stands for any number of rows, whose values repeat.
    is_by_tenant: bool


class OutboxRow(NamedTuple):
    #: The INSERT, up to its values.
    insert: str
    id: int


class RowCapture:
    #: Whether ``run()`` can write the outbox row too, in the statement's own round trip.
    records_in_autocommit = False
    records_in_transaction = False

    def __init__(self, columns: Columns, connection: Connection) -> None:
        self.columns, self.statement = columns, columns.statement
        self.whole = columns.whole
        self._quote = connection.ops.quote_name
        unknown = self.unknowable()
        if self.statement.verb == "INSERT":  # What an upsert replaced is never known.
            unknown |= columns.moved
        self.known = tuple(name for name in columns.watched if name not in unknown)
        self.moved = columns.moved - unknown
        tenants = tuple(name for name in self.known if name in columns.tenants)
        self.levels = []
        if self.known and (columns.is_one_row or self.known != tenants):
            self.levels.append(Level(self.known, MAX_ROWS * (2 if self.moved else 1), False))
        if tenants and not columns.is_one_row:
            self.levels.append(Level(tenants, MAX_TENANTS, True))

    def unknowable(self) -> frozenset[str]:
        """The columns whose old or new values this way of capturing can't be sure of."""
        return frozenset()

    def run(self, call: Call, outbox: OutboxRow | None) -> Change | bool | None:
        """Returns None if no row was written, and False if the statement ran untouched."""
        raise NotImplementedError

    def is_our_fault(self, error: BaseException | None) -> bool:
        """Whether the driver may have refused the statement only because of what we added."""
        raise NotImplementedError

    def decode(self, payload: str) -> Change:
        """The write has been made by now, so a payload that can't be read must not fail it."""
        try:
            return Change.decode(payload)
        except ValueError:
            return self.whole

    def payload_around_rows(self, level: Level) -> tuple[str, str]:
        """The JSON that goes before and after the rows, which the database lists with commas."""
        fields = {**msgspec.to_builtins(self.whole), "columns": level.columns, "rows": ()}
        text = msgspec.json.encode(fields).decode()
        return text[:-2], text[-2:]

    def sql_for(self, names: tuple[str, ...]) -> str:
        spelled = self.columns.facts.columns
        return ", ".join(self._quote(spelled[name].name) for name in names)
