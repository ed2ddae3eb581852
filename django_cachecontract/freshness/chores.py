"""The upkeep of one database. Celery and ``migrate`` do it, and requests where they haven't.

Each chore needs a transaction of its own, and none waits for a lock on the outbox.
"""

from __future__ import annotations

import logging
from contextlib import suppress

from django import db

from .. import clock
from ..backends.connection_state import ConnectionState
from ..backends.redis.breaker import RedisUnavailable
from ..outbox import log, upkeep
from . import drain, listing
from .catalog import Catalog
from .follower import Follower

logger = logging.getLogger("django_cachecontract")

#: Unnumbered rows are read again by every follower, so number them when there are this many...
TIDY_ROWS = 24
#: ...or when there are any, and this many seconds have passed.
TIDY_SECONDS = 5.0
#: Seconds between looks at whether a new watch has become active.
LISTING_POLL = 0.2
#: Seconds between attempts to renew and retire watches.
RENEWAL_RETRY = 60.0


class Chores:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._tidied = self._listed = self._renewed = clock.NEVER

    def are_due(self, follower: Follower) -> bool:
        return self._tidying_is_due(follower) or self._listing_is_due or self._renewal_is_due

    def run(self, state: ConnectionState, follower: Follower) -> None:
        catalog = self._catalog
        if state.is_open or state.is_untracked() or catalog.prefix is None:
            return
        try:
            if catalog.needs_listing:
                self._listed = clock.now()
                catalog.list_own(state)
                catalog.refresh(state, LISTING_POLL)
            if self._tidying_is_due(follower) and self.tidy(state, follower).has_more:
                follower.unnumbered = log.BATCH_ROWS
            self._renew(state, follower)
        except db.Error:
            logger.debug("The outbox's upkeep failed.", exc_info=True)

    def tidy(self, state: ConnectionState, follower: Follower) -> upkeep.Tidied:
        self._tidied, follower.unnumbered = clock.now(), 0
        prefix = self._catalog.prefix
        return upkeep.Tidied() if prefix is None else upkeep.tidy(state, prefix)

    def drain(self, state: ConnectionState, follower: Follower, time_limit: float) -> int:
        """Number, deliver and prune until the outbox is done. Returns the changes delivered."""
        deadline, delivered, ledger = clock.now() + time_limit, 0, follower.ledger
        self._renew(state, follower)
        while True:
            more = self.tidy(state, follower).has_more
            if ledger:
                try:
                    step = drain.step(state, self._catalog, ledger, exclusive=False)
                except RedisUnavailable:
                    ledger = None  # Followers read the outbox meanwhile, so keep it in order.
                else:
                    delivered += step.delivered if step else 0
                    more = more or bool(step and step.moved and not step.finished)
            if not more or clock.now() > deadline:
                return delivered

    def _renew(self, state: ConnectionState, follower: Follower) -> None:
        catalog = self._catalog
        if not self._renewal_is_due or catalog.prefix is None:
            return
        self._renewed = clock.now()
        with state.untracked():
            listing.renew(state, catalog.to_renew)
            change = listing.run_round(state, catalog.prefix) if catalog.round_is_due else None
        if change:
            with suppress(RedisUnavailable):
                follower.deliver(change.affected_keys({}), ())
        catalog.refresh(state, 0)

    @property
    def _listing_is_due(self) -> bool:
        catalog = self._catalog
        if not catalog.needs_listing:
            return False
        return not catalog.own <= catalog.listed or clock.now() - self._listed > LISTING_POLL

    @property
    def _renewal_is_due(self) -> bool:
        is_needed = self._catalog.to_renew or self._catalog.round_is_due
        return bool(is_needed) and clock.now() - self._renewed > RENEWAL_RETRY

    def _tidying_is_due(self, follower: Follower) -> bool:
        if not (waiting := follower.unnumbered):
            return False
        # With Redis, a drainer usually does this, and nobody else rereads unnumbered rows.
        ledger = follower.ledger
        many = log.BATCH_ROWS if ledger and not ledger.redis.breaker.is_open else TIDY_ROWS
        return waiting >= many or clock.now() - self._tidied > TIDY_SECONDS
