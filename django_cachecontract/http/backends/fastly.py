from __future__ import annotations

from ...conf import positive_number
from .calls import Reply, clean_word
from .json_api import JsonApiBackend


class Fastly(JsonApiBackend):
    """Purges by surrogate key. The token needs the ``purge_select`` scope.

    It isn't a soft purge, because an erased tenant's pages must not be served stale.
    """

    batch_size = 256
    tags_field, token_header = "surrogate_keys", "Fastly-Key"

    def __init__(
        self,
        *,
        service_id: str,
        token: str,
        api_url: str = "https://api.fastly.com",
        timeout: float = 5,
    ) -> None:
        path = f"/service/{clean_word('service_id', service_id)}/purge"
        super().__init__(api_url, path, token, timeout)

    def check(self, reply: Reply) -> None:
        if reply.status != 200:
            # Replies that aren't about the rate limit carry this header too.
            reset = reply.headers.get("Fastly-RateLimit-Reset") if reply.status == 429 else None
            why = reply.body[:200].decode(errors="replace")
            raise reply.failure("Fastly", why, positive_number(reset))
