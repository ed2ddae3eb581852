"""The verbs that report."""

from __future__ import annotations

from argparse import ArgumentParser
from collections.abc import Iterator

from django.core.management.base import CommandError

from ...monitoring import health, probes, queues
from ...monitoring.wording import as_json, count, duration, percent, table
from ...operations import audit, cards
from ...operations.arguments import find_contract, find_contracts
from ...operations.queue_cards import QueueCard, queue_cards
from .base import Verb, add_contract, seconds, whole_number

#: Seconds. Redis may lack entries that processes are serving, and only they can check those.
AUDIT_WAIT = 3


class StatusVerb(Verb):
    """Show the cache's health. Exits with 1 if it is unhealthy."""

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        parser.add_argument("--json", action="store_true")

    def run(self, json: bool, **options: object) -> None:
        report = health.report()
        if json:
            self.command.stdout.write(as_json(report))
        else:
            self.say("\n".join([*_stores(report), "", *_contracts(report), *_queues(report), ""]))
            self.say("\n".join(["", *map(str, report.alerts), f"{report.verdict}."]))
        if not report.healthy:
            raise CommandError("The cache is unhealthy.")


def _stores(report: health.Report) -> Iterator[str]:
    for database in report.databases:
        state = f"backlog {database.backlog:,}"
        if database.error or not database.caches:
            state = database.error or "not cached (a replica, or not migrated)"
        elif report.redis:
            state += f", watermark age {duration(database.watermark_age)}"
        yield f"Database {database.alias}: {state}"
    if (redis := report.redis) is None:
        yield "Redis: none (embedded mode)"
    elif redis.error:
        yield f"Redis: {redis.error}"
    else:
        limit = f"of {redis.max_memory / 2**20:,.1f}" if redis.max_memory else "and no limit"
        used = f"{redis.used_memory / 2**20:,.1f} MiB {limit}"
        yield f"Redis: {used}, {count(redis.evicted_keys, 'eviction')}"


def _contracts(report: health.Report) -> Iterator[str]:
    header = f"Last {report.period}", "Owner", "Mode", "Reads", "Hit rate", "Misses", "Bypasses"
    rows = [(*header, "Stale", "Worst age", "Bound")] + [
        (
            *(c.label, c.owner, c.mode + (f" {c.percent}%" if c.percent < 100 else "")),
            *(f"{c.reads:,}", percent(c.hit_rate), f"{c.misses:,}", f"{c.bypasses:,}"),
            *(f"{c.stale:,}", duration(c.worst_stale or None), duration(c.max_stale)),
        )
        for c in report.contracts
    ]
    yield from table(rows)
    for contract in report.contracts:
        if contract.shadow:
            yield f"{contract.label} in shadow mode: {contract.shadow}."


def _queues(report: health.Report) -> Iterator[str]:
    if report.counters:
        yield from ["", *table([queues.COUNTER_TITLES, *map(queues.counter_row, report.counters)])]
    if report.subscribers:
        rows = map(queues.subscriber_row, report.subscribers)
        yield from ["", *table([queues.SUBSCRIBER_TITLES, *rows])]
    yield from (f"{each.name}: {each.last_error}" for each in report.subscribers if each.failures)


class AuditVerb(Verb):
    """Compare live entries with the database, and repair them. Exits with 1 if any was wrong."""

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        add_contract(parser)
        parser.add_argument(
            "--sample", type=whole_number, default=audit.SAMPLE, help="entries per contract"
        )
        parser.add_argument(
            "--wait",
            type=seconds,
            default=AUDIT_WAIT,
            help=f"seconds for processes to check their own memory ({AUDIT_WAIT})",
        )

    def run(self, contract: str | None, sample: int, wait: float, **options: object) -> None:
        if (redis := probes.probe_redis()) and redis.error:
            self.say("Redis is out of reach, so only the processes' own memory is audited.")
        results = audit.run(contract, sample=sample, wait=wait)
        for label, result in results.items():
            line = f"{label}: {result.checked} checked, {result.wrong} wrong"
            if result.wrong:
                line += f" in {', '.join(result.fields)}. Repaired. "
                line += audit.advice(find_contract(label))
            if result.checked or contract or self.verbosity > 1:
                self.say(line)
        if not any(result.checked for result in results.values()):
            self.say("No live entry was found. A process checks its memory when it next has work.")
        if wrong := sum(result.wrong for result in results.values()):
            raise CommandError(f"Entries that differed from the database: {wrong}.")


class CardsVerb(Verb):
    """Print each contract's terms, for design review."""

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        add_contract(parser)
        parser.add_argument(
            "--format", type=str.lower, choices=["markdown", "json"], default="markdown"
        )

    def run(self, contract: str | None, format: str, **options: object) -> None:
        found: list[cards.Card | QueueCard] = [*queue_cards(contract)]
        if contract is None or not found:
            found[:0] = map(cards.card, find_contracts(contract))
        pages = [as_json(found)] if format == "json" else [card.as_markdown() for card in found]
        if contract is None and format != "json" and (reasons := cards.skipped()):
            pages.append(cards.skipped_as_markdown(reasons))
        self.command.stdout.write("\n\n".join(pages))
