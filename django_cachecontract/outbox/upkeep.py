"""Numbers the outbox's committed rows, and prunes old ones. Each needs its own transaction.

This is plain SQL because, without Celery, requests pay for it, and the ORM would triple its cost.
"""

from __future__ import annotations

import secrets
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from django.db import OperationalError

from ..backends.connection_state import ConnectionState
from ..backends.databases.base import in_parts
from ..conf import config
from ..models.bookkeeping import UNNUMBERED
from ..planning.changes import Change
from . import log

Result = TypeVar("Result")


class Tidied(NamedTuple):
    numbered: int = 0
    pruned: int = 0

    @property
    def has_more(self) -> bool:
        return max(self.numbered, self.pruned) >= log.BATCH_ROWS


def tidy(state: ConnectionState, prefix: str) -> Tidied:
    """Number one batch of rows, and delete some of the batches that are past retention."""
    rows, extent = log.table(prefix), f"{prefix}cachecontract_log"
    query, dialect = state.query, state.dialect
    waiting = f"SELECT mark FROM {rows} WHERE {log.unnumbered_sql(state, prefix)}"
    oldest = (
        f"FROM {rows} WHERE batch > (SELECT pruned_through FROM {extent}) "
        f"AND batch < {UNNUMBERED} ORDER BY batch"
    )
    expired = f"numbered < {dialect.seconds_ago(config().OUTBOX_RETENTION)}"

    def number(last_batch: int) -> int:
        found = query(
            f"SELECT mark, {log.next_horizon_sql(state)} FROM ({waiting} LIMIT {log.BATCH_ROWS}) w"
        )
        if found:
            batch = last_batch + 1 + secrets.randbits(24)
            horizon = found[0][1] if len(found) < log.BATCH_ROWS else None
            query(f"UPDATE {extent} SET last_batch = {batch}{log.set_horizon_sql(horizon)}")
            assignments = f"batch = {batch}, numbered = {dialect.seconds_ago(0)}"
            for part in in_parts([row[0] for row in found]):
                listed = ", ".join(map(str, part))
                query(f"UPDATE {rows}{dialect.by_key} SET {assignments} WHERE mark IN ({listed})")
        return len(found)

    def prune() -> int:
        found = query(f"SELECT batch, {expired} {oldest} LIMIT {log.BATCH_ROWS}")
        old = [batch for batch, is_expired in found if is_expired]
        if old:
            query(f"UPDATE {extent} SET pruned_through = {max(old)}")
            dialect.delete_outbox_rows(query, rows, f"batch <= {max(old)}")
        return len(old)

    if log.take_restore(state):
        # For consumers, whose cursors were restored too. It invalidates nothing by itself.
        log.append(state, prefix, Change("", "RESTORED"))
    [(can_number, can_prune)] = query(
        f"SELECT EXISTS({waiting}), (SELECT {expired} {oldest} LIMIT 1)"
    )

    def work(last_batch: int) -> Tidied:
        return Tidied(number(last_batch) if can_number else 0, prune() if can_prune else 0)

    return (with_log_locked(state, prefix, work) if can_number or can_prune else None) or Tidied()


def with_log_locked(
    state: ConnectionState, prefix: str, work: Callable[[int], Result]
) -> Result | None:
    """Call ``work(last_batch)`` in a transaction. Gives up rather than wait, as a reader must."""
    dialect, query = state.dialect, state.query
    try:
        with state.untracked(), dialect.unobtrusive_transaction(state.connection, query):
            locked = query(
                f"SELECT last_batch FROM {prefix}cachecontract_log{dialect.lock_if_free}"
            )
            return work(locked[0][0]) if locked else None
    except OperationalError as error:
        if dialect.is_busy(error.__cause__):
            return None
        raise
