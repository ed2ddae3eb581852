"""Rolls samples up into buckets, prunes those, and reads them back."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from django import db
from django.db.models import Aggregate, Count, Max, Min, Sum

from .. import clock
from ..models.statistics import Bucket, Sample
from . import figures, periods, shapes, storage
from .figures import PROJECT, Figures, Totals
from .periods import ALL_TIME, PERIODS, QUARTER, WEEK, Period

SAMPLES_PER_STEP = 200
_TABLE = Bucket._meta.db_table
_COLUMNS = ("span", "contract", "start", "figures", *Totals._fields)

Place = tuple[int, str, int]


def roll_up(patience: float) -> None:
    """Move samples into buckets, until none is left or ``patience`` seconds have passed."""
    samples, deadline = storage.rows(Sample), clock.now() + patience
    with storage.bookkeeping():
        more = samples.exists()
    while more:
        with storage.locked(patience):
            step = list(samples.order_by("pk").values_list()[:SAMPLES_PER_STEP])
            _store(_spread(step))
            samples.filter(pk__in=[pk for pk, _, _ in step]).delete()
        more = len(step) == SAMPLES_PER_STEP and clock.now() < deadline


def keep_bounded(patience: float) -> None:
    """Take a turn at rolling up, if samples come faster than health checks deal with them."""
    with suppress(db.OperationalError), storage.bookkeeping():  # Somebody else is at it.
        if storage.rows(Sample)[SAMPLES_PER_STEP // 2 :].exists():
            roll_up(patience)
            prune(periods.now())


def _spread(samples: list[tuple[int, float, str]]) -> dict[Place, Figures]:
    """What the samples add to each bucket."""
    now = periods.now()
    finest: defaultdict[tuple[str, int], Figures] = defaultdict(Figures)
    for _, time, text in samples:
        start = QUARTER.bucket_of(min(time, now))  # A clock that is ahead can't write the future.
        for label, part in figures.decode_sample(text).items():
            finest[label, start].add(part)
    oldest = {period: period.starts(now)[0] for period in PERIODS.values()}
    additions: defaultdict[Place, Figures] = defaultdict(Figures)
    for (label, start), part in finest.items():
        part.trim()
        additions[ALL_TIME, label, 0].add(Figures(part.counts))
        for period, first in oldest.items():
            if start >= first:
                additions[period.span, label, period.bucket_of(start)].add(part)
    return additions


def _store(additions: dict[Place, Figures]) -> None:
    buckets, replaced = storage.rows(Bucket), []
    starts = defaultdict(set)
    for span, _, start in additions:
        starts[span].add(start)
    for span, wanted in starts.items():
        existing = buckets.filter(span=span, start__in=wanted)
        for pk, label, start, text in existing.values_list("pk", "contract", "start", "figures"):
            if (span, label, start) in additions:
                additions[span, label, start].add(figures.decode(text))
                replaced.append(pk)
    for first in range(0, len(replaced), 900):
        buckets.filter(pk__in=replaced[first : first + 900]).delete()
    insert(additions)


def insert(buckets: dict[Place, Figures]) -> None:
    for each in buckets.values():
        each.trim()
    names = ", ".join(map(storage.connection_state().connection.ops.quote_name, _COLUMNS))
    _execute_many(
        f"INSERT INTO {_TABLE} ({names}) VALUES ({', '.join(['%s'] * len(_COLUMNS))})",
        [(*place, figures.encode(each), *each.totals()) for place, each in buckets.items()],
    )


def replace_figures(texts_and_ids: Sequence[tuple[str, int]]) -> None:
    _execute_many(f"UPDATE {_TABLE} SET figures = %s WHERE id = %s", texts_and_ids)


def _execute_many(sql: str, rows: Sequence[Sequence[Any]]) -> None:
    # A page view may be waiting, and the ORM's bulk methods would cost more than the rest together.
    if rows:
        with storage.bookkeeping() as state, state.connection.cursor() as cursor:
            cursor.executemany(sql, rows)


def prune(now: float) -> None:
    buckets = storage.rows(Bucket)
    with storage.bookkeeping():
        shapes.prune(now)
        for period in PERIODS.values():
            buckets.filter(span=period.span, start__lt=period.starts(now)[0]).delete()
        # MySQL can't delete from a table that a subquery reads.
        active = list(buckets.filter(span=WEEK.span).values_list("contract", flat=True).distinct())
        buckets.filter(span=ALL_TIME).exclude(contract__in=[PROJECT, *active]).delete()


def series(label: str, period: Period, now: float) -> dict[int, Figures]:
    """One contract's buckets by their start. Those in which nothing happened are left out."""
    found = storage.rows(Bucket).filter(
        span=period.span, contract=label, start__gte=period.starts(now)[0]
    )
    with storage.bookkeeping():
        return {
            start: figures.decode(text) for start, text in found.values_list("start", "figures")
        }


def by_contract(span: int, since: int = 0, only: list[str] | None = None) -> dict[str, Figures]:
    """Every contract's counts and peaks in full. For a few buckets each: ``sums`` is for many."""
    found: defaultdict[str, Figures] = defaultdict(Figures)
    buckets = storage.rows(Bucket).filter(span=span, start__gte=since)
    if only is not None:
        buckets = buckets.filter(contract__in=only)
    with storage.bookkeeping():
        for label, text in buckets.values_list("contract", "figures"):
            part = figures.decode(text)
            found[label].add(Figures(part.counts, part.peaks))
    return dict(found)


class Sums(NamedTuple):
    totals: Totals = Totals()
    #: How many buckets had anything in them, and when the first of those started.
    buckets: int = 0
    first: float = float("inf")


def sums(period: Period, now: float, before: float | None = None) -> dict[str, Sums]:
    """Every contract's totals over the period, or over the part of it before a moment."""
    buckets = storage.rows(Bucket).filter(span=period.span, start__gte=period.starts(now)[0])
    if before is not None:
        buckets = buckets.filter(start__lt=before)
    added: list[Aggregate] = [Sum(name) for name in Totals._fields[:-1]]
    added += [Max("worst_stale"), Count("pk"), Min("start")]
    with storage.bookkeeping():
        return {
            label: Sums(Totals._make([*map(int, counts), worst]), count, first)
            for label, *counts, worst, count, first in buckets.values_list("contract").annotate(
                *added
            )
        }
