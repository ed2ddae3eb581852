"""Decides, for each model in a recording, whether its queries are worth caching."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from django.db.models import Model

from ..backends.redis.client import redis_client
from ..contracts import registry
from ..contracts.declarations import CachedQueries
from ..contracts.policy import find_model, reason_to_skip
from ..models.recordings import Recording
from ..monitoring import periods, wording
from ..planning.tables import table_name
from . import prediction, recordings, snippets
from .prediction import Predicted, WritesByTable
from .traffic import Loop, Traffic

MIN_READS, MIN_HIT_RATE = 10, 0.5
#: What recording and delivering a write adds to it, as a share of the plain write's time.
WRITE_OVERHEAD = 1.0


@dataclass(frozen=True, kw_only=True)
class ModelAdvice:
    """The figures cover every query that reads the model, those that only join it included."""

    model: str
    reads: int
    writes: int
    hit_rate: float
    seconds_saved: float
    #: What caching would add to the model's writes, in all.
    write_cost: float
    views: list[str]
    #: None for a model that is worth caching.
    objection: str | None = None

    @property
    def reads_per_write(self) -> float | None:
        return self.reads / self.writes if self.writes else None


@dataclass(frozen=True, kw_only=True)
class Advice:
    seconds: float
    seconds_left: float
    processes: int
    #: The reads in GET and HEAD requests, and the others, which are never cached.
    reads: int
    other_reads: int
    #: Reads of a shape that there was no room to record.
    dropped_reads: int
    #: Of the queries on the models in ``cache``, as the dashboard would show it.
    hit_rate: float | None
    seconds_saved: float
    seconds_spent: float
    cache: list[ModelAdvice]
    leave: list[ModelAdvice]
    #: Models that have ``CachedQueries`` already. Only their misses reach a recording.
    already_cached: list[str]
    loops: list[Loop]
    settings: str
    contracts: list[str]


def advise(recording: Recording) -> Advice:
    processes = recordings.traffic_of(recording)
    writes = prediction.all_writes(processes)
    every = prediction.predict(processes, shared=redis_client() is not None)
    labels = {use.model for query in every for use in query.shape.tables}
    # Another release may have recorded a model that this one lacks.
    models = {label: model for label in labels if (model := find_model(label))}
    queries = [query for query in every if _models_of(query) <= models.keys()]
    declared = {label for label, model in models.items() if model in registry.query_contracts()}

    leave: dict[str, ModelAdvice] = {}
    while True:
        # A query is cached only if all of its models are, so leaving one out can cost the others.
        kept = [query for query in queries if leave.keys().isdisjoint(_models_of(query))]
        judged = _judge_all(models, declared, set(leave), queries, kept, writes)
        rejected = [each for each in judged if each.objection]
        # A model that can't be cached goes first, so that it isn't held against those it joins.
        barred = [each for each in rejected if _reason_to_skip(models[each.model])]
        if not rejected:
            break
        leave |= {each.model: each for each in barred or [min(rejected, key=_hit_rate)]}

    cache = sorted(judged, key=lambda each: each.write_cost - each.seconds_saved)
    new = [query for query in kept if _models_of(query) - declared]
    # The dashboard counts a query under its own model, also if a join keeps it from the cache.
    chosen, now = {each.model for each in cache}, periods.now()
    reads = sum(query.reads for query in queries if query.shape.tables[0].model in chosen)
    hits = sum(query.hits for query in new if query.shape.tables[0].model in chosen)
    return Advice(
        seconds=min(now, recording.end) - recording.start,
        seconds_left=max(0, recording.end - now),
        processes=len(processes),
        reads=sum(query.reads for query in every),
        other_reads=sum(traffic.other_reads for traffic in processes),
        dropped_reads=sum(traffic.dropped_reads for traffic in processes),
        hit_rate=hits / reads if reads else None,
        seconds_saved=sum(query.seconds_saved for query in new),
        seconds_spent=sum(query.seconds for query in every),
        cache=cache,
        leave=sorted(leave.values(), key=lambda each: -each.reads),
        already_cached=sorted(declared),
        loops=_loops(processes),
        settings=snippets.settings([models[each.model] for each in cache]),
        contracts=snippets.contracts(new, models),
    )


def _hit_rate(advice: ModelAdvice) -> float:
    return advice.hit_rate


def _models_of(query: Predicted) -> set[str]:
    return {use.model for use in query.shape.tables}


def _reason_to_skip(model: type[Model]) -> str | None:
    return reason_to_skip(model, CachedQueries())


def _judge_all(
    models: dict[str, type[Model]],
    declared: set[str],
    left_out: set[str],
    queries: Sequence[Predicted],
    kept: Sequence[Predicted],
    writes: WritesByTable,
) -> list[ModelAdvice]:
    every, usable = _by_model(queries), _by_model(kept)
    return [
        _judge(model, every[label], usable[label], left_out, writes)
        for label, model in sorted(models.items())
        if label not in declared and label not in left_out
    ]


def _by_model(queries: Iterable[Predicted]) -> defaultdict[str, list[Predicted]]:
    found: defaultdict[str, list[Predicted]] = defaultdict(list)
    for query in queries:
        for label in _models_of(query):
            found[label].append(query)
    return found


def _judge(
    model: type[Model],
    every: list[Predicted],
    kept: list[Predicted],
    left_out: set[str],
    writes: WritesByTable,
) -> ModelAdvice:
    cacheable = [query for query in kept if not query.shape.refusal]
    counted = cacheable or every
    own = writes.get(table_name(model._meta.db_table), {}).values()
    reads, hits = sum(q.reads for q in counted), sum(q.hits for q in counted)
    saved = sum(query.seconds_saved for query in counted)
    spent = sum(query.seconds for query in every)
    cost = WRITE_OVERHEAD * sum(each.seconds for each in own)

    objection = None
    if reason := _reason_to_skip(model):
        objection = f"Sensitive or unsafe. {reason} Its reads took {wording.duration(spent)}."
    elif not kept:
        others = {label for query in every for label in _models_of(query) & left_out}
        objection = (
            f"It is only read together with models that are left out: {', '.join(sorted(others))}."
        )
    elif not cacheable:
        objection = f"Its queries can't be cached: {kept[0].shape.refusal}."
    elif reads < MIN_READS:
        objection = "Read too rarely to tell. A longer recording may show more."
    elif sum(query.first_reads for query in counted) > (1 - MIN_HIT_RATE) * reads:
        objection = "Never repeated: most of its queries ask for something new."
    elif hits < MIN_HIT_RATE * reads:
        objection = "Written too often: most reads come after a write that invalidates them."
    elif cost > saved:
        objection = (
            f"Written too often: its writes would cost {wording.duration(cost)} more, "
            f"to save {wording.duration(saved)}."
        )
    views = sum((query.views for query in counted), Counter[str]())
    return ModelAdvice(
        model=model._meta.label,
        reads=reads,
        writes=sum(each.count for each in own),
        hit_rate=hits / reads,
        seconds_saved=saved,
        write_cost=cost,
        views=[view for view, _ in views.most_common(5)],
        objection=objection,
    )


def _loops(processes: Sequence[Traffic]) -> list[Loop]:
    found: dict[str, Loop] = {}
    for traffic in processes:
        for name, loop in traffic.loops.items():
            if (first := found.setdefault(name, loop)) is not loop:
                first.requests += loop.requests
                first.queries += loop.queries
    return sorted(found.values(), key=lambda loop: -loop.queries)
