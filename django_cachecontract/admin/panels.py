"""The tiles, rankings and lists of facts that the pages are made of."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from django.template.defaultfilters import filesizeformat
from django.utils.text import Truncator

from ..monitoring import health, periods, probes, shapes, wording
from ..monitoring.figures import DEFENCES, TOP, Figures, ranked

_USUAL_MISSES = ("cold", "expired", "invalidated", "evicted", "too large")


class Tile(NamedTuple):
    title: str
    value: str
    note: str


class Rank(NamedTuple):
    name: str
    note: str
    amount: str
    width: str


def tiles(whole: Figures, contracts: list[health.ContractHealth]) -> list[Tile]:
    totals = whole.totals()
    worst = max(contracts, key=lambda each: each.worst_stale, default=None)
    ages = [contract.audit_age for contract in contracts if contract.audit_age is not None]
    staleness = "no stale value was served"
    if worst and (totals.stale or worst.worst_stale):
        served = wording.count(totals.stale, "stale serve")
        staleness = f"of {wording.duration(worst.max_stale)} allowed, {served}"
        staleness += f"; the worst by {worst.label}" if len(contracts) > 1 else ""
    reads = f"{totals.hits:,} of {wording.count(totals.attempts, 'read')}"
    if on_purpose := totals.reads - totals.attempts:
        reads += f"; {on_purpose:,} opted out"
    return [
        Tile("Hit rate", wording.percent(totals.hit_rate), reads),
        Tile(
            "Database time saved",
            wording.duration(sum(contract.seconds_saved for contract in contracts)),
            f"estimated; {wording.duration(totals.load_micros / 1e6)} spent on loads",
        ),
        Tile("Worst staleness", wording.duration(worst.worst_stale if worst else 0), staleness),
        Tile(
            "Audits",
            f"{whole['audit_wrong']:,} wrong" if whole["audit_checked"] else wording.UNKNOWN,
            f"{_audited(whole)}; the latest {wording.duration(round(min(ages)))} ago"
            if ages
            else "none has run yet",
        ),
    ]


def infrastructure(report: health.Report) -> dict[str, list[tuple[str, str]]]:
    found = {}
    for database in report.databases:
        if database.error or not database.caches:
            state = f"Raised {database.error}" if database.error else "Not cached: it has no outbox"
            facts = [("State", state)]
        else:
            facts = [
                ("Outbox backlog", wording.count(database.backlog, "change")),
                ("Oldest waiting", wording.duration(database.backlog_age)),
            ]
            if report.redis:
                facts.append(("Watermark age", wording.duration(database.watermark_age)))
        found[f"Database: {database.alias}"] = facts
    if (redis := report.redis) is None:
        found["Redis"] = [("Mode", "Embedded, with no Redis")]
    else:
        found["Redis"] = [("Breaker", "Open" if redis.breaker_open else "Closed")]
        if redis.error:
            found["Redis"].append(("State", f"Not answering: {redis.error}"))
        elif redis.used_memory:
            limit = f" of {filesizeformat(redis.max_memory)}" if redis.max_memory else ", no limit"
            found["Redis"] += [
                ("Memory", f"{filesizeformat(redis.used_memory)}{limit}"),
                ("Evictions", f"{redis.evicted_keys:,} ({redis.policy})"),
            ]
    if purges := report.purges:
        last = purges.last_success
        since = max(0, periods.now() - last.timestamp()) if last else None
        found["CDN purges"] = [
            ("State", f"Failing: {purges.last_error}" if purges.failing else "Working"),
            ("Waiting", f"{purges.backlog:,}"),
            ("Last success", "Never" if since is None else f"{wording.duration(since)} ago"),
        ]
    return found


def misses(whole: Figures) -> list[Rank]:
    missed = dict.fromkeys(_USUAL_MISSES, 0) | whole.under("miss:")
    bypasses = {"bypassed": 0} | whole.under("bypass:")
    reasons = {(why.capitalize(), ""): count for why, count in missed.items()} | {
        ("Bypassed", "bypass()" if why == "bypassed" else why): n for why, n in bypasses.items()
    }
    return _ranks(reasons, len(reasons))


def rankings(whole: Figures, *, counts_all_writes: bool) -> dict[str, list[Rank]]:
    writes = {}
    for name, count in whole.under("write:").items():
        table_name, verb, precision = name.rsplit(":", 2)
        writes[f"{verb} {table_name}", "table-wide" if precision == "table" else ""] = count
    keys = {}
    for name, count in whole.keys.items():
        digest, _, tenant = name.partition(" ")
        keys[digest, tenant and f"tenant {tenant}"] = count
    return {
        "Why it missed": misses(whole),
        **({"Writes that invalidate it": _ranks(writes)} if writes or counts_all_writes else {}),
        "Hottest keys": _ranks(keys),
        "Busiest tenants": _ranks({(f"Tenant {t}", ""): n for t, n in whole.tenants.items()}),
    }


def _ranks(counts: Mapping[tuple[str, str], int], limit: int = TOP) -> list[Rank]:
    most = max(counts.values(), default=0) or 1
    return [Rank(*name, f"{n:,}", f"{n / most:.1%}") for name, n in ranked(counts)[:limit]]


def query_shapes(whole: Figures) -> list[dict[str, str]]:
    found = []
    for shape in shapes.busiest(whole):
        parts = [wording.count(shape.hits, "hit"), f"{shape.misses:,} missed"]
        parts += [f"{n:,} invalidated by {table}" for table, n in ranked(shape.invalidated_by)]
        parts += [f"{n:,} not cached: {why}" for why, n in ranked(shape.uncached)]
        # The list of columns is long, and says the least.
        head, keyword, rest = shape.text.partition(" FROM ")
        outline = (
            f"SELECT \N{HORIZONTAL ELLIPSIS}{keyword}{rest}"
            if rest and len(head) > 60
            else shape.text
        )
        found.append(
            {
                "outline": Truncator(outline.replace('"', "").replace("`", "")).chars(300),
                "figures": "; ".join(parts),
                "text": shape.text,
            }
        )
    return found


def entries(label: str, whole: Figures) -> list[tuple[str, str]]:
    def size(value: float | None) -> str:
        return filesizeformat(value) if value else wording.UNKNOWN

    facts = [
        ("Mean size, serialised", size(whole["stored_bytes"] / (whole["stored"] or 1))),
        ("Largest, in memory", size(whole.peaks.get("largest"))),
        ("Most keys in one process", wording.number(whole.peaks.get("keys"))),
    ]
    if (in_redis := probes.keys_in_redis(label)) is not None:
        facts.append(("Keys in Redis, estimated", f"{in_redis:,}"))
    return facts


def loads(whole: Figures) -> list[tuple[str, str]]:
    always = {
        "load_errors": "Failed loads",
        "refresh_failed": DEFENCES["refresh_failed"],
        "store_failed": "Values that Redis didn't take",
    }
    titles = always | {name: title for name, title in DEFENCES.items() if whole[name]}
    return [(title, f"{whole[name]:,}") for name, title in titles.items()]


def checks(whole: Figures) -> list[tuple[str, str]]:
    facts = [("Audits", _audited(whole))]
    if fields := whole.under("audit_wrong:"):
        facts.append(("Fields that differed", ", ".join(sorted(fields))))
    if (shadow := health.Shadow.of(whole)).reads:
        facts.append(("Shadow mode", str(shadow)))
    return facts


def _audited(whole: Figures) -> str:
    return f"{whole['audit_checked']:,} checked, {whole['audit_wrong']:,} wrong"
