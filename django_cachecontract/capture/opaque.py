"""Reads a statement that isn't in one of the ORM's shapes, for what it may write or change.

Below, each statement of a script is a list of its tokens' texts.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from ..planning.lexer import ESCAPED_NAME, Reading, Token, TokenKind, split_at, texts_of, tokens_of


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


def summarise(sql: str, vendor: str, found: list[Reading]) -> Opaque:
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
    for part in split_at(tokens, ";"):
        start = next((i for i, token in enumerate(part) if token.text != "("), len(part))
        words = texts_of(part[start:])
        if words[:1] == ["DO"]:  # Its string is code, which runs now.
            for token in part:
                if token.kind is TokenKind.STRING:
                    quote = (
                        token.text[: token.text.index("$", 1) + 1] if token.text[0] == "$" else "'"
                    )
                    code = token.text.partition(quote)[2].removesuffix(quote)
                    words += texts_of(tokens_of(code, vendor))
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
        if (word == "DROP" and after in ("SCHEMA", "OWNED")) or word.startswith(ESCAPED_NAME):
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
