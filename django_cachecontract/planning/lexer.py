"""Splits SQL into tokens as each database does, in linear time.

sqlglot does the work. sqlparse, which Django installs, has one set of rules for all databases: it
takes ``'\\'; DELETE ...`` for a string, and ends a nested comment too early.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple


class TokenKind(Enum):
    WORD = auto()
    QUOTED_NAME = auto()
    STRING = auto()
    SYMBOL = auto()


class Token(NamedTuple):
    kind: TokenKind
    #: A word in upper case. Anything else as it is written, so that it can't equal a keyword.
    text: str
    start: int
    end: int
    #: How many brackets are around it. A bracket itself counts as outside.
    depth: int

    @property
    def name(self) -> str:
        """What a word or a quoted name names, in lower case. Empty for other tokens."""
        if self.kind is TokenKind.QUOTED_NAME:
            return self.text[1:-1].lower()
        return self.text.lower() if self.kind is TokenKind.WORD else ""


class Reading(NamedTuple):
    tokens: list[Token]
    has_comments: bool


_VALUE = r"(?:%s(?:::\w+)?|NULL|DEFAULT)"
_CAST = rf"(?:{_VALUE}|CAST\(%s AS \w+\)|\(CAST\(%s AS \w+\)\))"
#: What makes the ORM's statements long: further rows of VALUES, further parameters in a list, and
#: the cases of bulk_update(). These say nothing, so they are blanked out and yield no tokens.
_REPETITION = re.compile(
    rf"(?<=\))(?:, \({_VALUE}(?:, {_VALUE})*+\))++|(?<=%s)(?:, %s)++"
    rf"""|(?: WHEN \((?:"\w+"\."\w+"|`\w+`\.`\w+`) = %s\) THEN {_CAST})++"""
)
_SHORT = 500
#: PostgreSQL's names with Unicode escapes, which may spell any table or column.
ESCAPED_NAME = ('U&"', 'u&"')
#: MySQL and MariaDB run what is in these comments.
_EXECUTABLE_COMMENT = re.compile(r"/\*M?!\d*")


def readings(sql: str, vendor: str) -> list[Reading]:
    """The ways in which the database may read this: none if a quote or a comment never ends.

    There may be two on MySQL, where a session chooses whether a backslash escapes a quote.
    """
    if len(sql) > _SHORT:
        sql = _REPETITION.sub(_blank, sql)
    rules = [vendor if vendor in ("mysql", "sqlite") else "postgresql"]
    if vendor == "mysql":
        sql = _EXECUTABLE_COMMENT.sub(_blank, sql)
        if "\\'" in sql or '\\"' in sql:
            rules.append("mysql without escapes")
    found = [reading for name in rules if (reading := _read(sql, name))]
    return found[:1] if found[1:] == found[:1] else found


def tokens_of(sql: str, vendor: str) -> list[Token]:
    """The tokens of the likeliest reading."""
    return next((reading.tokens for reading in readings(sql, vendor)), [])


def texts_of(tokens: list[Token]) -> list[str]:
    return [token.text for token in tokens]


def split_at(tokens: list[Token], separator: str, depth: int = 0) -> list[list[Token]]:
    parts: list[list[Token]] = [[]]
    for token in tokens:
        if token.text == separator and token.depth == depth:
            parts.append([])
        else:
            parts[-1].append(token)
    return parts


def paths(tokens: list[Token]) -> Iterator[tuple[str, list[str]]]:
    """Each name, as its dotted parts, with the text of the token before it."""
    before = ""
    parts: list[str] = []
    previous = ""
    for token in tokens:
        if parts and token.text != "." and not (previous == "." and token.name):
            yield before, parts
            parts = []
        if token.name:
            before = before if parts else previous
            parts.append(token.name)
        previous = token.text
    if parts:
        yield before, parts


def _blank(match: re.Match[str]) -> str:
    return " " * (match.end() - match.start())


def _read(sql: str, rules: str) -> Reading | None:
    from sqlglot.errors import TokenError

    try:
        found = _tokenizers()[rules]().tokenize(sql)
    except TokenError:
        return None
    tokens, depth, done, has_comments = [], 0, 0, False
    for each in found:
        start, end = each.start, each.end + 1
        text = sql[start:end]
        has_comments = has_comments or bool(sql[done:start].strip())
        kind, done = _kind(text), end
        depth -= text in (")", "]")
        tokens.append(
            Token(kind, text.upper() if kind is TokenKind.WORD else text, start, end, depth)
        )
        depth += text in ("(", "[")
    return Reading(tokens, has_comments or bool(sql[done:].strip()))


def _kind(text: str) -> TokenKind:
    if len(text) > 1:
        if text[-1] == "'" or text[0] == text[-1] == "$":
            return TokenKind.STRING
        if text[-1] in '"`]':
            return TokenKind.QUOTED_NAME
    return TokenKind.WORD if text[:1].isalnum() or text[:1] == "_" else TokenKind.SYMBOL


@cache
def _tokenizers() -> dict[str, Any]:
    """Imported on first use, which takes a tenth of a second that most commands can do without."""
    from sqlglot.dialects.mysql import MySQL
    from sqlglot.dialects.postgres import Postgres
    from sqlglot.dialects.sqlite import SQLite

    def plain(dialect: Any, **rules: object) -> Any:
        # Without keywords or commands, it joins no words and skips no statement's text.
        return type("Tokenizer", (dialect.Tokenizer,), {"KEYWORDS": {}, "COMMANDS": set(), **rules})

    return {
        "postgresql": plain(Postgres),
        "sqlite": plain(SQLite),
        "mysql": plain(MySQL),
        "mysql without escapes": plain(MySQL, STRING_ESCAPES=["'", '"']),
    }
