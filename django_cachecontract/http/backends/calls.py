"""The HTTP calls that backends make, and the options that they share."""

from __future__ import annotations

import re
import time
from email.message import Message
from http.client import HTTPException
from typing import Any, NamedTuple
from urllib.parse import urlsplit
from urllib.request import HTTPErrorProcessor, ProxyHandler, Request, build_opener

from django.utils.http import parse_http_date_safe

from ...conf import positive_number
from .base import PurgeFailed

MAX_REPLY_BYTES = 2**20


class Reply(NamedTuple):
    status: int
    headers: Message
    body: bytes

    def failure(self, who: str, why: object = "", until: float | None = None) -> PurgeFailed:
        """``until`` is a Unix time to wait for, if Retry-After doesn't say."""
        asked = self.headers.get("Retry-After", "")
        wait = positive_number(asked) or (parse_http_date_safe(asked) or until or 0) - time.time()
        return PurgeFailed(f"{who} answered {self.status}. {why}".strip(), max(0, wait))


class _AnyStatus(HTTPErrorProcessor):
    """Follows no redirect, which would take the token along and could pass for success."""

    def http_response(self, request: Request, response: Any) -> Any:
        return response

    https_response = http_response


def send(request: Request, timeout: float, *, direct: bool = False) -> Reply:
    opener = build_opener(_AnyStatus, ProxyHandler({} if direct else None))
    try:
        with opener.open(request, timeout=timeout) as response:
            return Reply(response.status, response.headers, response.read(MAX_REPLY_BYTES))
    except (OSError, HTTPException) as error:
        raise PurgeFailed(f"{urlsplit(request.full_url).netloc} didn't answer: {error}") from error


def clean_url(name: str, value: object) -> str:
    url = urlsplit(str(value).strip())
    if url.scheme not in ("http", "https") or not url.hostname or url.username or url.port == 0:
        raise ValueError(f"{name} must be an http:// or https:// address with no user name")
    return url.geturl().rstrip("/")


def clean_word(name: str, value: object) -> str:
    word = str(value or "").strip()
    if not re.fullmatch(r"[\w-][\w.~+=-]*", word, re.ASCII):
        raise ValueError(f"{name} is empty, or has a character that it can't have")
    return word


def clean_timeout(value: object) -> float:
    if not (seconds := positive_number(value)):
        raise ValueError("timeout must be a positive number of seconds")
    return seconds
