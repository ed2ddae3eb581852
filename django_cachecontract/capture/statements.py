"""Reads just enough of a statement to know what it may change.

The shapes that the ORM emits are understood, at any length. Anything else that might write is
``Opaque``, and is taken to change every table that it names.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from typing import Any

from ..planning.lexer import Reading, Token, TokenKind, readings, tokens_of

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


@dataclass(frozen=True)
class Opaque:
    """Any other statement, or several."""

    #: In lower case. Empty if the statement can't write.
    text: str
    hides_tables: bool
    changes_schema: bool
    #: Whether it can run inside a transaction of ours.
    can_be_wrapped: bool
    #: Each transaction command, such as ``("savepoint", "S1")``.
    controls: tuple[tuple[str, str], ...]
    sets_isolation: bool
    switches_schema: bool
    sets_role: bool
    #: Whether it may fix a transaction's snapshot.
    reads: bool

    def names(self, table: str) -> bool:
        pattern = rf"(?<![a-z_$]){re.escape(table)}(?![\w$])"
        return table in self.text and re.search(pattern, self.text) is not None


def parse(sql: str, vendor: str) -> Write | Opaque:
    return (_remembered if len(sql) <= _MAX_REMEMBERED_LENGTH else _parse)(sql, vendor)


def opaque(sql: str, vendor: str) -> Opaque:
    return _opaque(sql, vendor, readings(sql, vendor))


def _parse(sql: str, vendor: str) -> Write | Opaque:
    found = readings(sql, vendor)
    is_certain = len(found) == 1 and not found[0].has_comments
    return (is_certain and _write(sql, found[0].tokens)) or _opaque(sql, vendor, found)


_remembered = lru_cache(maxsize=2_000)(_parse)


# Statements in the ORM's shapes.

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
#: PostgreSQL's names with Unicode escapes, which may spell any table or column.
_ESCAPED_NAME = ('U&"', 'u&"')
_UPSERTS = (["DO", "UPDATE", "SET"], ["DUPLICATE", "KEY", "UPDATE"])


def _write(sql: str, tokens: list[Token]) -> Write | None:
    first = _texts(tokens[:4])
    opening = next((words for words in _OPENINGS if first[: len(words)] == words), None)
    if not opening or not _can_be_rewritten(sql, tokens):
        return None
    verb, tokens = opening[0], tokens[len(opening) :]
    length = 3 if _texts(tokens[1:2]) == ["."] else 1
    target, tokens = tokens[:length], tokens[length:]
    if len(target) < length or any(part.kind is not TokenKind.QUOTED_NAME for part in target[::2]):
        return None
    body, *returning = _split(tokens, "RETURNING")
    middle, *where = _split(body, "WHERE")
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
        assigned = _assigned(outer[1:]) if _texts(outer[:1]) == ["SET"] else None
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
        token.text == ";" or token.text.startswith(("$", *_ESCAPED_NAME)) for token in tokens
    )


def _inserted_rows(sql: str, outer: list[Token]) -> tuple[int | None, list[Token]] | None:
    """How many rows an INSERT lists, and its ON clause. None if its rows come from a query."""
    words = _texts(outer)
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
    words = _texts(conflict)
    for index in range(len(words)):
        if words[index : index + 3] in _UPSERTS:
            return _assigned(conflict[index + 3 :])
    return None if "UPDATE" in words or "SELECT" in words else ()


def _assigned(outer: list[Token]) -> tuple[str, ...] | None:
    parts = _split(outer, ",")
    if all(len(p) > 2 and p[0].kind is TokenKind.QUOTED_NAME and p[1].text == "=" for p in parts):
        return tuple(part[0].name for part in parts)
    return None


def _pinned(sql: str, where: list[Token]) -> Iterator[str]:
    depth = min((token.depth for token in where if token.text not in ("(", ")")), default=0)
    where = [token for token in where if token.depth >= depth]  # Without the brackets around it.
    if any(token.text in _NOT_A_CONJUNCTION and token.depth == depth for token in where):
        return
    conditions = _split(where, "AND", depth)
    for condition in conditions:
        length = 5 if _texts(condition[3:4]) == ["."] else 3
        path = condition[:length]
        is_column = _texts(path[1:2]) == ["."] and all(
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


def _texts(tokens: list[Token]) -> list[str]:
    return [token.text for token in tokens]


def _split(tokens: list[Token], separator: str, depth: int = 0) -> list[list[Token]]:
    parts: list[list[Token]] = [[]]
    for token in tokens:
        if token.text == separator and token.depth == depth:
            parts.append([])
        else:
            parts[-1].append(token)
    return parts


# Any other statement. Each is a list of its tokens' texts.

_ROW_VERBS = {"INSERT", "UPDATE", "DELETE", "MERGE", "REPLACE"}
_OTHER_WRITES = {
    "TRUNCATE",
    "DROP",
    "ALTER",
    "RENAME",
    "LOAD",
    "COPY",
    "REFRESH",
    "CALL",
    "EXECUTE",
}
#: Statements that start with these change no rows, whatever words follow.
_NEVER_WRITE = {
    *("SELECT", "VALUES", "TABLE", "SHOW", "DESCRIBE", "DESC", "DECLARE", "FETCH", "PRAGMA"),
    *("LOCK", "GRANT", "REVOKE", "COMMENT", "SAVEPOINT", "RELEASE", "ROLLBACK", "LISTEN", "NOTIFY"),
}
#: In statements that start with these, a word such as COMMIT or CREATE can only be a name.
_QUERIES = {*_ROW_VERBS, "WITH", "SELECT", "VALUES", "TABLE", "SHOW"}
_CHANGES_SCHEMA = {"CREATE", "ALTER", "DROP", "RENAME", "GRANT", "REVOKE"}
_MANAGES_TRANSACTIONS = {
    "COMMIT",
    "ROLLBACK",
    "CONCURRENTLY",
    "VACUUM",
    "CALL",
    "SYSTEM",
    "DATABASE",
}
_ENDS_A_BLOCK = {"IF", "LOOP", "WHILE", "REPEAT", "CASE", "FOR"}
_BEFORE_A_TABLE = {"UPDATE", "INTO", "TRUNCATE", "TABLE", "ONLY"}
_CONTROLS = {
    "BEGIN": "begin",
    "COMMIT": "commit",
    "END": "commit",
    "ROLLBACK": "rollback",
    "ABORT": "rollback",
    "SAVEPOINT": "savepoint",
    "RELEASE": "release",
}


def _opaque(sql: str, vendor: str, found: list[Reading]) -> Opaque:
    if not found:  # The database will probably refuse it too.
        return Opaque(sql.lower(), False, False, False, (), False, False, False, reads=True)
    script, *others = [_statements(reading.tokens, vendor) for reading in found]
    every = script + [statement for other in others for statement in other]
    writes = [statement for statement in every if _writes(statement)]
    commands = [statement for statement in script if statement[0] not in _QUERIES]
    words = {word for statement in commands for word in statement}
    controls = () if _has_a_body(script) else tuple(filter(None, map(_control, commands)))
    settings = {name for statement in script for name in _settings(statement)}
    return Opaque(
        text=sql.lower() if writes else "",
        hides_tables=any(map(_hides_tables, writes)),
        changes_schema=bool(words & _CHANGES_SCHEMA),
        can_be_wrapped=not (controls or words & _MANAGES_TRANSACTIONS or "TRANSACTION" in settings),
        controls=controls,
        sets_isolation=any("ISOLATION" in word.upper() for word in words),
        switches_schema=bool(settings & {"SEARCH_PATH", "SCHEMA", "ALL"}),
        sets_role=bool(settings & {"ROLE", "AUTHORIZATION", "SESSION_AUTHORIZATION", "ALL"}),
        reads=not (len(script) == 1 and (controls or script[0][0] in ("SET", "SHOW"))),
    )


def _statements(tokens: list[Token], vendor: str) -> list[list[str]]:
    found = []
    for part in _split(tokens, ";"):
        start = next((i for i, token in enumerate(part) if token.text != "("), len(part))
        words = _texts(part[start:])
        if words[:1] == ["DO"]:  # Its string is code, which runs now.
            for token in part:
                if token.kind is TokenKind.STRING:
                    quote = (
                        token.text[: token.text.index("$", 1) + 1] if token.text[0] == "$" else "'"
                    )
                    code = token.text.partition(quote)[2].removesuffix(quote)
                    words += _texts(tokens_of(code, vendor))
        if words:
            found.append(words)
    return found


def _writes(words: list[str]) -> bool:
    first = words[0]
    if first in _NEVER_WRITE or (first == "SET" and words[1:2] != ["STATEMENT"]):
        return False
    if first == "EXPLAIN" and not {"ANALYZE", "ANALYSE"} & set(words):
        return False
    if first == "EXPLAIN":
        return "EXECUTE" in words or "REFRESH" in words or _has_a_verb(words)
    if first == "WITH" or (first == "COPY" and "TO" in words):
        return _has_a_verb(words)
    return first == "DO" or any(word in _ROW_VERBS or word in _OTHER_WRITES for word in words)


def _has_a_verb(words: list[str]) -> bool:
    return any(map(_is_a_verb, words, words[1:], [*words[2:], ""]))


def _is_a_verb(before: str, word: str, after: str) -> bool:
    """Tells a write inside a query from a column, a function or a lock of the same name."""
    if word not in _ROW_VERBS or before in ("FOR", "KEY", "AS", ".", ",", "SELECT"):
        return False
    if word in ("UPDATE", "DELETE"):
        return after not in ("", ",", ")", "=")
    return after in ("INTO", "OR")


def _hides_tables(words: list[str]) -> bool:
    """Whether the text doesn't show which tables it reaches."""
    padded = ["", "", *words, "", "", ""]
    for index, word in enumerate(words, 2):
        before, after = padded[index - 1], padded[index + 1]
        if (
            word == "EXECUTE"
            and before != "."
            and after not in ("FUNCTION", "PROCEDURE", "ON", "=")
        ):
            return True
        if (word == "DROP" and after in ("SCHEMA", "OWNED")) or word.startswith(_ESCAPED_NAME):
            return True
        # psycopg2 takes a table's name as a parameter.
        takes_table = word in _BEFORE_A_TABLE or (before, word) == ("DELETE", "FROM")
        if takes_table and "%" in (after, padded[index + 2], padded[index + 3]):
            return True
    return False


def _has_a_body(script: list[list[str]]) -> bool:
    """Whether BEGIN and END mark out a routine's or a block's body, and not a transaction."""
    return any(
        (words[0] == "CREATE" and "BEGIN" in words)
        or words[:3] == ["BEGIN", "NOT", "ATOMIC"]
        or (words[0] == "END" and not _ENDS_A_BLOCK.isdisjoint(words[1:2]))
        for words in script
    )


def _control(words: list[str]) -> tuple[str, str] | None:
    if words[:2] in (["START", "TRANSACTION"], ["XA", "START"], ["XA", "BEGIN"]):
        words = ["BEGIN"]
    elif words[:2] in (["XA", "COMMIT"], ["XA", "ROLLBACK"]):
        words = words[1:2]
    if not (kind := _CONTROLS.get(words[0])):
        return None
    if kind == "rollback" and "TO" in words:
        kind = "undo"
    if kind in ("savepoint", "release", "undo"):
        return kind, words[-1].strip('"`').upper()
    return kind, " ".join(words[1:])


def _settings(words: list[str]) -> Iterator[str]:
    """The names of the session's settings that a statement sets or resets."""
    if words[0] == "USE":
        yield "SCHEMA"
    for index, word in enumerate(words):
        is_command = index == 0 or (words[0] == "DO" and words[index - 1] in (";", "BEGIN", "THEN"))
        if is_command and word in ("SET", "RESET", "DISCARD"):
            names = [
                name for name in words[index + 1 : index + 4] if name not in ("SESSION", "LOCAL")
            ]
        elif word == "SET_CONFIG":
            names = words[index + 2 : index + 3]
        else:
            continue
        yield from (name.strip("'\"").upper() for name in names[:1])
