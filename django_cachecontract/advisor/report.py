"""The advice in words, for the command and for the admin alike."""

from __future__ import annotations

from collections.abc import Iterator

from ..contracts import registry
from ..monitoring import wording
from ..monitoring.wording import duration, percent
from .advice import Advice, ModelAdvice

CACHE_TITLES = ("Model", "Saves", "Reads", "Reads per write", "Hit rate", "Writes cost", "Views")
MAX_LOOPS = 20


def summary(advice: Advice) -> list[str]:
    if not advice.processes:
        return [
            "No process has reported. A process joins a recording after its next request that "
            "uses the database, so the site must be running, and busy."
        ]
    found = [
        f"In {duration(advice.seconds)}, {advice.processes:,} "
        f"process{'es' * (advice.processes != 1)} made {wording.count(advice.reads, 'read')} in "
        f"GET requests, which took {duration(advice.seconds_spent)} of database time."
    ]
    if advice.other_reads:
        found[0] += f" {advice.other_reads:,} more were of kinds that are never cached."
    if registry.contracts():
        found[0] += " Reads that the cache already answers aren't counted."
    if advice.hit_rate is None:
        found.append("Nothing that was recorded is worth caching.")
    else:
        found.append(
            f"Predicted hit rate of the models below: {percent(advice.hit_rate)}, for a cache that "
            f"starts empty and runs as long as this recording. "
            f"That would save {duration(advice.seconds_saved)}."
        )
    if advice.already_cached:
        found.append(f"Cached already: {', '.join(advice.already_cached)}.")
    if advice.dropped_reads:
        found.append(f"{advice.dropped_reads:,} reads weren't recorded, for lack of room.")
    return found


def cache_row(model: ModelAdvice) -> tuple[str, ...]:
    ratio = model.reads_per_write
    return (
        *(model.model, duration(model.seconds_saved), f"{model.reads:,}"),
        *("no writes" if ratio is None else wording.number(ratio), percent(model.hit_rate)),
        *(f"+{duration(model.write_cost)}", ", ".join(model.views)),
    )


def as_text(advice: Advice) -> Iterator[str]:
    yield from summary(advice)
    if advice.cache:
        yield from ("", "Worth caching, best first:")
        yield from wording.table([CACHE_TITLES, *map(cache_row, advice.cache)])
    if advice.leave:
        yield from ("", "Not worth caching:")
        yield from wording.table([(each.model, each.objection or "") for each in advice.leave])
    if advice.loops:
        yield from ("", "N+1 queries. Fix these first, since a cache only hides them:")
        for loop in advice.loops[:MAX_LOOPS]:
            each = round(loop.queries / loop.requests)
            yield f"{loop.place} reads {loop.model} {each} times a request in {loop.view}."
            yield f"    {loop.fix}"
    if advice.settings:
        yield from ("", "Add this to your settings, and decide each None:", "", advice.settings)
    if advice.contracts:
        yield from ("", "The hottest lookups are faster still with a contract of their own:")
        for contract in advice.contracts:
            yield from ("", contract)
