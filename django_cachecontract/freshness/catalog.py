"""A process's copy of what a database says about itself: its identity, watches and switches.

``listing`` explains the watches, and why the copy may be at most ``MAX_AGE`` old.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from django import db

from .. import clock
from ..backends.connection_state import ConnectionState
from ..backends.search_path import SearchPath
from ..backends.transaction import Sight
from ..outbox import log
from ..planning.dependency_keys import digest_of
from ..planning.watches import Watch, Watches, by_table
from . import listing
from .listing import LISTING_DELAY, MAX_AGE
from .table_facts import TableFactsCache


class _Contents(NamedTuple):
    #: Cheap to read, and different whenever any of the rest is.
    summary: tuple[Any, ...] = ()
    identity: str | None = None
    writable: bool = False
    has_log: bool = False
    listed: frozenset[Watch] = frozenset()
    #: Those of them whose delay has started, those whose delay is over, and those due for renewal.
    timed: frozenset[Watch] = frozenset()
    active: frozenset[Watch] = frozenset()
    ageing: frozenset[Watch] = frozenset()
    round_is_due: bool = False
    switches: tuple[tuple[str, str, int], ...] = ()


class Catalog:
    def __init__(
        self,
        listing_delay: Callable[[], float] = lambda: LISTING_DELAY,
        on_schema_change: Callable[[], None] = lambda: None,
    ) -> None:
        #: What goes before our tables' names. None until they are known to exist.
        self.prefix: str | None = None
        #: False for a role without rights on our tables. It knows only its own release's watches.
        self.is_readable = True
        #: None where nothing may be cached: a replica, or a database that isn't migrated.
        self.identity: str | None = None
        self.own: frozenset[Watch] = frozenset()
        self.listed: frozenset[Watch] = frozenset()
        self.active: frozenset[Watch] = frozenset()
        #: When this copy last gained an active watch, other than on being first read.
        self.active_since = clock.NEVER
        #: This release's watches and the listed ones.
        self.watches: Watches = {}
        self.to_renew: frozenset[Watch] = frozenset()
        self.round_is_due = False
        self.switches: dict[str, tuple[str, int]] = {}
        #: Rises whenever what was derived from the catalog must be derived again.
        self.revision = 0
        #: The copy reflects every commit before this time.
        self.checked = clock.NEVER
        #: The copy is known to be wrong unless it was checked at or after this time.
        self.changed = clock.NEVER
        #: As ``checked``, but a later failure to read the database doesn't set it back.
        self._last_read = clock.NEVER
        #: A new connection may lead to another server, or to a database that was made anew.
        self.reconnected = False
        self.tables = TableFactsCache(on_change=self._tables_changed)
        self.listing_delay = listing_delay
        self._on_schema_change = on_schema_change
        self._contents = _Contents()
        self._is_listed = False
        self._relocate = False
        self._usual_path: object = None
        # Reentrant, because on Python 3.14 a signal handler can leave it held by its own thread.
        self._lock = threading.RLock()

    def is_current(self, max_age: float = MAX_AGE) -> bool:
        return self.checked >= self.changed and clock.now() - self.checked < max_age

    @property
    def lacks_announced_change(self) -> bool:
        """Whether this process has heard of a switch, say, and hasn't been able to read it."""
        return self._last_read < self.changed

    def expire(self, when: float) -> None:
        self.changed = max(self.changed, when)
        self.tables.expire()
        self.revision += 1

    def discard(self) -> None:
        """Have the next refresh ask the database, even from an old snapshot."""
        self.checked = self.changed = clock.NEVER

    def forget_tables(self) -> None:
        self.prefix, self.checked = None, clock.NEVER
        self.tables.forget()

    def _tables_changed(self, is_news: bool) -> None:
        self.revision += 1
        if is_news:
            self._on_schema_change()

    def add_own(self, watches: Collection[Watch]) -> None:
        with self._lock:
            if not self.own.issuperset(watches):
                self._combine(self.own.union(watches), self._contents)

    def _combine(self, own: frozenset[Watch], contents: _Contents) -> None:
        # Keeping the same object, where nothing is new, keeps what writers have worked out from it.
        if own | contents.listed != self.own | self.listed:
            self.watches = by_table(own | contents.listed)
        if self._contents.has_log and not contents.active <= self.active:
            self.active_since = clock.now()
        self.listed, self.active = contents.listed, contents.active
        self._is_listed = contents.has_log and own <= contents.active
        self.to_renew = own & contents.ageing if contents.writable else frozenset()
        self.round_is_due = contents.writable and contents.round_is_due
        self.own = own

    def refresh(self, state: ConnectionState, max_age: float = MAX_AGE) -> None:
        if self.is_current(max_age) and not self.reconnected:
            return
        if state.has_locked_tables:
            return  # MySQL then refuses every table but those.
        when = clock.now()
        if state.began and state.sight() is Sight.OLD:
            when = state.began.time
            if when < self.checked or (when == self.checked and not self.reconnected):
                return  # This snapshot knows nothing newer than the copy does.
        state.connection.ensure_connection()
        if is_behind := state.is_behind:
            when -= MAX_AGE  # Better than an expired copy, but never to be relied on.
        self._relocate |= self.reconnected
        self.reconnected = False
        try:
            contents = self._read(state)
            self.tables.recheck(state)
        except BaseException:
            self.checked, self._relocate = clock.NEVER, True
            raise
        with self._lock:
            # Another thread may have brought a later copy.
            if when >= self.checked or (is_behind and not self.is_current()):
                self._adopt(contents)
                self.checked = self._last_read = when

    def _locate(self, state: ConnectionState) -> None:
        found = state.dialect.locate(state.query) if state.supported else None
        if found and not found.is_readable and not _may_have_our_tables(state):
            found = None
        self.prefix = found.prefix if found else None
        self.is_readable = found.is_readable if found else True
        log.use_horizon(state, bool(found and found.has_horizon))
        self._relocate = not self.is_readable

    def _read(self, state: ConnectionState) -> _Contents:
        dialect, known = state.dialect, self._contents
        if self.prefix is None or self._relocate:
            self._locate(state)
        if (prefix := self.prefix) is None or not self.is_readable:
            return known._replace(summary=(), identity=None, writable=False)
        watches = f"{prefix}cachecontract_watch"
        ages = [
            f"listed <= {dialect.seconds_ago(seconds)}"
            for seconds in (self.listing_delay(), listing.RENEW_AFTER, listing.ROUND)
        ]
        ages = ["listed IS NOT NULL", *ages]
        sums = ", ".join(f"SUM(CASE WHEN {age} THEN id END) AS a{i}" for i, age in enumerate(ages))
        [(path, server, may_lag, nonce, *rest)] = state.query(
            f"SELECT {dialect.path_sql}, {dialect.identity_sql(prefix)}, "
            f"(SELECT nonce FROM {prefix}cachecontract_log), "
            f"(SELECT SUM(revision) FROM {prefix}cachecontract_switch), sums.* "
            f"FROM (SELECT SUM(id) AS ids, {sums} FROM {watches}) sums"
        )
        self._check_path(state, path)
        summary = (dialect.identity(server), may_lag, nonce, *rest)
        if summary == known.summary:
            return known
        rows = state.query(f"SELECT digest, definition, {', '.join(ages)} FROM {watches}")
        found = {watch: ages for _, text, *ages in rows if (watch := listing.decode(text))}
        timed, active, ageing = (frozenset(w for w in found if found[w][i]) for i in range(3))
        is_overdue = {row[0]: row[-1] for row in rows}
        switches = state.query(f"SELECT contract, mode, percent FROM {prefix}cachecontract_switch")
        dirty_reads = getattr(state.connection, "isolation_level", "") == "read uncommitted"
        usable = nonce and not may_lag and not dirty_reads
        return _Contents(
            summary=summary,
            identity=digest_of(summary[0], nonce).hex() if usable else None,
            writable=not may_lag,
            has_log=bool(nonce),
            listed=frozenset(found),
            timed=timed,
            active=active,
            ageing=ageing,
            round_is_due=bool(is_overdue.get(listing.LAST_ROUND, any(is_overdue.values()))),
            switches=tuple(switches),
        )

    def _check_path(self, state: ConnectionState, path: object) -> None:
        """Stop caching if the connection has left its schema without our seeing a statement."""
        if path != self._usual_path and state.schema == "":
            if state.dialect.has_left_its_schema(state.connection, state.query):
                SearchPath.of(state.connection).give_up("it was changed past Django's cursor")
                self.revision += 1
            else:
                self._usual_path = path

    def _adopt(self, contents: _Contents) -> None:
        if contents.summary != self._contents.summary:
            self._combine(self.own, contents)
            self.switches = {label: (mode, percent) for label, mode, percent in contents.switches}
            if contents.identity != self.identity:
                self.tables.forget()
            self.identity = contents.identity
            self.revision += 1
            self._contents = contents  # Last, so that an interruption leaves it all to do again.

    @property
    def needs_listing(self) -> bool:
        """Whether the database lacks its log row, or some of this release's watches."""
        return not self._is_listed and self.prefix is not None and self._contents.writable

    def list_own(self, state: ConnectionState) -> None:
        """List this release's watches, outside a transaction."""
        contents = self._contents
        untimed = self.own - contents.timed
        if contents.has_log and not untimed:
            return
        with state.untracked():
            if not contents.has_log:
                listing.start_log(state)
            listing.add(state, untimed - contents.listed)
            listing.activate(state, untimed)
        self.refresh(state, max_age=0)


def _may_have_our_tables(state: ConnectionState) -> bool:
    return bool(db.router.allow_migrate(state.connection.alias, "cachecontract"))
