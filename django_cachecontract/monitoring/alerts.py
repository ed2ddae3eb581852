"""When to call somebody, and what to tell them. docs/runbook.md has a section for each kind."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from ..conf import config
from ..contracts import registry
from ..contracts.contract import Contract
from . import wording
from .figures import Figures
from .history import Sums
from .periods import RECENT, WEEK
from .probes import DatabaseHealth, RedisHealth

if TYPE_CHECKING:
    from ..http.purging import Status
    from ..models.audits import Audit

#: Fewer reads than this say nothing about a rate.
MIN_READS = 200
CLIFF = 0.3
STORM_FACTOR, STORM_MISSES_A_MINUTE = 5, 300
BOUND_SHARE_USED, UNPROVEN_SHARE, MIN_UNPROVEN = 0.8, 0.01, 10
STUCK_SECONDS, STUCK_BACKLOG = 60, 5_000
REDIS_FULLNESS = 0.9
FAILED_SHARE, MIN_FAILED = 0.25, 5

#: Advice alone leaves the project healthy.
Level = Literal["critical", "warning", "advice"]
LEVELS: tuple[Level, ...] = ("critical", "warning", "advice")


class AlertKind(NamedTuple):
    level: Level
    title: str
    next_step: str


KINDS = {
    "hit-rate-cliff": AlertKind(
        "warning",
        "Hit rate fell",
        "Look at why it missed, and at what was deployed or purged just before.",
    ),
    "miss-storm": AlertKind(
        "warning",
        "Miss storm",
        "Check the database's load, then the busiest tenants and the writes that invalidate it.",
    ),
    "bound-at-risk": AlertKind(
        "warning",
        "Bound at risk",
        "Check that drain_outbox runs every second and that loads succeed.",
    ),
    "audit-failure": AlertKind(
        "critical",
        "Audit failed",
        "Find what writes to its tables past Django, and declare outside_writers.",
    ),
    "hidden-outage": AlertKind(
        "critical",
        "Hidden outage",
        "Check the database now: these reads start failing when max_stale runs out.",
    ),
    "loads-failing": AlertKind(
        "critical",
        "Loads are failing",
        "Check the database, then call the contract under bypass() in a shell to see the error.",
    ),
    "shadow-mismatch": AlertKind(
        "warning",
        "Shadow mode found wrong entries",
        "Don't enable it yet. Find what writes to its tables past Django.",
    ),
    "not-earning": AlertKind(
        "advice", "Not earning its keep", "Remove the contract, or lower its hit_rate_target."
    ),
    "stuck-drain": AlertKind(
        "critical",
        "Drain is stuck",
        "Run 'manage.py cachecontract drain' to see why, and check Celery's worker and beat.",
    ),
    "database-unreachable": AlertKind(
        "critical", "Database can't be read", "Check the database, and that it is migrated."
    ),
    "breaker-open": AlertKind(
        "warning",
        "Redis is failing",
        "Check Redis and the network. Reads stay right meanwhile, at more cost to the database.",
    ),
    "cache-writes-failing": AlertKind(
        "warning",
        "Writes to Redis are failing",
        "Check that Redis is the primary, has room, and may evict.",
    ),
    "redis-memory": AlertKind(
        "warning",
        "Redis is nearly full",
        "Raise maxmemory, or shorten the ttl of the contracts that hold the most.",
    ),
    "purge-failing": AlertKind(
        "critical",
        "CDN purges are failing",
        "Check the purger's address and credentials. The CDN serves old pages until they expire.",
    ),
    "folding-stopped": AlertKind(
        "warning",
        "Folding has stopped",
        "Run 'manage.py cachecontract drain' to see why, and check Celery's worker and beat.",
    ),
    "amounts-set-aside": AlertKind(
        "warning",
        "A counter set amounts aside",
        "Mend the row or the column, then retry the amounts. Or discard them.",
    ),
    "subscriber-failing": AlertKind(
        "warning",
        "A subscriber is failing",
        "Fix what its error names. It is retried by itself, and misses nothing.",
    ),
    "subscriber-stopped": AlertKind(
        "warning",
        "A subscriber isn't being run",
        "Check that publish_events, or 'manage.py cachecontract publish', is scheduled.",
    ),
}


@dataclass(frozen=True, kw_only=True)
class Alert:
    kind: str
    level: Level
    title: str
    #: A contract's label, a database's alias, "redis" or "cdn".
    subject: str
    owner: str
    message: str
    next_step: str

    def __str__(self) -> str:
        return (
            f"{self.title} ({self.subject}): {self.message} "
            f"Owner: {self.owner}. Next: {self.next_step}"
        )


def _alert(kind: str, about: Contract | str, message: str) -> Alert:
    if isinstance(about, Contract):
        subject, owner = about.label, about.owner
    else:
        subject, owner = about, project_owner()
    return Alert(kind=kind, subject=subject, owner=owner, message=message, **KINDS[kind]._asdict())


def project_owner() -> str:
    if owner := config().DEFAULTS.get("owner"):
        return str(owner)
    owners = sorted({contract.owner for contract in registry.contracts().values()})
    more = f" and {len(owners) - 5} more" if len(owners) > 5 else ""
    return ", ".join(owners[:5]) + more or "nobody"


def about_traffic(contract: Contract, recent: Figures, before: Sums) -> Iterator[Alert]:
    """Judge the last few minutes, against the hour before them where a rate needs a baseline."""
    totals, usual = recent.totals(), before.totals
    if min(totals.attempts, usual.attempts) >= MIN_READS:
        rate, usual_rate = totals.hit_rate or 0, usual.hit_rate or 0
        if usual_rate - rate >= CLIFF:
            message = f"It is {rate:.0%}, down from {usual_rate:.0%} earlier in the hour."
            yield _alert("hit-rate-cliff", contract, message)
        misses, usual_misses = totals.miss / RECENT.length, usual.miss / before.buckets
        if misses >= max(STORM_MISSES_A_MINUTE, STORM_FACTOR * usual_misses):
            message = f"{misses:,.0f} misses a minute, up from {usual_misses:,.0f}."
            yield _alert("miss-storm", contract, message)

    bound, unproven = wording.duration(contract.max_stale), recent["bypass:unproven"]
    if unproven >= max(MIN_UNPROVEN, UNPROVEN_SHARE * totals.attempts):
        message = f"{unproven:,} reads went to the database to keep the bound of {bound}."
        yield _alert("bound-at-risk", contract, message)
    elif totals.worst_stale >= BOUND_SHARE_USED * contract.max_stale:
        message = f"A value was served {wording.duration(totals.worst_stale)} old, of {bound}."
        yield _alert("bound-at-risk", contract, message)
    if hidden := recent["stale:error"]:
        message = f"stale_if_error answered {wording.count(hidden, 'read')} whose load failed."
        yield _alert("hidden-outage", contract, message)
    failed, tried = recent["load_errors"], recent["load_errors"] + recent["loads"]
    if failed > hidden and failed >= max(MIN_FAILED, FAILED_SHARE * tried):
        yield _alert("loads-failing", contract, f"{failed:,} of {tried:,} loads raised an error.")


def about_shadow(contract: Contract, figures: Figures) -> Iterator[Alert]:
    if wrong := figures["shadow_mismatches"]:
        message = (
            f"In the last hour, {wording.count(wrong, 'read')} would have been answered wrongly."
        )
        yield _alert("shadow-mismatch", contract, message)


def about_worth(contract: Contract, week: Sums, now: float) -> Iterator[Alert]:
    rate, target = week.totals.hit_rate, contract.hit_rate_target
    # A contract that is read in office hours has nothing in the week's very first bucket.
    has_a_week = week.first <= WEEK.starts(now)[0] + 86_400 / 2
    if target and rate is not None and rate < target and has_a_week:
        message = f"Its hit rate over the last week is {rate:.1%}, against {target:.0%}."
        yield _alert("not-earning", contract, message)


def about_audits(contract: Contract, latest: Audit | None, recent: Figures) -> Iterator[Alert]:
    """An audit repairs what it finds, so the next must not clear the alert before it is seen."""
    checked, wrong = recent["audit_checked"], recent["audit_wrong"]
    fields = sorted(recent.under("audit_wrong:"))
    if latest and latest.wrong:
        checked, wrong, fields = latest.checked, latest.wrong, list(latest.fields)
    if wrong:
        message = f"{checked:,} checked, {wrong:,} wrong, in {', '.join(fields)}."
        yield _alert("audit-failure", contract, f"{message} Those were repaired.")


def about_database(database: DatabaseHealth, idle_for: float, bound: float) -> Iterator[Alert]:
    """``idle_for`` is the time since the last read, and ``bound`` the tightest of recent reads."""
    if database.error:
        yield _alert(
            "database-unreachable",
            database.alias,
            f"The database {database.alias!r} raised {database.error}.",
        )
    age = database.backlog_age or 0
    # Without Celery, changes wait for a reader whose bound calls for a drain, and harm nobody.
    was_ignored = age - idle_for > max(STUCK_SECONDS, bound)
    if was_ignored or (database.backlog >= STUCK_BACKLOG and age > STUCK_SECONDS):
        message = (
            f"The outbox of {database.alias!r} holds {wording.count(database.backlog, 'change')}, "
            f"the oldest from {wording.duration(age)} ago."
        )
        yield _alert("stuck-drain", database.alias, message)


def about_redis(redis: RedisHealth, recent: Figures) -> Iterator[Alert]:
    if redis.error:
        yield _alert("breaker-open", "redis", f"It can't be used from here: {redis.error}.")
        return
    if errors := recent["redis_error"]:
        message = f"It answers now, but {wording.count(errors, 'call')} failed in the last minutes."
        yield _alert("breaker-open", "redis", message)
    if recent["store_failed"] or recent["delivery_failed"]:
        message = (
            f"It didn't take {wording.count(recent['store_failed'], 'value')} and "
            f"{wording.count(recent['delivery_failed'], 'invalidation')} in the last minutes."
        )
        yield _alert("cache-writes-failing", "redis", message)
    if redis.fullness and redis.fullness >= REDIS_FULLNESS:
        message = f"It uses {redis.fullness:.0%} of maxmemory, with the policy {redis.policy}."
        yield _alert("redis-memory", "redis", message)


def about_purges(status: Status) -> Iterator[Alert]:
    if status.failing:
        message = f"{wording.count(status.backlog, 'purge')} waiting. {status.last_error}"
        yield _alert("purge-failing", "cdn", message)
