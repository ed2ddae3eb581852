"""Reads just enough of a statement to know what it may change.

The shapes that the ORM emits are understood, at any length. Anything else that might write is
``Opaque``, and is taken to change every table that it names.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from typing import Any

from ..planning.lexer import ESCAPED_NAME, Token, TokenKind, readings, split_at, texts_of
from .opaque import Opaque, summarise

_MAX_REMEMBERED_LENGTH = 4_000


@dataclass(frozen=True)
class Write:
    """An INSERT, UPDATE or DELETE on one table."""

    verb: str
    table: str
    #: The table as the statement spells it.
    target: str
    #: The statement up to WHERE, from there to RETURNING, and after that, without those keywords.
    head: str
    where: str
    returning: str
    #: How many parameters each of the three takes.
    counts: tuple[int, int, int]
    #: The columns that an UPDATE or an upsert sets.
    assigned: tuple[str, ...]
    #: The columns that WHERE fixes to one value.
    pinned: frozenset[str]
    #: Whether WHERE depends on nothing but each row's own values.
    repeatable: bool
    #: How many rows an INSERT lists. None when they come as arrays in its parameters.
    listed_rows: int | None = None
    #: By database alias. They are forgotten along with the statement.
    routes: dict[str, Any] = field(default_factory=dict, compare=False)

    @property
    def body(self) -> str:
        return f"{self.head} WHERE {self.where}" if self.where else self.head


def parse(sql: str, vendor: str) -> Write | Opaque:
    return (_remembered if len(sql) <= _MAX_REMEMBERED_LENGTH else _parse)(sql, vendor)


def opaque(sql: str, vendor: str) -> Opaque:
    return summarise(sql, vendor, readings(sql, vendor))


def _parse(sql: str, vendor: str) -> Write | Opaque:
    found = readings(sql, vendor)
    is_certain = len(found) == 1 and not found[0].has_comments
    return (is_certain and _write(sql, found[0].tokens)) or summarise(sql, vendor, found)


_remembered = lru_cache(maxsize=2_000)(_parse)


_OPENINGS = [
    ["UPDATE"],
    ["DELETE", "FROM"],
    ["INSERT", "INTO"],
    ["INSERT", "IGNORE", "INTO"],
    ["INSERT", "OR", "IGNORE", "INTO"],
]
#: Outside brackets, these bring in other tables or choose rows by more than WHERE.
_UNUSUAL = {"FROM", "USING", "JOIN", "ORDER", "LIMIT", "CURRENT", "SELECT", "UNION", "AS", "WITH"}
_NOT_A_CONJUNCTION = {"OR", "XOR", "CASE", "BETWEEN", "|"}
_UPSERTS = (["DO", "UPDATE", "SET"], ["DUPLICATE", "KEY", "UPDATE"])


def _write(sql: str, tokens: list[Token]) -> Write | None:
    first = texts_of(tokens[:4])
    opening = next((words for words in _OPENINGS if first[: len(words)] == words), None)
    if not opening or not _can_be_rewritten(sql, tokens):
        return None
    verb, tokens = opening[0], tokens[len(opening) :]
    length = 3 if texts_of(tokens[1:2]) == ["."] else 1
    target, tokens = tokens[:length], tokens[length:]
    if len(target) < length or any(part.kind is not TokenKind.QUOTED_NAME for part in target[::2]):
        return None
    body, *returning = split_at(tokens, "RETURNING")
    middle, *where = split_at(body, "WHERE")
    if len(returning) > 1 or len(where) > 1 or [] in returning or [] in where:
        return None

    outer = [token for token in middle if not token.depth]
    assigned: tuple[str, ...] | None = ()
    listed_rows = None
    if verb == "INSERT":
        if where or not (source := _inserted_rows(sql, outer)):
            return None
        listed_rows, conflict = source
        assigned = _upserted(conflict)
    elif any(token.text in _UNUSUAL and not token.depth for token in body):
        return None
    elif verb == "UPDATE":
        assigned = _assigned(outer[1:]) if texts_of(outer[:1]) == ["SET"] else None
    elif middle:
        return None
    if assigned is None:
        return None

    # Cut at the keywords and not at the last token, since a long statement's may be blanked out.
    body_end = tokens[len(body)].start if returning else len(sql)
    head_end = body[len(middle)].start if where else body_end
    head = sql[:head_end].strip()
    condition = sql[head_end:body_end][len("WHERE") :].strip()
    returned = sql[body_end:][len("RETURNING") :].strip()
    return Write(
        verb=verb,
        table=target[-1].name,
        target=sql[target[0].start : target[-1].end],
        head=head,
        where=condition,
        returning=returned,
        counts=(_parameters(head), _parameters(condition), _parameters(returned)),
        assigned=assigned,
        pinned=frozenset(_pinned(sql, where[0]) if where else ()),
        repeatable=not (where and _looks_further(where[0])),
        listed_rows=listed_rows,
    )


def _can_be_rewritten(sql: str, tokens: list[Token]) -> bool:
    """Whether it is one statement, whose parameters are all ``%s``."""
    text = sql.replace("%%", "")
    if text.count("%") != text.count("%s") or "/*!" in sql or "/*M!" in sql:
        return False
    return not any(
        token.text == ";" or token.text.startswith(("$", *ESCAPED_NAME)) for token in tokens
    )


def _inserted_rows(sql: str, outer: list[Token]) -> tuple[int | None, list[Token]] | None:
    """How many rows an INSERT lists, and its ON clause. None if its rows come from a query."""
    words = texts_of(outer)
    end = next((i for i, word in enumerate(words) if word in ("ON", "AS")), len(words))
    if words[:end] == ["(", ")", "SELECT", "*", "FROM", "UNNEST", "(", ")"]:
        return None, outer[end:]
    if words[:4] != ["(", ")", "VALUES", "("] or not set(words[3:end]) <= {"(", ")", ","}:
        return None
    # The lexer skips rows that hold nothing but parameters, so look between the rows that it saw.
    starts = [token.start for token in outer[4 : end + 1]] + [len(sql)]
    rows = words[3:end].count("(")
    for index, token in enumerate(outer[4:end]):
        if token.text == ")":
            rows += sql[token.end : starts[index + 1]].partition("RETURNING")[0].count("(")
    return rows, outer[end:]


def _upserted(conflict: list[Token]) -> tuple[str, ...] | None:
    words = texts_of(conflict)
    for index in range(len(words)):
        if words[index : index + 3] in _UPSERTS:
            return _assigned(conflict[index + 3 :])
    return None if "UPDATE" in words or "SELECT" in words else ()


def _assigned(outer: list[Token]) -> tuple[str, ...] | None:
    parts = split_at(outer, ",")
    if all(len(p) > 2 and p[0].kind is TokenKind.QUOTED_NAME and p[1].text == "=" for p in parts):
        return tuple(part[0].name for part in parts)
    return None


def _pinned(sql: str, where: list[Token]) -> Iterator[str]:
    depth = min((token.depth for token in where if token.text not in ("(", ")")), default=0)
    where = [token for token in where if token.depth >= depth]  # Without the brackets around it.
    if any(token.text in _NOT_A_CONJUNCTION and token.depth == depth for token in where):
        return
    conditions = split_at(where, "AND", depth)
    for condition in conditions:
        length = 5 if texts_of(condition[3:4]) == ["."] else 3
        path = condition[:length]
        is_column = texts_of(path[1:2]) == ["."] and all(
            p.kind is TokenKind.QUOTED_NAME for p in path[::2]
        )
        if is_column and sql[path[-1].end : condition[-1].end] in (" = %s", " IN (%s)"):
            yield path[-1].name


def _looks_further(where: list[Token]) -> bool:
    """Whether a condition has a subquery, a function, the clock or a variable."""
    return any(
        token.text in ("SELECT", "@") or token.text.startswith("CURRENT_") for token in where
    ) or any(
        token.name and after.text == "(" and token.text not in ("IN", "AND", "OR", "NOT")
        for token, after in pairwise(where)
    )


def _parameters(sql: str) -> int:
    return sql.replace("%%", "").count("%s")
