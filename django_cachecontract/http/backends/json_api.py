"""What the CDNs that purge through a JSON API have in common."""

from __future__ import annotations

import json
from abc import abstractmethod
from collections.abc import Sequence
from urllib.request import Request

from .base import Backend
from .calls import Reply, clean_timeout, clean_url, clean_word, send


class JsonApiBackend(Backend):
    """Posts ``{tags_field: [...]}`` with a token."""

    tags_field: str
    #: The header that carries the token, and what comes before the token in it.
    token_header: str
    token_prefix = ""

    def __init__(self, api_url: str, path: str, token: str, timeout: float) -> None:
        self.url = clean_url("api_url", api_url) + path
        self.timeout = clean_timeout(timeout)
        self._token = clean_word("token", token)

    def purge(self, tags: Sequence[str]) -> None:
        body = json.dumps({self.tags_field: list(tags)}).encode()
        headers = dict.fromkeys(["Content-Type", "Accept"], "application/json")
        headers[self.token_header] = self.token_prefix + self._token
        self.check(send(Request(self.url, body, headers), self.timeout))

    @abstractmethod
    def check(self, reply: Reply) -> None:
        """Raise ``PurgeFailed`` unless the reply says that the tags were purged."""
