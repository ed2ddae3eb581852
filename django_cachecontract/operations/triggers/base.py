"""What each database's triggers have in common."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ...backends.connection_state import ConnectionState
from ...planning.changes import Change
from ...planning.dependency_keys import digest_of
from ...planning.tables import table_name

PREFIX = "cachecontract_"
#: Past this many rows, a statement is recorded as a whole.
MAX_ROWS = 200
#: A row with a longer key than this is recorded as table-wide.
MAX_PAYLOAD = 60_000
#: Stands for a trigger's name in its SQL, until the digest of that SQL has given it one.
UNNAMED = f"{PREFIX}unnamed"
EVENTS = {"INSERT": ["NEW"], "UPDATE": ["OLD", "NEW"], "DELETE": ["OLD"]}


@dataclass(frozen=True)
class TriggeredTable:
    """A table that outside writers may change."""

    db_table: str
    #: What to record of each row, and those of the columns that hold a tenant.
    columns: tuple[str, ...] = ()
    tenant_columns: tuple[str, ...] = ()
    #: The tables whose deletions the database itself cascades to this one.
    cascaded_from: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return table_name(self.db_table)


@dataclass(frozen=True)
class Trigger:
    #: As ``Triggers.installed`` spells it.
    table: str
    statements: tuple[str, ...]

    @property
    def name(self) -> str:
        """Changes with the definition, so an outdated trigger shows as a missing one."""
        return PREFIX + digest_of(*self.statements).hex()


class NotATable(Exception):
    """A view, which takes no triggers of this kind."""


class Triggers:
    def __init__(self, state: ConnectionState, prefix: str) -> None:
        self.state, self.connection = state, state.connection
        self.quote = self.connection.ops.quote_name
        #: Without the escapes that a statement with parameters needs.
        self.prefix = prefix.replace("%%", "%")
        self.outbox = f"{self.prefix}cachecontract_outbox"

    def triggers(self, target: TriggeredTable) -> Iterator[Trigger]:
        """None where the table doesn't exist."""
        raise NotImplementedError

    def installed(self) -> dict[tuple[str, str], bool]:
        """Whether each of our triggers is enabled, by table and name."""
        raise NotImplementedError

    def is_visible(self, table: str) -> bool:
        """Whether the table is in a schema that the connection looks in."""
        return True

    def create(self, trigger: Trigger) -> None:
        for statement in trigger.statements:
            self.run(statement.replace(UNNAMED, trigger.name))

    def drop(self, table: str, name: str) -> None:
        self.run(f"DROP TRIGGER IF EXISTS {self.quote(name)}")

    def tidy(self) -> None:
        """Drop what the dropped triggers have left behind."""

    def run(self, sql: str) -> None:
        self.state.execute(sql, None)

    def literal(self, text: str) -> str:
        return "'{}'".format(text.replace("'", "''"))


class RowTriggers(Triggers):
    """For databases whose triggers fire for each row, and name the columns that they read."""

    def find(self, db_table: str) -> str | None:
        with self.state.untracked(), self.connection.cursor() as cursor:
            for table in self.connection.introspection.get_table_list(cursor):
                if table.name.lower() == table_name(db_table):
                    if table.type == "v":
                        raise NotATable
                    return table.name
        return None

    def columns(self, table: str, target: TriggeredTable) -> list[str]:
        """The target's columns that the table has at the moment."""
        with self.state.untracked(), self.connection.cursor() as cursor:
            cursor.execute(f"SELECT * FROM {self.quote(table)} WHERE 1 = 0")
            present = {column[0].lower() for column in cursor.description}
        return [column for column in target.columns if column in present]

    def table_wide(self, target: TriggeredTable) -> str:
        return self.literal(Change(target.name, "OUTSIDE").encode())

    def payload(
        self, target: TriggeredTable, columns: list[str], images: list[str], text: str
    ) -> str:
        """SQL for a ``Change``. ``text`` is the type that values are cast to."""
        if not columns:
            return self.table_wide(target)
        rows = [
            ", ".join(f"CAST({image}.{self.quote(column)} AS {text})" for column in columns)
            for image in images
        ]
        precise = (
            f"JSON_OBJECT('table', {self.literal(target.name)}, 'verb', 'OUTSIDE', "
            f"'columns', JSON_ARRAY({', '.join(map(self.literal, columns))}), "
            f"'rows', JSON_ARRAY({', '.join(f'JSON_ARRAY({row})' for row in rows)}))"
        )
        wide = self.table_wide(target)
        return f"CASE WHEN LENGTH({precise}) < {MAX_PAYLOAD} THEN {precise} ELSE {wide} END"
