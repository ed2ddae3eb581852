"""For the exceptions that a signal handler raises, which can come between any two lines."""

from __future__ import annotations

import signal
from collections.abc import Callable
from traceback import walk_tb
from typing import Any, TypeVar

Result = TypeVar("Result")


def is_interruption(error: BaseException) -> bool:
    """Whether the exception is meant to stop the application, so that we must not swallow it.

    Celery's soft time limit is an ordinary ``Exception``. What gives it away is that a signal
    handler raised it.
    """
    if not isinstance(error, Exception):
        return True
    handlers = {getattr(signal.getsignal(s), "__code__", None) for s in signal.valid_signals()}
    return any(frame.f_code in handlers for frame, _ in walk_tb(error.__traceback__))


def then_always(clean_up: Callable[[], object], work: Callable[..., Result], *args: Any) -> Result:
    """Like ``try`` and ``finally``, but one interruption can't skip ``clean_up``. It may repeat."""
    try:
        try:
            return work(*args)
        finally:
            clean_up()
    except BaseException:
        clean_up()
        raise
