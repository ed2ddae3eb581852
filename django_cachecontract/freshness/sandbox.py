"""Caching while Django's tests run. ``install()`` is the one place where test mode comes in.

It replaces ``Database.deployment``. Background work asks that whether it is under test, and the
read path sees only a ``Database`` that ``is_private``.
"""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress

from django import db

from .. import clock
from ..backends.connection_state import ConnectionState
from ..compat.connections import in_own_atomic, running_tests, test_case_block
from ..conf import on_reset
from ..context import next_sequence
from ..outbox import log
from ..planning.dependency_keys import EVERYTHING
from ..planning.watches import Watch
from .database import Database, Deployment, deployed
from .follower import Follower

_sandboxed: set[ConnectionState] = set()


def install() -> None:
    Database.deployment = _TestAware()


class _TestAware(Deployment):
    def is_under_test(self) -> bool:
        return running_tests()

    def database_for(self, state: ConnectionState) -> Database:
        if block := test_case_block(state.connection):
            return Sandbox.inside(block, state)
        if state.sandbox:
            _leave(state)
        return deployed(state)


class _SandboxFollower(Follower):
    def sync(self, state: ConnectionState, sequence: int, max_stale: float) -> bool:
        self.fresh_as_of, self.synced = clock.now(), next_sequence()
        return True


class Sandbox(Database):
    """Caching for one ``TestCase`` block, which never commits and which nobody else can see.

    It lives in process memory alone, and counts the end of each outermost ``atomic()`` as a commit.
    """

    is_private = True

    def __init__(self, state: ConnectionState) -> None:
        super().__init__(state)
        self.identity = f"test {next_sequence()}"
        # Shared, so that a test doesn't pay for reading every watch and table again.
        real = deployed(state)
        self.catalog, self.plans = real.catalog, real.plans
        self.catalog.discard()
        self.follower = _SandboxFollower(self.catalog)
        self._triggered: set[int] = set()

    @classmethod
    def inside(cls, block: object, state: ConnectionState) -> Sandbox:
        if not state.sandbox or state.sandbox[0] is not block:
            _leave(state)
            state.sandbox = (block, cls(state))
            _sandboxed.add(state)
        sandbox: Sandbox = state.sandbox[1]
        sandbox.plans.follow_registry(state)
        sandbox.plans.complete(state)
        sandbox.settle(state)
        return sandbox

    def is_watching(self, watches: Collection[Watch], since: float = 0) -> bool:
        return True

    def settle(self, state: ConnectionState) -> None:
        if state.pending and not in_own_atomic(state.connection):
            self.follower.hear(state.settle(on_undo=self.undo_settled))

    def undo_settled(self) -> None:
        self.follower.hear({EVERYTHING})

    def _adopt_identity(self) -> None:
        pass

    def prove(self, state: ConnectionState, sequence: int, max_stale: float) -> bool:
        if self.catalog.prefix is not None and self.plans.have_outside_writers():
            with suppress(db.Error):
                self._hear_triggers(state, self.catalog.prefix)
        return self.follower.sync(state, sequence, max_stale)

    def _hear_triggers(self, state: ConnectionState, prefix: str) -> None:
        rows, heard = log.written_by_triggers(state, prefix), self._triggered
        new = (log.decode(outbox_id, rows[outbox_id]) for outbox_id in rows.keys() - heard)
        self._triggered = set(rows)
        self.follower.hear(log.dependency_keys_of(new, self.catalog.watches))
        if heard - self._triggered:
            self.undo_settled()


def _leave(state: ConnectionState) -> None:
    if state.sandbox:
        sandbox, state.sandbox = state.sandbox[1], None
        sandbox.catalog.discard()  # What the test wrote there has been rolled back.
        sandbox.retire()


@on_reset
def _forget_all() -> None:
    while _sandboxed:
        _leave(_sandboxed.pop())
