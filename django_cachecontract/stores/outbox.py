"""The outbox as a log: append to it, number it, read it from a cursor, and prune it.

Rows become visible in commit order, which no id follows. So committed rows are numbered in batches
under one lock, and a follower asks for those that are unnumbered or numbered after its cursor.
"""

from __future__ import annotations

import logging
import secrets
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import islice

from django.db import OperationalError
from django.db.models import Q
from django.db.models.functions import Now
from django.db.transaction import atomic

from ..conf import config
from ..declarations.changes import EVERYTHING, Change, Watches
from ..models import Log, Outbox
from ..models.bookkeeping import UNNUMBERED
from .transactions import Transaction

logger = logging.getLogger("django_cachecontract")

BATCH_ROWS = 5_000
PAGE_ROWS = 2 * BATCH_ROWS
#: Past this many names, the remaining changes count as table-wide.
MAX_NAMES = 30_000
_MAX_LOOKUPS = 900


def new_mark() -> int:
    return secrets.randbits(62) + 1


def insert_sql(prefix: str) -> str:
    return f"INSERT INTO {prefix}cachecontract_outbox (mark, payload)"


def append(transaction: Transaction, prefix: str, change: Change) -> int:
    mark = new_mark()
    transaction.execute(f"{insert_sql(prefix)} VALUES (%s, %s)", [mark, change.encode()])
    return mark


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
    #: Marks that the next page will hold again, and known marks that it won't.
    unnumbered: list[int] = field(default_factory=list)
    settled: list[int] = field(default_factory=list)

    @property
    def has_gap(self) -> bool:
        return self.too_old or self.rewound


def read(transaction: Transaction, prefix: str, cursor: int | None, seen: Collection[int]) -> Page:
    """Read on from ``cursor``, or from the end if it is None. ``seen`` marks were committed."""
    outbox = f"{prefix}cachecontract_outbox"
    rows = transaction.query(
        f"SELECT last_batch, pruned_through, NULL FROM {prefix}cachecontract_log UNION ALL "
        f"SELECT * FROM (SELECT batch, mark, payload FROM {outbox} "
        f"WHERE batch > %s ORDER BY batch LIMIT {PAGE_ROWS}) page",
        [UNNUMBERED - 1 if cursor is None else cursor],
    )
    extent = [row for row in rows if row[2] is None]
    if not extent:
        return Page(0, complete=False, rewound=True)
    [(last_batch, pruned_through, _)] = extent
    if cursor not in (None, last_batch, pruned_through):
        assert cursor is not None
        if cursor < pruned_through:
            return Page(last_batch, too_old=True)
        if not transaction.query(f"SELECT 1 FROM {outbox} WHERE batch = %s LIMIT 1", [cursor]):
            return Page(last_batch, rewound=True)

    page = Page(last_batch)
    rows = [row for row in rows if row[2] is not None]
    if len(rows) == PAGE_ROWS:  # The last batch in the page may be cut short.
        cut = max(row[0] for row in rows)
        rows = [row for row in rows if row[0] < cut]
        start = last_batch if cursor is None else cursor
        page = Page(max((row[0] for row in rows), default=start), complete=False)
    own = {item.mark for item in transaction.pending}
    for batch, mark, payload in rows:
        if mark in own:
            continue
        if mark not in seen:
            page.changes.append(decode(mark, payload))
        if batch != UNNUMBERED:
            if mark in seen:
                page.settled.append(mark)
        elif mark > 0 or not transaction.is_open:
            # A trigger's row may be this transaction's own, and must be met again once committed.
            page.unnumbered.append(mark)
    if page.complete and seen:
        present = {row[1] for row in rows}
        if missing := list(islice((mark for mark in seen if mark not in present), _MAX_LOOKUPS)):
            places = ", ".join(["%s"] * len(missing))
            found = transaction.query(f"SELECT 1 FROM {outbox} WHERE mark IN ({places})", missing)
            page.rewound = len(found) < len(missing)
            page.settled += missing
    return page


def decode(mark: int, payload: str) -> Change:
    try:
        return Change.decode(payload)
    except ValueError:
        logger.error("Outbox row %s can't be decoded, so it invalidates everything.", mark)
        return Change.of_names("UNDECODABLE", EVERYTHING)


def names_of(changes: Iterable[Change], watches: Watches) -> set[bytes]:
    names: set[bytes] = set()
    for change in changes:
        if len(names) > MAX_NAMES and change.columns:
            change = Change(change.table, change.verb, changed=change.changed)
        names |= change.affected_names(watches)
    return names


def number(transaction: Transaction) -> int:
    """Number one batch of committed rows, outside a transaction. Returns how many."""
    rows = Outbox.objects.using(transaction.connection.alias)
    waiting = rows.filter(batch=UNNUMBERED).values_list("mark", flat=True)
    with transaction:
        if not waiting.exists():
            return 0
        with _locked_log(transaction) as log:
            marks = list(waiting[:BATCH_ROWS]) if log else []
            if log and marks:
                log.last_batch += 1 + secrets.randbits(24)
                log.save(update_fields=["last_batch"])
                rows.filter(mark__in=marks).update(batch=log.last_batch, numbered=Now())
            return len(marks)
    return 0


def prune(transaction: Transaction) -> int:
    """Delete some of the batches that are past retention, oldest first. Returns how many rows."""
    rows = Outbox.objects.using(transaction.connection.alias)
    expired = Q(numbered__lt=Now() - timedelta(seconds=config().OUTBOX_RETENTION))
    oldest = rows.filter(batch__lt=UNNUMBERED).order_by("batch").annotate(expired=expired)
    with transaction:
        if not oldest.values_list("expired", flat=True).first():
            return 0
        with _locked_log(transaction) as log:
            candidates = oldest.values_list("batch", "expired")[:BATCH_ROWS]
            through = max((batch for batch, old in candidates if old), default=None)
            if log and through is not None:
                log.pruned_through = through
                log.save(update_fields=["pruned_through"])
                return rows.filter(batch__lte=through).delete()[0]
    return 0


@contextmanager
def _locked_log(transaction: Transaction) -> Iterator[Log | None]:
    """The log row, or None if somebody else has it: a reader must never wait for a drainer."""
    alias = transaction.connection.alias
    logs = Log.objects.using(alias)
    if transaction.connection.vendor != "sqlite":
        with atomic(using=alias):
            yield logs.select_for_update(skip_locked=True).first()
        return
    [(patience,)] = transaction.query("PRAGMA busy_timeout")
    with atomic(using=alias):
        transaction.execute("PRAGMA busy_timeout = 20")
        try:
            transaction.execute("UPDATE cachecontract_log SET id = id")
            locked = True
        except OperationalError:
            locked = False
        finally:
            transaction.execute(f"PRAGMA busy_timeout = {int(patience)}")
        yield logs.first() if locked else None
