"""Stops calling a Redis that has failed, so that one timeout is all that an outage costs."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from traceback import walk_tb
from typing import Any, TypeVar

from ... import clock, tallies
from ...compat.interrupts import is_interruption

logger = logging.getLogger("django_cachecontract")
Result = TypeVar("Result")

FIRST_PAUSE, LONGEST_PAUSE = 0.5, 4.0


class RedisUnavailable(Exception):
    """Redis failed, or the breaker is open. The application never sees this raised."""

    #: After ``RedisClient.run_once()``: whether the script was sent and no answer came.
    may_have_run = False


def _interruption_behind(error: BaseException) -> BaseException | None:
    """redis-py turns some exceptions into its own, such as an alarm's ``TimeoutError``."""
    while not is_interruption(error):
        frames = {frame for frame, _ in walk_tb(error.__traceback__)}
        inner = error.__cause__ or error.__context__
        # One that was caught outside this call is only what the caller is busy handling.
        if not (inner and inner.__traceback__ and inner.__traceback__.tb_frame in frames):
            return None
        error = inner
    return error


class Breaker:
    """Opens at the first failure. After a pause, it lets one call through as a probe."""

    def __init__(self, check_health: Callable[[], object]) -> None:
        self.is_open = False
        self._check_health = check_health
        self._pause = FIRST_PAUSE
        self._retry_at = clock.NEVER
        # Reentrant, because on Python 3.14 a signal handler can leave it held by its own thread.
        self._lock = threading.RLock()

    @property
    def would_allow(self) -> bool:
        return not self.is_open or clock.now() >= self._retry_at

    def call(self, function: Callable[..., Result], *args: Any) -> Result:
        probing = self.is_open
        if probing:
            with self._lock:
                if not self.would_allow:
                    raise RedisUnavailable("the breaker is open")
                self._pause = min(2 * self._pause, LONGEST_PAUSE)
                self._retry_at = clock.now() + self._pause
        try:
            if probing:
                self._check_health()
            result = function(*args)
        except Exception as error:  # Not only redis-py's: a credential provider may raise anything.
            if interruption := _interruption_behind(error):
                raise interruption  # noqa: B904 (it keeps its own cause)
            self.trip(error)
            raise RedisUnavailable(type(error).__name__) from error
        if probing and self.is_open:
            self.close()
            logger.warning("Redis is back: the breaker closed.")
        return result

    def close(self) -> None:
        """For a caller who knows that Redis is well."""
        self.is_open = False

    def trip(self, error: Exception) -> None:
        tallies.project.events["redis_error"] += 1
        with self._lock:
            if not self.is_open:
                self.is_open, self._pause = True, FIRST_PAUSE
                tallies.project.events["breaker_opened"] += 1
                message = "Redis failed, so the breaker opened. Following the outbox. %s: %s"
                logger.warning(message, type(error).__name__, error)
            self._retry_at = clock.now() + self._pause
