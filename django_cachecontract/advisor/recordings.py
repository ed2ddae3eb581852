"""Starts a recording, has each process take part in it, and gathers what they saw.

Nothing tells a process that a recording has begun, since a project may have no Redis and no
contract. So every few seconds, a process that uses the database asks once a response has gone.
"""

from __future__ import annotations

import logging
import secrets
import threading
from functools import cache

import msgspec
from django import db
from django.db import connections

from .. import clock
from ..conf import on_reset
from ..freshness.database import Database
from ..models.recordings import Recording, RecordingPart
from ..monitoring import periods, storage
from ..monitoring.quiet import WhenQuiet
from .observer import TrafficObserver
from .traffic import Traffic

logger = logging.getLogger("django_cachecontract")

MAX_SECONDS = 3_600
ASK_INTERVAL = 5.0
#: A process stores its part when it has been idle this long, and at this interval until then.
QUIET_SECONDS, STORE_INTERVAL = 1.0, 30.0
#: After the end, the time that processes are given to store their parts.
GRACE = 2 * QUIET_SECONDS
#: A role may have no right to our tables, and shouldn't fill the database's log with that.
INTERVAL_AFTER_FAILURE = 600.0
_PATIENCE = 0.5


def start(seconds: float) -> Recording:
    """It takes the place of the last recording."""
    if not 0 < seconds <= MAX_SECONDS:
        raise ValueError(f"A recording lasts from 1 to {MAX_SECONDS:,} seconds, not {seconds:g}.")
    now = periods.now()
    with storage.writing(5):
        recording = storage.rows(Recording).create(start=now, end=now + seconds)
        storage.rows(Recording).filter(pk__lt=recording.pk).delete()
        storage.rows(RecordingPart).filter(recording__lt=recording.pk).delete()
    return recording


def latest() -> Recording | None:
    with storage.bookkeeping():
        return storage.rows(Recording).order_by("pk").last()


def traffic_of(recording: Recording) -> list[Traffic]:
    """One for each process that has reported."""
    with storage.bookkeeping():
        parts = storage.rows(RecordingPart).filter(recording=recording.pk)
        texts = list(parts.values_list("traffic", flat=True))
    return [msgspec.json.decode(text, type=Traffic) for text in texts]


class _Participant:
    """This process."""

    def __init__(self) -> None:
        self.id = secrets.randbits(62)
        self.observer: TrafficObserver | None = None
        self.ask_at = self.store_at = clock.NEVER
        self.has_connected = False
        self.when_quiet = WhenQuiet(self.store_when_quiet, QUIET_SECONDS)
        self.lock = threading.Lock()

    def ask(self) -> None:
        self.ask_at, self.has_connected = clock.now() + ASK_INTERVAL, False
        found = latest()
        if self.observer and (found is None or found.pk != self.observer.recording):
            self.leave()
        if found and not self.observer and periods.now() < found.end:
            self.observer = TrafficObserver(found.pk, found.start, found.end)
            self.observer.begin()
            self.store_at = clock.now() + ASK_INTERVAL

    def store(self) -> None:
        if observer := self.observer:
            self.store_at, is_over = clock.now() + STORE_INTERVAL, periods.now() > observer.end
            part = RecordingPart(self.id, observer.recording, observer.as_json())
            with storage.writing(_PATIENCE):
                part.save(using=storage.alias())
            if is_over:
                self.leave()

    def store_when_quiet(self) -> None:
        with self.lock:
            self.store()

    def leave(self) -> None:
        if self.observer:
            self.observer.stop()
        self.observer = None


_participant = cache(_Participant)


@on_reset
def _forget() -> None:
    """A forked child must not report its parent's traffic again."""
    _participant().leave()
    _participant.cache_clear()


def note_connection(**kwargs: object) -> None:
    _participant().has_connected = True


def take_part(**kwargs: object) -> None:
    """Runs after each request and task."""
    me, now = _participant(), clock.now()
    if observer := me.observer:
        me.when_quiet.postpone()
    must_store = observer and (now >= me.store_at or periods.now() > observer.end)
    if not (must_store or now >= me.ask_at):
        return
    if not Database.deployment.keeps_statistics() or storage.in_transaction():
        return
    opened = [each for each in connections.all(initialized_only=True) if each.connection]
    if not (must_store or me.has_connected or opened) or not me.lock.acquire(blocking=False):
        return
    try:
        if must_store:
            me.store()
        me.ask()
    except db.Error:
        logger.debug("The advisor's recording can't be reached.", exc_info=True)
        if not observer:
            me.ask_at = now + INTERVAL_AFTER_FAILURE
    finally:
        me.lock.release()
        if (connection := connections[storage.alias()]) not in opened:
            connection.close()  # Django had already tidied up after the request.
            me.has_connected = False
