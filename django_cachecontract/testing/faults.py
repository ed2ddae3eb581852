"""Makes the cache, or the loads behind it, fail for the length of a block."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import redis
from django.db import OperationalError

from ..backends.redis.breaker import Breaker
from ..backends.redis.client import redis_client
from ..freshness.database import Database, Sandbox
from ..reads.computed import ComputedSource
from ..reads.sources import RowSource, Source
from .assertions import capture_reads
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
            stack.enter_context(capture_reads())  # With a listener, each hit asks for its proof.
            for kind in (Database, Sandbox):
                stack.enter_context(mock.patch.object(kind, "prove", return_value=False))
        yield


def _close_breaker() -> None:
    """So that what follows needn't wait for its pause."""
    if current := redis_client():
        current.breaker.close()


@contextmanager
def failing_loader(*contracts: object, error: BaseException | None = None) -> Iterator[None]:
    """Loads for these contracts, or for all, raise ``error``: by default an OperationalError."""
    labels = {contract_of(target).label for target in contracts}

    def failing(load: Callable[..., Any]) -> Callable[..., Any]:
        def load_or_fail(source: Source, *args: Any, **kwargs: Any) -> Any:
            if not labels or source.plan.contract.label in labels:
                raise error or OperationalError("Raised by failing_loader().")
            return load(source, *args, **kwargs)

        return load_or_fail

    with ExitStack() as stack:
        for kind in (RowSource, ComputedSource):
            stack.enter_context(mock.patch.object(kind, "load", failing(kind.load)))
        yield
