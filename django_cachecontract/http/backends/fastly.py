from __future__ import annotations

import json
from collections.abc import Sequence
from urllib.request import Request

from ...conf import positive_number
from .base import Backend
from .calls import clean_timeout, clean_url, clean_word, send


class Fastly(Backend):
    """Purges by surrogate key. The token needs the ``purge_select`` scope."""

    batch_size = 256

    def __init__(
        self,
        *,
        service_id: str,
        token: str,
        api_url: str = "https://api.fastly.com",
        timeout: float = 5,
    ) -> None:
        service = clean_word("service_id", service_id)
        self.url = f"{clean_url('api_url', api_url)}/service/{service}/purge"
        self.timeout = clean_timeout(timeout)
        self._token = clean_word("token", token)

    def purge(self, tags: Sequence[str]) -> None:
        # Not a soft purge: an erased tenant's pages must not be served stale.
        body = json.dumps({"surrogate_keys": list(tags)}).encode()
        headers = {
            "Fastly-Key": self._token,
            "Content-Type": "application/json",
            "Accept": "application/json",
        }
        reply = send(Request(self.url, body, headers), self.timeout)
        if reply.status != 200:
            # Other replies carry this header too.
            reset = reply.headers.get("Fastly-RateLimit-Reset") if reply.status == 429 else None
            why = reply.body[:200].decode(errors="replace")
            raise reply.failure("Fastly", why, positive_number(reset))
