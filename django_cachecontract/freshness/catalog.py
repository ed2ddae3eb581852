"""A process's copy of what a database says about itself: its identity, watches and switches.

A release that doesn't know a contract can't name what it depends on, so watches are listed in the
database. Writers use a copy of the list that is at most ``MAX_AGE`` old, and a contract caches only
once its watches have been listed for longer than that.
"""

from __future__ import annotations

import secrets
import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec
from django.db.models.functions import Now

from .. import clock
from ..backends.connection_state import ConnectionState, Sight
from ..compat.connections import running_tests
from ..models import ListedWatch, Log
from ..planning.dependency_keys import digest_of
from ..planning.watches import Watch, Watches, by_table
from .table_facts import TableFactsCache

MAX_AGE = 1.0
LISTING_DELAY = MAX_AGE + 0.05


class _Contents(NamedTuple):
    #: Cheap to read, and different whenever any of the rest is.
    summary: tuple[Any, ...] = ()
    identity: str | None = None
    writable: bool = False
    has_log: bool = False
    listed: frozenset[Watch] = frozenset()
    active: frozenset[Watch] = frozenset()
    switches: tuple[tuple[str, str, int], ...] = ()


class Catalog:
    def __init__(self) -> None:
        #: What goes before our tables' names. None until they are known to exist.
        self.prefix: str | None = None
        #: None where nothing may be cached: a replica, or a database that isn't migrated.
        self.identity: str | None = None
        self.own: frozenset[Watch] = frozenset()
        self.listed: frozenset[Watch] = frozenset()
        self.active: frozenset[Watch] = frozenset()
        #: This release's watches and the listed ones.
        self.watches: Watches = {}
        self.switches: dict[str, tuple[str, int]] = {}
        #: Rises whenever what was derived from the catalog must be derived again.
        self.revision = 0
        #: The copy reflects every commit before this time.
        self.checked = clock.NEVER
        #: The copy is known to be wrong unless it was checked at or after this time.
        self.changed = clock.NEVER
        #: A new connection may lead to another server.
        self.reconnected = False
        self.tables = TableFactsCache(on_change=self._tables_changed)
        self._contents = _Contents()
        self._is_listed = False
        self._relocate = False
        self._lock = threading.Lock()

    def is_current(self, max_age: float = MAX_AGE) -> bool:
        return self.checked >= self.changed and clock.now() - self.checked < max_age

    def expire(self, when: float) -> None:
        self.changed = max(self.changed, when)
        self.tables.expire()
        self.revision += 1

    def forget_tables(self) -> None:
        self.prefix, self.checked = None, clock.NEVER
        self.tables.forget()
        self.revision += 1

    def _tables_changed(self) -> None:
        self.revision += 1

    def add_own(self, watches: Iterable[Watch]) -> None:
        with self._lock:
            if not self.own.issuperset(watches):
                self.own = self.own.union(watches)
                self._combine()

    def _combine(self) -> None:
        self.watches = by_table(self.own | self.listed)
        self._is_listed = self._contents.has_log and self.own <= self.active

    def refresh(self, state: ConnectionState, max_age: float = MAX_AGE) -> None:
        if self.is_current(max_age) and not self.reconnected:
            return
        when = clock.now()
        if state.began and state.sight() is Sight.OLD:
            when = state.began.time
            if when < self.checked or (when == self.checked and not self.reconnected):
                return  # This snapshot knows nothing newer than the copy does.
        state.connection.ensure_connection()
        if is_behind := state.is_behind:
            when -= MAX_AGE  # Better than an expired copy, but never to be relied on.
        self.reconnected = False
        try:
            contents = self._read(state)
            self.tables.recheck(state)
        except Exception:
            self.checked = clock.NEVER
            self._relocate = True
            raise
        with self._lock:
            # Another thread may have brought a later copy.
            if when >= self.checked or (is_behind and not self.is_current()):
                self._adopt(contents)
                self.checked = when

    def _read(self, state: ConnectionState) -> _Contents:
        dialect, known = state.dialect, self._contents
        if self.prefix is None or self._relocate:
            self.prefix = dialect.locate(state.query) if state.supported else None
            self._relocate = False
        if (prefix := self.prefix) is None:
            return known._replace(summary=(), identity=None)
        # A test run has no other releases to wait for.
        old_enough = f"listed <= {dialect.seconds_ago(0 if running_tests() else LISTING_DELAY)}"
        [summary] = state.query(
            f"SELECT {dialect.identity_sql(prefix)}, "
            f"(SELECT nonce FROM {prefix}cachecontract_log), "
            f"(SELECT SUM(id) FROM {prefix}cachecontract_watch), "
            f"(SELECT COUNT(*) FROM {prefix}cachecontract_watch WHERE {old_enough}), "
            f"(SELECT SUM(revision) FROM {prefix}cachecontract_switch)"
        )
        server, may_lag, nonce = summary[:3]
        summary = (dialect.identity(server), *summary[1:])
        if summary == known.summary:
            return known
        rows = state.query(f"SELECT definition, {old_enough} FROM {prefix}cachecontract_watch")
        listing = {watch: active for text, active in rows if (watch := _decode(text))}
        switches = state.query(f"SELECT contract, mode, percent FROM {prefix}cachecontract_switch")
        dirty_reads = getattr(state.connection, "isolation_level", "") == "read uncommitted"
        usable = nonce and not may_lag and not dirty_reads
        return _Contents(
            summary=summary,
            identity=digest_of(summary[0], nonce).hex() if usable else None,
            writable=not may_lag,
            has_log=bool(nonce),
            listed=frozenset(listing),
            active=frozenset(watch for watch, active in listing.items() if active),
            switches=tuple(switches),
        )

    def _adopt(self, contents: _Contents) -> None:
        if contents.summary != self._contents.summary:
            self._contents = contents
            self.listed, self.active = contents.listed, contents.active
            self._combine()
            self.switches = {label: (mode, percent) for label, mode, percent in contents.switches}
            self.identity = contents.identity
            self.revision += 1

    @property
    def needs_listing(self) -> bool:
        """Whether the database lacks its log row, or some of this release's watches."""
        return not self._is_listed and self.prefix is not None and self._contents.writable

    def list_own(self, state: ConnectionState) -> bool:
        """List this release's watches, outside a transaction. Returns whether any was new."""
        alias = state.connection.alias
        with state.untracked():
            if not self._contents.has_log:
                start = secrets.randbits(40)
                log = Log(nonce=secrets.token_hex(16), last_batch=start, pruned_through=start)
                Log.objects.using(alias).bulk_create([log], ignore_conflicts=True)
            listing = ListedWatch.objects.using(alias)
            new = [
                ListedWatch(digest=watch.id, definition=msgspec.json.encode(watch).decode())
                for watch in sorted(self.own - self.listed, key=lambda watch: watch.id)
            ]
            listing.bulk_create(new, ignore_conflicts=True)
            # Stamped only once committed, so that the delay can't start before others see the row.
            unstamped = listing.filter(listed=None)
            stamped = unstamped.exists() and unstamped.update(listed=Now())
        if new or stamped or not self._contents.has_log:
            self.refresh(state, max_age=0)
        return bool(new)


def _decode(definition: str) -> Watch | None:
    try:
        return msgspec.json.decode(definition, type=Watch)
    except msgspec.DecodeError:
        return None  # It counts as unlisted, so no contract caches on the strength of it.
