"""The outbox as a log: append to it, and read it from a cursor. ``upkeep`` numbers and prunes it.

Rows become visible in commit order, which no id follows. So committed rows are numbered in batches
under one lock, and a follower asks for those that are unnumbered or numbered after its cursor.

**The horizon** is for PostgreSQL. There, numbering a row leaves a dead entry among the unnumbered
ones in the index, and an open snapshot, such as a backup's, keeps all of those alive. So each row
holds the id of the transaction that wrote it, and the log holds an id below which every committed
row is numbered: the oldest transaction that was running when the last full numbering looked.
Readers skip the index up to there. Ids mean nothing on another server, so the horizon is stored
with its server's start time, and counts as zero anywhere else.
"""

from __future__ import annotations

import logging
import secrets
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from operator import itemgetter
from typing import Any

from ..backends.connection_state import ConnectionState
from ..backends.transaction import Sight
from ..conf import on_reset
from ..models.bookkeeping import UNNUMBERED
from ..planning.changes import Change
from ..planning.dependency_keys import EVERYTHING
from ..planning.watches import Watches

logger = logging.getLogger("django_cachecontract")

BATCH_ROWS = 5_000
PAGE_ROWS = 2 * BATCH_ROWS
#: Past this many keys, further changes count as tenant-wide. Past twice that, table-wide.
MAX_DEPENDENCY_KEYS = 30_000
_MAX_LOOKUPS = 900
_HORIZON = "CASE WHEN horizon_server = pg_postmaster_start_time() THEN horizon ELSE 0 END"

#: The aliases whose outbox has a horizon, and those on which a restore is still to be recorded.
_with_horizon: set[str] = set()
_restored: set[str] = set()
on_reset(_restored.clear)


def use_horizon(state: ConnectionState, has_one: bool) -> None:
    (_with_horizon.add if has_one else _with_horizon.discard)(state.connection.alias)


def unnumbered_sql(state: ConnectionState, prefix: str) -> str:
    """A condition for the unnumbered rows."""
    if state.connection.alias not in _with_horizon:
        return f"batch = {UNNUMBERED}"
    return f"batch = {UNNUMBERED} AND writer >= (SELECT {_HORIZON} FROM {prefix}cachecontract_log)"


def next_horizon_sql(state: ConnectionState) -> str:
    """What the horizon will be, once every row that this statement can see is numbered."""
    has_one = state.connection.alias in _with_horizon
    return "pg_snapshot_xmin(pg_current_snapshot())::text::bigint" if has_one else "NULL"


def set_horizon_sql(horizon: int | None) -> str:
    return f", horizon = {horizon}, horizon_server = pg_postmaster_start_time()" if horizon else ""


def take_restore(state: ConnectionState) -> bool:
    """Whether ``read`` has found the database restored since this was last asked."""
    was_restored = state.connection.alias in _restored
    _restored.discard(state.connection.alias)
    return was_restored


def new_outbox_id() -> int:
    return secrets.randbits(62) + 1


def table(prefix: str) -> str:
    return f"{prefix}cachecontract_outbox"


def insert_sql(prefix: str) -> str:
    return f"INSERT INTO {table(prefix)} (mark, payload)"


def append(state: ConnectionState, prefix: str, change: Change) -> int:
    outbox_id = new_outbox_id()
    state.dialect.add_outbox_row(state.query, table(prefix), outbox_id, change.encode())
    return outbox_id


@dataclass
class Page:
    """What lies after a cursor."""

    cursor: int
    #: Whether the page reaches the end of the log.
    complete: bool = True
    #: The cursor is from before the log's start.
    too_old: bool = False
    #: The database has lost something that the follower saw: it was restored, or replaced.
    rewound: bool = False
    #: Changes that the follower hasn't seen.
    changes: list[Change] = field(default_factory=list)
    #: The outbox id of each of those changes.
    outbox_ids: list[int] = field(default_factory=list)
    #: The ids that the next page will hold again, and known ids that it won't.
    unnumbered: list[int] = field(default_factory=list)
    settled: list[int] = field(default_factory=list)

    @property
    def has_gap(self) -> bool:
        return self.too_old or self.rewound


def read(state: ConnectionState, prefix: str, cursor: int | None, seen: Collection[int]) -> Page:
    """Read on from ``cursor``, or from the end if it is None. ``seen`` ids have committed."""
    page = _read(state, prefix, cursor, seen)
    if page.rewound and page.complete and state.sight() is not Sight.OLD:
        _restored.add(state.connection.alias)
    if page.has_gap and page.complete:
        # Note the ids at the outbox's new end. If they vanish, it was restored again.
        too_old, page = page.too_old, _read(state, prefix, None, ())
        page.too_old, page.rewound = too_old, page.rewound or not too_old
    return page


def _select(
    state: ConnectionState, prefix: str, cursor: int | None
) -> tuple[Sequence[int] | None, list[Any]]:
    """The log's extent, and the rows after the cursor, from one snapshot."""
    log, outbox = f"{prefix}cachecontract_log", table(prefix)
    select = f"SELECT batch, mark, {state.dialect.payload} FROM {outbox} WHERE"
    after = UNNUMBERED - 1 if cursor is None else min(cursor, UNNUMBERED)
    limit = f"LIMIT {PAGE_ROWS}"
    if state.connection.alias not in _with_horizon:
        wanted = f"SELECT * FROM ({select} batch > {after} ORDER BY batch {limit}) page"
    else:
        # Usually nothing was numbered since the cursor, and this takes a third less time to plan.
        for *extent, found in state.query(
            f"SELECT last_batch, pruned_through, ARRAY(SELECT mark || ' ' || payload FROM {outbox} "
            f"WHERE batch = {UNNUMBERED} AND writer >= {_HORIZON} ORDER BY writer {limit}) "
            f"FROM {log} WHERE last_batch = {after}"
        ):
            pairs = (each.split(" ", 1) for each in found)
            return extent, [(UNNUMBERED, int(outbox_id), payload) for outbox_id, payload in pairs]
        wanted = (
            f"({select} batch > {after} AND batch < {UNNUMBERED} ORDER BY batch {limit}) UNION ALL "
            f"({select} {unnumbered_sql(state, prefix)} ORDER BY writer {limit})"
        )
    rows = state.query(f"SELECT last_batch, pruned_through, NULL FROM {log} UNION ALL {wanted}")
    extents = (row[:2] for row in rows if row[2] is None)
    return next(extents, None), [row for row in rows if row[2] is not None]


def _read(state: ConnectionState, prefix: str, cursor: int | None, seen: Collection[int]) -> Page:
    outbox, (extent, rows) = table(prefix), _select(state, prefix, cursor)
    if not extent:
        return Page(0, complete=False, rewound=True)
    last_batch, pruned_through = extent
    if cursor not in (None, last_batch, pruned_through):
        assert cursor is not None
        if cursor < pruned_through:
            return Page(last_batch, too_old=True)
        issued = f"SELECT 1 FROM {outbox} WHERE batch = %s LIMIT 1"
        if cursor > last_batch or not state.query(issued, [cursor]):
            return Page(last_batch, rewound=True)

    page = Page(last_batch)
    rows = sorted(rows, key=itemgetter(0))[:PAGE_ROWS]
    if len(rows) == PAGE_ROWS:  # The last batch in the page may be cut short.
        cut = max(row[0] for row in rows)
        rows = [row for row in rows if row[0] < cut]
        start = last_batch if cursor is None else cursor
        page = Page(max((row[0] for row in rows), default=start), complete=False)
    own = state.outbox_ids if rows else ()
    for batch, outbox_id, payload in rows:
        if outbox_id in own:
            continue
        if outbox_id not in seen:
            page.changes.append(decode(outbox_id, payload))
            page.outbox_ids.append(outbox_id)
        if batch != UNNUMBERED:
            if outbox_id in seen:
                page.settled.append(outbox_id)
        elif outbox_id > 0 or not state.is_open:
            # A trigger's row may be this transaction's own, and must be met again once committed.
            page.unnumbered.append(outbox_id)
    if page.complete and seen:
        present = {row[1] for row in rows}
        if missing := list(
            islice((outbox_id for outbox_id in seen if outbox_id not in present), _MAX_LOOKUPS)
        ):
            page.rewound = not _all_exist(state, outbox, missing)
            page.settled += missing
    return page


def _all_exist(state: ConnectionState, outbox: str, outbox_ids: list[int]) -> bool:
    if any(outbox_id.bit_length() > 63 for outbox_id in outbox_ids):  # Garbage from Redis.
        return False
    places = ", ".join(["%s"] * len(outbox_ids))
    found = state.query(f"SELECT 1 FROM {outbox} WHERE mark IN ({places})", outbox_ids)
    return len(found) == len(outbox_ids)


def written_by_triggers(state: ConnectionState, prefix: str) -> dict[int, str]:
    """Payloads by outbox id."""
    columns = f"mark, {state.dialect.payload}"
    return dict(state.query(f"SELECT {columns} FROM {table(prefix)} WHERE mark < 0"))


def decode(outbox_id: int, payload: str) -> Change:
    try:
        return Change.decode(payload)
    except ValueError:
        logger.error("Outbox row %s can't be decoded, so it invalidates everything.", outbox_id)
        return Change.of_keys("UNDECODABLE", EVERYTHING)


def dependency_keys_of(changes: Iterable[Change], watches: Watches) -> set[bytes]:
    keys: set[bytes] = set()
    for change in changes:
        if len(keys) > MAX_DEPENDENCY_KEYS and change.columns:
            has_room = len(keys) <= 2 * MAX_DEPENDENCY_KEYS
            change = change.by_tenant(watches) if has_room else change.only(())
        keys |= change.affected_keys(watches)
    return keys
