"""What a database's own catalog says about a table, which the models may not know."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from ...planning.lexer import paths, tokens_of

ALL_PRIVILEGES = frozenset({"SELECT", "INSERT", "UPDATE", "DELETE"})
#: Matches the names of the triggers that ``outside_writers`` installs.
OUR_TRIGGERS = "^cachecontract_[0-9a-f]{16}$"


@dataclass(frozen=True)
class ColumnFacts:
    #: As the table spells it, without quotes.
    name: str
    #: In the database's own words, in lower case.
    type: str
    #: Whether its collation or its type may find two different strings equal.
    merges_spellings: bool = False
    generated: bool = False


@dataclass(frozen=True)
class TableFacts:
    """Other tables go by the names that watches use: in lower case, without a schema."""

    #: PostgreSQL's schema, quoted where it must be. Empty on other databases.
    schema: str = ""
    #: By lower-case name.
    columns: Mapping[str, ColumnFacts] = field(default_factory=dict)
    #: A view, or a foreign table: its rows change without a write to it.
    is_view: bool = False
    #: What a view reads, through other views too. None where the catalog doesn't show all of it.
    view_tables: frozenset[str] | None = None
    #: Whether it has row-level security, or a table behind the view has.
    row_security: bool = False
    #: Whether PostgreSQL rules rewrite writes to it.
    has_rules: bool = False
    #: Whether it has triggers other than ours and those that enforce foreign keys.
    has_triggers: bool = False
    #: Whether the text of some trigger or rule, other than ours, writes to it.
    written_by_triggers: bool = False
    #: What the connection's role may do to the whole table. Only PostgreSQL is asked.
    privileges: frozenset[str] = ALL_PRIVILEGES
    #: The sets of columns that no two of its rows can share. Only PostgreSQL is asked.
    unique_keys: frozenset[frozenset[str]] = frozenset()
    #: Its partitions or inheritance children, and its parents, at any distance.
    children: frozenset[str] = frozenset()
    parents: frozenset[str] = frozenset()


_MODIFIERS = {"ONLY", "TABLE", "OR", "IGNORE", "REPLACE", "ABORT", "FAIL", "ROLLBACK"}


def tables_written(bodies: Iterable[str | None], vendor: str) -> set[str]:
    """The tables that these triggers' bodies are seen to write. One named at run time is missed."""
    return {table for body in bodies for table in _written_by(body or "", vendor)}


@lru_cache(maxsize=2_000)
def _written_by(body: str, vendor: str) -> list[str]:
    found, previous = [], ""
    for before, parts in paths([t for t in tokens_of(body, vendor) if t.text not in _MODIFIERS]):
        if before in ("INTO", "UPDATE", "TRUNCATE") or (previous, before) == ("DELETE", "FROM"):
            found.append(parts[-1])
        previous = before
    return found


def behind_view(
    name: str, definitions: Mapping[str, str | None], vendor: str
) -> frozenset[str] | None:
    """The tables that a view's text names. ``definitions`` has None for each plain table."""
    found, todo = {name}, [name]
    while todo:
        if (definition := definitions[todo.pop()]) == "":
            return None  # The role may not see it.
        names = {token.name for token in tokens_of(definition or "", vendor)}
        todo += (names & definitions.keys()) - found
        found.update(todo)
    return frozenset(table for table in found if definitions[table] is None)
