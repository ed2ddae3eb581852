"""Runs a chore once a process has gone quiet, when no request will come to do it."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable

from django.db import connections

logger = logging.getLogger("django_cachecontract")


class WhenQuiet:
    """Calls ``chore`` on a thread of its own, once ``postpone()`` has stopped being called."""

    def __init__(self, chore: Callable[[], object], seconds: float) -> None:
        self._chore, self._seconds = chore, seconds
        self._due = 0.0
        self._waiting = threading.Lock()

    def postpone(self) -> None:
        self._due = time.monotonic() + self._seconds
        if self._waiting.acquire(blocking=False):
            try:
                threading.Thread(target=self._run, name="cachecontract", daemon=True).start()
            except RuntimeError:  # No thread can be started, so the next request does the chore.
                self._waiting.release()

    def _run(self) -> None:
        while (left := self._due - time.monotonic()) > 0:
            time.sleep(left)
        self._waiting.release()
        try:
            self._chore()
        except Exception:
            logger.debug("A quiet process's chore failed.", exc_info=True)
        finally:
            connections.close_all()  # This thread's own.
