"""Numbers the outbox's committed rows, and prunes old ones. Each needs its own transaction.

This is plain SQL because, without Celery, requests pay for it, and the ORM would triple its cost.
"""

from __future__ import annotations

import secrets
from collections.abc import Callable
from typing import NamedTuple

from django.db import OperationalError

from ..backends.connection_state import ConnectionState
from ..conf import config
from ..models.bookkeeping import UNNUMBERED
from . import log


class Tidied(NamedTuple):
    numbered: int = 0
    pruned: int = 0

    @property
    def has_more(self) -> bool:
        return max(self.numbered, self.pruned) >= log.BATCH_ROWS


def tidy(state: ConnectionState, prefix: str) -> Tidied:
    """Number one batch of rows, and delete some of the batches that are past retention."""
    rows, extent = f"{prefix}cachecontract_outbox", f"{prefix}cachecontract_log"
    query, dialect = state.query, state.dialect
    waiting = f"SELECT mark FROM {rows} WHERE batch = {UNNUMBERED}"
    oldest = f"FROM {rows} WHERE batch < {UNNUMBERED} ORDER BY batch"
    expired = f"numbered < {dialect.seconds_ago(config().OUTBOX_RETENTION)}"

    def number(last_batch: int) -> int:
        outbox_ids = [outbox_id for (outbox_id,) in query(f"{waiting} LIMIT {log.BATCH_ROWS}")]
        if outbox_ids:
            batch = last_batch + 1 + secrets.randbits(24)
            query(f"UPDATE {extent} SET last_batch = {batch}")
            query(
                f"UPDATE {rows} SET batch = {batch}, numbered = {dialect.seconds_ago(0)} "
                f"WHERE mark IN ({', '.join(map(str, outbox_ids))})"
            )
        return len(outbox_ids)

    def prune() -> int:
        old = [
            batch
            for batch, due in query(f"SELECT batch, {expired} {oldest} LIMIT {log.BATCH_ROWS}")
            if due
        ]
        if old:
            query(f"UPDATE {extent} SET pruned_through = {max(old)}")
            query(f"DELETE FROM {rows} WHERE batch <= {max(old)}")
        return len(old)

    [(can_number, can_prune)] = query(
        f"SELECT EXISTS({waiting}), (SELECT {expired} {oldest} LIMIT 1)"
    )
    if not (can_number or can_prune):
        return Tidied()
    return _with_log_locked(
        state,
        extent,
        lambda last_batch: Tidied(
            number(last_batch) if can_number else 0, prune() if can_prune else 0
        ),
    )


def _with_log_locked(state: ConnectionState, extent: str, work: Callable[[int], Tidied]) -> Tidied:
    """Does nothing rather than wait for a lock, since a reader may be doing this."""
    dialect, query = state.dialect, state.query
    try:
        with state.untracked(), dialect.unobtrusive_transaction(state.connection, query):
            locked = query(f"SELECT last_batch FROM {extent}{dialect.lock_if_free}")
            return work(locked[0][0]) if locked else Tidied()
    except OperationalError as error:
        if dialect.is_busy(error.__cause__):
            return Tidied()
        raise
