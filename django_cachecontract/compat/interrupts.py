"""Tells the application's own interruptions from our failures."""

from __future__ import annotations

import signal
from traceback import walk_tb


def is_interruption(error: BaseException) -> bool:
    """Whether the exception is meant to stop the application, so that we must not swallow it.

    Celery's soft time limit is an ordinary ``Exception``. What gives it away is that a signal
    handler raised it.
    """
    if not isinstance(error, Exception):
        return True
    handlers = {getattr(signal.getsignal(s), "__code__", None) for s in signal.valid_signals()}
    return any(frame.f_code in handlers for frame, _ in walk_tb(error.__traceback__))
