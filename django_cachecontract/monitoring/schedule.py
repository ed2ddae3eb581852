"""Flushes between requests, when quiet and at exit, and checks health when Celery doesn't."""

from __future__ import annotations

import atexit
import logging
import threading
from functools import cache

from celery.signals import worker_process_shutdown
from django import db
from django.db.backends.signals import connection_created

from .. import clock
from ..conf import on_reset
from ..freshness.database import Database
from ..models.statistics import Monitor
from ..signals import idle
from . import health, history, periods, statistics, storage
from .quiet import WhenQuiet

logger = logging.getLogger("django_cachecontract")

FLUSH_INTERVAL = 5.0
#: Longer than the beat task's interval, so that where beat runs no request does this work.
CHECK_INTERVAL = 60.0
CHECK_PATIENCE = 0.1
EXIT_PATIENCE = 2.0
FAILURE_BACKOFF = 10

#: By the time that a test run exits, its settings point at the real database again.
_has_run_tests = False


class _Timetable:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.flush = clock.now() + FLUSH_INTERVAL
        self.check = self.flush
        self.when_quiet = WhenQuiet(statistics.flush, FLUSH_INTERVAL)


_timetable = cache(_Timetable)
on_reset(_timetable.cache_clear)


def connect() -> None:
    idle.connect(_when_idle)
    connection_created.connect(_is_test_run)
    atexit.register(_at_exit)
    worker_process_shutdown.connect(_at_exit)  # Celery's children leave without running atexit.


def _is_test_run(**kwargs: object) -> bool:
    global _has_run_tests
    _has_run_tests = _has_run_tests or not Database.deployment.keeps_statistics()
    return _has_run_tests


def _when_idle(**kwargs: object) -> None:
    due, now = _timetable(), clock.now()
    if _is_test_run():
        return
    due.when_quiet.postpone()
    if now < due.flush or storage.in_transaction():
        return
    if not due.lock.acquire(blocking=False):
        return
    try:
        due.flush = now + FLUSH_INTERVAL
        if not statistics.flush():
            # Nobody else can learn of an outage that this process is hiding.
            if any(counts["stale:error"] for counts in statistics.unflushed().values()):
                health.check(CHECK_PATIENCE)
            # A database that is slow to fail mustn't hold up one request after another.
            due.flush += FAILURE_BACKOFF * (clock.now() - now)
        elif now >= due.check:
            due.check = now + CHECK_INTERVAL / 4
            if _claim_check():
                health.check(CHECK_PATIENCE)
            else:
                history.keep_bounded(CHECK_PATIENCE)
    finally:
        due.lock.release()


def _claim_check() -> bool:
    """Whether a check is overdue. True for one process at a time."""
    now = periods.now()
    lately = (now - CHECK_INTERVAL, now + CHECK_INTERVAL)
    checked = storage.rows(Monitor).filter(checked__range=lately)
    try:
        with storage.bookkeeping():
            if checked.exists():
                return False
        with storage.locked(0) as monitor:
            if checked.exists():
                return False
            monitor.checked = now
            monitor.save(update_fields=["checked"])
    except db.Error:
        logger.debug("The health check is left to another process.", exc_info=True)
        return False
    return True


def _at_exit(**kwargs: object) -> None:
    if _is_test_run():
        return
    try:
        # A site of nothing but short commands has no idle moments in which to roll up.
        if statistics.unflushed() and statistics.flush(EXIT_PATIENCE):
            history.keep_bounded(CHECK_PATIENCE)
    except Exception:  # The program's own work is done, and must not seem to have failed.
        logger.debug("Statistics can't be stored at exit.", exc_info=True)
