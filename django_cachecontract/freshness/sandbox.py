"""Caching while Django's tests run. ``install()`` is the one place where test mode comes in.

It replaces ``Database.deployment``, so that a ``TestCase`` gets a ``Database`` of another class.
"""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress

from django import db

from .. import clock
from ..backends.connection_state import ConnectionState
from ..backends.transaction import Stamp
from ..compat.test_cases import in_own_atomic, running_tests, test_case_block
from ..conf import on_reset
from ..context import next_sequence
from ..outbox import log
from ..planning.dependency_keys import EVERYTHING
from ..planning.watches import Watch
from .database import Database, Deployment
from .follower import Follower

#: For each connection that is under a TestCase.
_sandboxes: dict[ConnectionState, Sandbox] = {}


def install() -> None:
    Database.deployment = _TestAware()


class _TestAware(Deployment):
    def keeps_statistics(self) -> bool:
        return not running_tests()

    def listing_delay(self) -> float:
        return 0 if running_tests() else super().listing_delay()  # No other release runs here.

    def database_for(self, state: ConnectionState) -> Database:
        block = test_case_block(state.connection)
        if state in _sandboxes and _sandboxes[state].block is not block:
            _leave(state)
        if block is None:
            return super().database_for(state)
        if state not in _sandboxes:
            _sandboxes[state] = Sandbox(state, block, super().database_for(state))
        sandbox = _sandboxes[state]
        sandbox.plans.follow_registry(state)
        sandbox.plans.complete(state)
        sandbox.settle(state)
        return sandbox


class _SandboxFollower(Follower):
    def sync(self, state: ConnectionState, sequence: int, max_stale: float) -> bool:
        self.fresh_as_of, self.synced = clock.now(), next_sequence()
        return True


class Sandbox(Database):
    """Caching for one ``TestCase`` block, which never commits and which nobody else can see.

    It lives in process memory alone, and counts the end of each outermost ``atomic()`` as a commit.
    """

    def __init__(self, state: ConnectionState, block: object, real: Database) -> None:
        super().__init__(state)
        #: The test's ``atomic()``, which this ends with.
        self.block = block
        self.identity = f"test {next_sequence()}"
        # Shared, so that a test doesn't pay for reading every watch and table again.
        self.catalog, self.plans = real.catalog, real.plans
        self.catalog.discard()
        self.catalog.revision += 1  # Readers that are bound to the real one must look again.
        self.follower = _SandboxFollower(self.catalog)
        self._triggered: set[int] = set()

    def moment_of_load(self, state: ConnectionState) -> tuple[Stamp | None, float]:
        return self.follower.stamp, clock.now()

    def may_have_written(self, state: ConnectionState) -> bool:
        return False

    def will_run_commit_hooks(self, state: ConnectionState) -> bool:
        return False

    def is_watching(self, watches: Collection[Watch], since: float = 0) -> bool:
        return True

    def settle(self, state: ConnectionState) -> None:
        if state.pending and not in_own_atomic(state.connection):
            self.follower.hear_undelivered(state.settle(on_undo=self.undo_settled))

    def undo_settled(self) -> None:
        self.follower.hear_undelivered({EVERYTHING})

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
        self.follower.hear_undelivered(log.dependency_keys_of(new, self.catalog.watches))
        if heard - self._triggered:
            self.undo_settled()


def _leave(state: ConnectionState) -> None:
    sandbox = _sandboxes.pop(state)
    sandbox.catalog.discard()  # What the test wrote there has been rolled back.
    sandbox.retire()


@on_reset
def _forget_all() -> None:
    for state in list(_sandboxes):
        _leave(state)
