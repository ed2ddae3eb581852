"""Stores what this process counted for each shape of cached query, and reads it back.

A shape's counts travel with its contract's figures, under the shape's id. Its text is long, so that
is stored once, in a table of its own.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from ..contracts import registry
from ..models.statistics import QueryShape
from ..planning.tables import table_name
from ..queries import records
from . import periods, storage
from .figures import Figures, reads_of_shape

#: Before the names of a shape's counts, while they are among their contract's other counts.
PREFIX = "shape "
#: A process stores a text again after this long, so that one in use is never pruned.
TEXT_RENEWAL, TEXT_LIFETIME = 86_400, 9 * 86_400


def running_totals() -> dict[str, Counter[str]]:
    """By contract."""
    found: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for record in records.snapshot():
        counts = {
            "hits": record.hits,
            "misses": record.misses,
            **{f"uncached:{why}": n for why, n in record.uncached.copy().items()},
            **{f"invalidated:{table}": n for table, n in record.invalidated_by.copy().items()},
        }
        found[record.contract].update({f"{PREFIX}{record.id} {k}": n for k, n in counts.items()})
    if views := records.writing_views():
        for model, contracts in registry.query_contracts().items():
            table = table_name(model._meta.db_table)
            for view in (view for view, tables in views.items() if table in tables):
                found[contracts[0].label][f"writing view:{view}"] = 1
    return found


def as_figures(counts: Mapping[str, int]) -> Figures:
    found = Figures()
    for name, count in counts.items():
        if name.startswith(PREFIX):
            _, shape, measure = name.split(" ", 2)
            found.shapes.setdefault(shape, {})[measure] = count
        else:
            found.counts[name] = count
    return found


def store_texts(stored: dict[str, float]) -> None:
    """``stored`` says when this process last stored each."""
    now = periods.now()
    due = [each for each in records.snapshot() if stored.get(each.id, 0) < now - TEXT_RENEWAL]
    rows = storage.rows(QueryShape)
    for start in range(0, len(due), 200):
        batch = due[start : start + 200]
        rows.bulk_create([QueryShape(r.id, r.text, now) for r in batch], ignore_conflicts=True)
        rows.filter(pk__in=[r.id for r in batch], seen__lt=now - TEXT_RENEWAL).update(seen=now)
        stored.update((record.id, now) for record in batch)


def prune(now: float) -> None:
    storage.rows(QueryShape).filter(seen__lt=now - TEXT_LIFETIME).delete()


class ShapeFigures(NamedTuple):
    text: str
    hits: int
    misses: int
    uncached: dict[str, int]
    invalidated_by: dict[str, int]


def busiest(figures: Figures) -> list[ShapeFigures]:
    figures.trim()
    with storage.bookkeeping():
        texts = dict(
            storage.rows(QueryShape).filter(pk__in=[*figures.shapes]).values_list("pk", "text")
        )
    found = []
    for shape, counts in sorted(figures.shapes.items(), key=lambda it: -reads_of_shape(it[1])):
        own = Figures(counts)
        reasons = own.under("uncached:"), own.under("invalidated:")
        found.append(ShapeFigures(texts.get(shape, shape), own["hits"], own["misses"], *reasons))
    return found
