"""Makes the cache, or the loads behind it, fail for the length of a block."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import redis
from django.db import OperationalError

from ..backends.redis.breaker import Breaker
from ..backends.redis.client import redis_client
from ..reads.batch import BatchRead
from ..reads.scoped_cache import ScopedCache
from .targets import contract_of


@contextmanager
def failing_cache(*, redis_only: bool = False) -> Iterator[None]:
    """Redis refuses every call and process memory can't be trusted, so reads load every time.

    With ``redis_only``, process memory goes on serving, as it does through a real outage.
    """
    call = Breaker.call

    def refuse(*args: object) -> None:
        raise redis.ConnectionError("Refused by failing_cache().")

    with ExitStack() as stack:
        stack.callback(_close_breaker)
        stack.enter_context(mock.patch.object(Breaker, "call", lambda self, *_: call(self, refuse)))
        if not redis_only:
            stack.enter_context(mock.patch.object(ScopedCache, "get_ready", return_value=False))
            stack.enter_context(mock.patch.object(BatchRead, "prove", return_value=False))
        yield


def _close_breaker() -> None:
    """So that what follows needn't wait for its pause."""
    if current := redis_client():
        current.breaker.close()


@contextmanager
def failing_loader(*contracts: object, error: BaseException | None = None) -> Iterator[None]:
    """Loads for these contracts, or for all, raise ``error``: by default an OperationalError."""
    labels = {contract_of(target).label for target in contracts}

    ask_source = BatchRead.ask_source

    def ask_or_fail(batch: BatchRead, keys: Any) -> Any:
        if not labels or any(contract.label in labels for contract in batch.bound.contracts):
            raise error or OperationalError("Raised by failing_loader().")
        return ask_source(batch, keys)

    with mock.patch.object(BatchRead, "ask_source", ask_or_fail):
        yield
