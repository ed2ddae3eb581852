"""``CACHECONTRACT["EDGE"]``."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from django.utils.module_loading import import_string

from ..conf import config, on_reset, positive_number, suggest
from ..contracts.contract import as_tuple
from ..exceptions import InvalidContract
from .backends import Backend

#: A header's or a cookie's name (RFC 9110, 5.6.2).
TOKEN = re.compile(r"[!#$%&'+.^_`|~0-9A-Za-z-]+")
MIN_TAG_BYTES, MAX_TAG_BYTES = 64, 16_000
_KEYS = [
    "BACKEND", "OPTIONS", "TAG_HEADER", "MAX_TAG_BYTES", "PURGE_AGAIN_AFTER", "HARMLESS_COOKIES",
    "CREDENTIAL_HEADERS",
]  # fmt: skip
_CREDENTIAL_HEADERS = ("Authorization", "Proxy-Authorization", "X-Api-Key")


@dataclass(frozen=True, kw_only=True)
class Edge:
    backend: Backend | None
    tag_header: str
    tag_separator: str
    max_tag_bytes: int
    purge_again_after: float
    harmless_cookies: tuple[str, ...]
    credential_headers: tuple[str, ...]


@cache
def edge() -> Edge:
    given = config().EDGE
    for key in given:
        if key not in _KEYS:
            message = f"CACHECONTRACT['EDGE'] has an unknown key {key!r}."
            raise InvalidContract("E040", message, suggest(key, _KEYS))
    backend = _backend(given)
    tag_header = given.get("TAG_HEADER", (backend or Backend).tag_header)
    if not (isinstance(tag_header, str) and TOKEN.fullmatch(tag_header)):
        raise _wrong("TAG_HEADER", "a header's name")
    size = positive_number(given.get("MAX_TAG_BYTES", 2048))
    if not (size and MIN_TAG_BYTES <= size <= MAX_TAG_BYTES):
        raise _wrong("MAX_TAG_BYTES", f"a number from {MIN_TAG_BYTES} to {MAX_TAG_BYTES}")
    if not (again := positive_number(given.get("PURGE_AGAIN_AFTER", 10))):
        raise _wrong("PURGE_AGAIN_AFTER", "a positive number of seconds")
    return Edge(
        backend=backend,
        tag_header=tag_header,
        tag_separator="," if tag_header.lower().endswith("cache-tag") else " ",
        max_tag_bytes=int(size),
        purge_again_after=again,
        harmless_cookies=_names("HARMLESS_COOKIES"),
        credential_headers=(*_CREDENTIAL_HEADERS, *_names("CREDENTIAL_HEADERS")),
    )


on_reset(edge.cache_clear)


def _wrong(key: str, expected: str) -> InvalidContract:
    message = f"CACHECONTRACT['EDGE'][{key!r}] is {config().EDGE[key]!r}."
    return InvalidContract("E041", message, f"Give {expected}.")


def _names(key: str) -> tuple[str, ...]:
    given = config().EDGE.get(key)
    names = tuple(given) if isinstance(given, set | frozenset) else as_tuple(given)
    if not all(isinstance(name, str) and TOKEN.fullmatch(name) for name in names):
        raise _wrong(key, "a list of names")
    return names


def _backend(given: Mapping[str, Any]) -> Backend | None:
    kind, options = given.get("BACKEND"), given.get("OPTIONS", {})
    if not kind:
        return None
    expected = "the dotted path of a class such as django_cachecontract.http.backends.Varnish"
    try:
        kind = import_string(kind) if isinstance(kind, str) else kind
    except ImportError as error:
        raise _wrong("BACKEND", expected) from error
    if not (isinstance(kind, type) and issubclass(kind, Backend)):
        raise _wrong("BACKEND", expected)
    try:
        return kind(**{str(name).lower(): value for name, value in dict(options).items()})
    except (TypeError, ValueError) as error:
        # The options hold secrets, so the message doesn't repeat them.
        message = f"CACHECONTRACT['EDGE']['OPTIONS'] don't suit {kind.__name__}: {error}."
        raise InvalidContract("E042", message, "Give a dict of that class's arguments.") from None
