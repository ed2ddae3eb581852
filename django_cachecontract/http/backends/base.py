from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence


class PurgeFailed(Exception):
    """The message is shown in the admin. ``retry_after`` is in seconds."""

    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Backend(ABC):
    """Its constructor takes ``CACHECONTRACT["EDGE"]["OPTIONS"]`` as keyword arguments."""

    #: The most tags that one call of ``purge()`` may be given.
    batch_size = 100
    #: The response header that the cache reads tags from.
    tag_header = "Surrogate-Key"
    #: If it doesn't, pages that vary by more than their encoding stay private.
    honours_vary = True

    @abstractmethod
    def purge(self, tags: Sequence[str]) -> None:
        """Remove every page that has one of these tags, or raise. It may be asked twice."""
