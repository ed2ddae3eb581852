"""Reads just enough of a statement to know what it may change.

The shapes that the ORM emits are understood. Anything else that might write is ``Opaque``, and is
taken to change every table that it names.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from ..planning.tables import table_name

MAX_PARSED_LENGTH = 200_000
_MAX_REMEMBERED_LENGTH = 4_000

_NAME = r"""(?:"[^"]+"|`[^`]+`)"""
_HEAD = re.compile(
    rf"(?P<verb>UPDATE|DELETE(?= FROM)|INSERT)(?: FROM|(?: OR IGNORE| IGNORE)? INTO)? "
    rf"(?P<target>{_NAME}(?:\.{_NAME})?)(?= |\Z)"
)
_QUOTED = re.compile(r"""'[^']*'|"[^"]*"|`[^`]*`""")
_QUOTED_OR_BRACKET = re.compile(rf"{_QUOTED.pattern}|[()\[\]]")
_TRICKY = re.compile(r"\\|%[^s%]")
_TRICKY_UNLESS_QUOTED = re.compile(r"[;$]|#(?!>)|--|/\*")
_UNUSUAL = re.compile(r"\b(?:FROM|USING|JOIN|ORDER|LIMIT|CURRENT|SELECT|UNION|AS|WITH)\b")
_UPSERT = re.compile(r"\b(?:DO\s+UPDATE\s+SET|ON\s+DUPLICATE\s+KEY\s+UPDATE)\b")
_ASSIGNED = re.compile(rf"\s*({_NAME})\s*=")
_PINNED = re.compile(rf"{_NAME}(?:\.{_NAME})?\.({_NAME}) (?:= %s|IN \(%s\))")
_CALL = re.compile(r"\bSELECT\b|\b(?!IN\b|AND\b|OR\b|NOT\b)\w+\s*\(|\bCURRENT_|@", re.IGNORECASE)

_COMMENT = re.compile(r"--[^\n]*|/\*(?!M?!).*?\*/", re.DOTALL)
_HASH_COMMENT = r"(?:\A|(?<=;))(?:\s*#[^\n]*)+"  # Anywhere else, # may be an operator.
_DOLLAR_QUOTED = r"(?<![\w$])(?P<tag>\$(?!\d)\w*\$).*?(?P=tag)"
#: All that is quoted or a comment: as the standard reads it, and with backslash escapes.
_READINGS = [
    re.compile(
        rf"{text}|(?P<kept>{name}|`[^`]*`|{_DOLLAR_QUOTED})|{_COMMENT.pattern}|{_HASH_COMMENT}",
        re.DOTALL,
    )
    for text, name in [(r"'[^']*'", r'"[^"]*"'), (r"'(?:[^'\\]|\\.)*'", r'"(?:[^"\\]|\\.)*"')]
]
_LOOKS_LIKE_SCRIPT = re.compile(r";|\b(?:BEGIN|END)\b")
#: Statements with a body of their own, where BEGIN and END have nothing to do with transactions.
_COMPOUND = re.compile(
    r"\bCREATE\b[^;]*\bBEGIN\b|\bBEGIN\s+NOT\s+ATOMIC\b"
    r"|;\s*END\s+(?:IF|LOOP|WHILE|REPEAT|CASE|FOR)\b"
)
_CHANGES_ROWS_ONLY = ("INSERT", "UPDATE", "DELETE", "MERGE", "REPLACE", "WITH")
#: Locking clauses, functions and quoted words.
_HARMLESS = re.compile(
    r"\bFOR\s+(?:NO\s+KEY\s+)?UPDATE\b|\b(?:REPLACE|INSERT|TRUNCATE)\s*\("
    r"""|(?<=[\s.,(=])(["'`])\w+\1"""
)
_WRITES = re.compile(
    r"(?<![A-Z_])(?:INSERT|UPDATE|DELETE|MERGE|REPLACE|TRUNCATE|DROP|ALTER|RENAME|LOAD|COPY|REFRESH"
    r"|CALL|EXECUTE|OR\s+REPLACE)\b|^\s*DO\b"
    r"|\bSET\s+STATEMENT\b.*\bSET\b",  # MariaDB's SET STATEMENT ... FOR UPDATE a_table SET ...
    re.DOTALL,
)
_CHANGES_SCHEMA = re.compile(r"\b(?:CREATE|ALTER|DROP|RENAME)\b")
_MANAGES_TRANSACTIONS = re.compile(
    r"\b(?:COMMIT|ROLLBACK|SET\s+TRANSACTION|CONCURRENTLY|VACUUM|CALL|SYSTEM|DATABASE)\b"
)
#: Statements whose text doesn't show which tables they reach.
_HIDES_TABLES = re.compile(
    r'(?<![."`])\bEXECUTE\s(?!\s*(?:FUNCTION|PROCEDURE|ON)\b)|\bU&"|\bDROP\s+(?:SCHEMA|OWNED)\b'
    # psycopg2 takes a table's name as a parameter.
    r'|\b(?:UPDATE|INTO|DELETE\s+FROM|TRUNCATE|TABLE|ONLY)\s+[\w."]*%[S(]'
)
_CONTROL = re.compile(
    r"(?:^|;)\s*(?:(?P<begin>BEGIN|START\s+TRANSACTION)|(?P<commit>COMMIT|END)"
    r"|(?P<undo>ROLLBACK(?:\s+(?:WORK|TRANSACTION))?\s+TO)|(?P<rollback>ROLLBACK|ABORT)"
    r"|(?P<savepoint>SAVEPOINT)|(?P<release>RELEASE))\b(?:\s+SAVEPOINT\b)?\s*(?P<rest>[^;]*)"
)
_SWITCHES_SCHEMA = re.compile(
    r"(?:^|;)\s*(?:(?:RE)?SET\s+(?:SESSION\s+|LOCAL\s+)?\"?(?:SEARCH_PATH|SCHEMA)\b|USE\b"
    r"|(?:RESET|DISCARD)\s+ALL\b)"
    r"|\bSET_CONFIG\b.*SEARCH_PATH",
    re.DOTALL,
)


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
    #: Whether it may fix a transaction's snapshot.
    reads: bool

    def names(self, table: str) -> bool:
        pattern = rf"(?<![a-z_$]){re.escape(table)}(?![\w$])"
        return table in self.text and re.search(pattern, self.text) is not None


def parse(sql: str) -> Write | Opaque:
    return _remembered(sql) if len(sql) <= _MAX_REMEMBERED_LENGTH else _parse(sql)


def _parse(sql: str) -> Write | Opaque:
    return (len(sql) <= MAX_PARSED_LENGTH and _parse_write(sql)) or opaque(sql)


_remembered = lru_cache(maxsize=2_000)(_parse)


def opaque(sql: str) -> Opaque:
    loud = sql.upper()
    # Comments are removed only to find commands. A keyword or a table counts wherever it stands.
    bare = _without_text(loud)
    found = [] if _COMPOUND.search(bare) else list(_CONTROL.finditer(bare))
    controls = tuple(
        (next(kind for kind, text in m.groupdict().items() if text), m["rest"].strip(' "`\n'))
        for m in found
    )
    single = ";" not in bare.rstrip("; \n")
    only_reads = loud.lstrip().startswith(("SELECT", "SHOW")) and ";" not in loud.rstrip("; \n")
    # In these, a word such as COMMIT or CREATE can only be a name.
    plain = only_reads or (single and bare.startswith(_CHANGES_ROWS_ONLY))
    writes = not only_reads and bool(_WRITES.search(_HARMLESS.sub(" ", loud)))
    return Opaque(
        text=sql.lower() if writes else "",
        hides_tables=writes and bool(_HIDES_TABLES.search(bare)),
        changes_schema=not plain and bool(_CHANGES_SCHEMA.search(bare)),
        can_be_wrapped=plain or not (controls or _MANAGES_TRANSACTIONS.search(bare)),
        controls=controls,
        sets_isolation=not plain and "ISOLATION" in bare,
        switches_schema=bool(_SWITCHES_SCHEMA.search(_COMMENT.sub(" ", loud))),
        reads=not (single and (controls or bare.startswith(("SET", "SHOW")))),
    )


def _without_text(sql: str) -> str:
    """Drops strings and comments. Quoted names and bodies stay, but can't pass for commands."""
    standard, escaping = _READINGS
    # A quote that was escaped after all leaves a stray quote or backslash behind.
    is_escaped = "\\" in sql and re.search(r"""['"\\]""", standard.sub("", sql))
    reading = escaping if is_escaped else standard
    return reading.sub(lambda m: _LOOKS_LIKE_SCRIPT.sub(" ", m["kept"] or " "), sql).strip()


def _outline(sql: str) -> str:
    """The statement in upper case, with all that is quoted or in brackets blanked out."""
    parts, depth, done = [], 0, 0
    for match in _QUOTED_OR_BRACKET.finditer(sql):
        token = match[0]
        if depth == 0 and token not in ")]":
            parts.append(sql[done : match.start()].encode("ascii", "replace").decode().upper())
            done = match.start()
        depth += (token in "([") - (token in ")]")
        if depth == 0:
            parts.append(("(" if token == ")" else "~").ljust(match.end() - done, "~"))
            done = match.end()
    return "".join(parts) + sql[done:].encode("ascii", "replace").decode().upper()


def _split(sql: str, outline: str, separator: str) -> list[str]:
    cuts = [(m.start(), m.end()) for m in re.finditer(separator, outline)]
    starts, ends = [0, *(end for _, end in cuts)], [*(start for start, _ in cuts), len(sql)]
    return [sql[start:end] for start, end in zip(starts, ends, strict=True)]


def _column(quoted: str) -> str:
    return quoted[1:-1].lower()


def _assigned(sql: str, outline: str) -> tuple[str, ...] | None:
    matches = [_ASSIGNED.match(part) for part in _split(sql, outline, ",")]
    return tuple(_column(match[1]) for match in matches if match) if all(matches) else None


def _pinned(where: str) -> frozenset[str]:
    outline = _outline(where)
    if outline.strip("~") == "(" and where.startswith("("):
        return _pinned(where[1:-1])
    if re.search(r"\b(?:OR|XOR|CASE|BETWEEN)\b|\|\|", outline):
        return frozenset()
    matches = map(_PINNED.fullmatch, _split(where, outline, " AND "))
    return frozenset(_column(match[1]) for match in matches if match)


def _is_tricky(sql: str) -> bool:
    """Where comments, escapes or several statements may be, we can't be sure what is quoted."""
    sql = sql.replace(r"ESCAPE '\'", " ").replace("\\\\", " ").replace("%%", " ")
    return bool(_TRICKY.search(sql) or _TRICKY_UNLESS_QUOTED.search(_QUOTED.sub(" ", sql)))


def _parse_write(sql: str) -> Write | None:
    start = _HEAD.match(sql)
    if not start or _is_tricky(sql):
        return None
    verb, outline = start["verb"], _outline(sql)
    body, *returning = _split(sql, outline, r"\bRETURNING\b")
    outline = outline[: len(body)]
    head, *where = _split(body, outline, r"\bWHERE\b")
    rest, rest_outline = head[start.end() :], outline[start.end() : len(head)]
    if len(returning) > 1 or len(where) > 1:
        return None

    assigned: tuple[str, ...] | None = ()
    listed_rows = None
    if verb == "INSERT":
        upsert = _UPSERT.search(rest_outline)
        values = re.fullmatch(
            r" \(~+ (?:VALUES ((?:\(~+, )*\(~+)|SELECT \* FROM UNNEST\(~+)(?: ON .*| *)",
            rest_outline,
        )
        if where or not values:
            return None
        listed_rows = values[1].count("(") if values[1] else None
        if upsert:
            assigned = _assigned(rest[upsert.end() :], rest_outline[upsert.end() :])
    elif _UNUSUAL.search(outline, start.end()):
        return None
    elif verb == "UPDATE":
        assigned = _assigned(rest[5:], rest_outline[5:]) if rest.startswith(" SET ") else None
    elif rest.strip():
        return None
    if assigned is None:
        return None

    head, condition, returned = head.strip(), "".join(where).strip(), "".join(returning).strip()
    first, second, third = (p.replace("%%", "").count("%s") for p in (head, condition, returned))
    return Write(
        verb=verb,
        table=table_name(start["target"]),
        target=start["target"],
        head=head,
        where=condition,
        returning=returned,
        counts=(first, second, third),
        assigned=assigned,
        pinned=_pinned(condition),
        repeatable=not _CALL.search(re.sub(_NAME, "", condition)),
        listed_rows=listed_rows,
    )
