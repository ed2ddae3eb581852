"""A contract in plain words, for design review and for whoever is on call."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, fields

from django import db
from django.db import connections, router
from django.db.models import Q, QuerySet

from ..backends.redis.client import redis_client
from ..conf import config
from ..contracts import registry
from ..contracts.contract import Contract, as_tuple
from ..contracts.model_contract import MAX_LIST_ROWS, ModelContract
from ..contracts.queries_contract import QueriesContract
from ..freshness.database import open_database
from ..monitoring import statistics
from ..planning.plans import plan_for
from ..planning.tables import table_name
from .arguments import ContractReference, find_contract


@dataclass(frozen=True, kw_only=True)
class Card:
    label: str
    owner: str
    source: str
    key: str
    scope: str
    version: str
    #: These five are in seconds.
    ttl: float
    negative_ttl: float
    max_stale: float
    #: For how long a process trusts its last check for changes. 0 means for one scope.
    check_every: float
    #: The bound for triggers, procedures, COPY and other programs.
    outside_bound: float
    invalidated_by: tuple[str, ...]
    size: str
    stampede_defence: str
    failure_behaviour: str
    approval: str
    #: None until the statistics hold a write.
    reads_per_write: float | None

    def rows(self) -> list[tuple[str, str]]:
        """Each term's title and text."""
        measured = self.reads_per_write
        texts = {
            "ttl": f"{self.ttl:g} s",
            "negative_ttl": f"{self.negative_ttl:g} s",
            "max_stale": f"{self.max_stale:g} s",
            "check_every": f"every {self.check_every:g} s"
            if self.check_every
            else "in every scope",
            "outside_bound": f"{self.outside_bound:g} s",
            "invalidated_by": "; ".join(self.invalidated_by) or "no write",
            "reads_per_write": "not measured yet" if measured is None else f"{measured:,.1f}",
        }
        return [
            (
                _TITLES.get(term.name) or term.name.replace("_", " ").capitalize(),
                texts.get(term.name) or getattr(self, term.name),
            )
            for term in fields(self)[1:]
        ]

    def as_markdown(self) -> str:
        return in_markdown(self.label, self.rows())


def in_markdown(label: str, rows: list[tuple[str, str]]) -> str:
    lines = [f"| {title} | {_as_text(text)} |" for title, text in rows]
    return "\n".join([f"## `{label}`", "", "| Term | Value |", "|---|---|", *lines])


_TITLES = {
    "ttl": "TTL",
    "negative_ttl": "TTL of a miss",
    "max_stale": "Bound",
    "check_every": "Checks for changes",
    "outside_bound": "Bound for outside writers",
}


def _as_text(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(text.split()))


def card(contract: ContractReference) -> Card:
    contract = find_contract(contract)
    approval = f"approved by {contract.approved_by}" if contract.approved_by else "none needed"
    return Card(
        label=contract.label,
        owner=contract.owner,
        source=", ".join(_source(contract)),
        key=_key(contract),
        scope=", ".join(_scope(contract)),
        version=contract.version,
        ttl=contract.ttl,
        negative_ttl=contract.negative_ttl,
        max_stale=contract.max_stale,
        check_every=contract.check_every,
        outside_bound=_outside_bound(contract),
        invalidated_by=tuple(_invalidated_by(contract)),
        size=", ".join(_size(contract)),
        stampede_defence=", ".join(_stampede_defence(contract)),
        failure_behaviour=_failure_behaviour(contract),
        approval=f"sensitive, {approval}" if contract.sensitive else approval,
        reads_per_write=_reads_per_write(contract),
    )


def skipped() -> dict[str, str]:
    """The models that ``QUERIES`` matches and that aren't cached, each with the reason."""
    policy = registry.policy()
    found = {model._meta.label: reason for model, reason in policy.skipped.items()}
    with suppress(db.Error):  # A design review may have no database.
        for model in policy.by_wildcard:
            database, state = open_database(router.db_for_write(model))
            facts = database.table(state, table_name(model._meta.db_table))
            if facts and facts.is_view:
                found[model._meta.label] = "It is a view."
            elif facts and facts.written_by_triggers:
                found[model._meta.label] = "The database's own triggers write to it."
    return dict(sorted(found.items()))


def skipped_as_markdown(reasons: dict[str, str]) -> str:
    lines = [f"| {_as_text(model)} | {_as_text(why)} |" for model, why in reasons.items()]
    return "\n".join(["## Left out of `QUERIES`", "", "| Model | Why |", "|---|---|", *lines])


def _source(contract: Contract) -> Iterator[str]:
    if isinstance(contract, QueriesContract):
        yield f"the ORM's queries on {contract.model._meta.label}"
        return
    if not isinstance(contract, ModelContract):
        yield "a computed value"
        return
    kind = "one row" if contract.is_row else "a list" if contract.is_list else "a value from rows"
    yield f"{kind} of {contract.model._meta.label}"
    if manager := contract.declaration.manager:
        yield f"through the manager {manager}"
    if condition := contract.declaration.condition:
        yield f"where {_in_words(condition)}"
    if deferred := as_tuple(getattr(contract.declaration, "defer", ())):
        yield f"without {' and '.join(deferred)}"
    if contract.select_related:
        yield f"joined with {' and '.join(contract.select_related)}"


def _in_words(condition: object) -> str:
    if isinstance(condition, QuerySet):  # Its repr() would run it, and show its rows.
        return f"(a query on {condition.model._meta.label})"
    if not isinstance(condition, Q):
        return re.sub(r"<[^<>]* at 0x\w+>", "a query", repr(condition))
    parts = []
    for part in condition.children:
        text = f"{part[0]}={_in_words(part[1])}" if isinstance(part, tuple) else _in_words(part)
        parts.append(f"({text})" if isinstance(part, Q) and len(part) > 1 else text)
    text = f" {condition.connector.lower()} ".join(parts)
    return f"not ({text})" if condition.negated else text


def _key(contract: Contract) -> str:
    if isinstance(contract, QueriesContract):
        return "each query's SQL and parameters"
    if not isinstance(contract, ModelContract):
        return "its arguments"
    return ", ".join(part.field.name for part in contract.key_fields) or "none"


def _scope(contract: Contract) -> Iterator[str]:
    by_field = f" ({contract.tenant})" if contract.model else ""
    yield f"per tenant{by_field}" if contract.scoped else "shared by all tenants"
    if isinstance(contract, QueriesContract) and contract.tenant_is_inferred:
        yield "by its foreign keys"
    for by in contract.vary:
        yield f"per {getattr(by, '__name__', by)}"


def _invalidated_by(contract: Contract) -> Iterator[str]:
    if isinstance(contract, QueriesContract):
        table = table_name(contract.model._meta.db_table)
        yield f"writes to {table}, or to a table that a query joins, that can affect the query"
    elif not isinstance(contract, ModelContract):
        yield "writes to what it was seen to read"
    reads: dict[str, set[str] | None] = {}
    for watch in plan_for(contract, connections[contract.alias]).watches:
        known = reads.get(watch.table, set())
        reads[watch.table] = None if known is None or not watch.reads else {*known, *watch.reads}
    for table, columns in sorted(reads.items()):
        yield f"writes to {table}" + (f" ({', '.join(sorted(columns))})" if columns else "")


def _outside_bound(contract: Contract) -> float:
    if contract.outside_writers:
        return contract.max_stale
    # An expired value may still be served stale.
    may_be_stale = contract.stale_if_error or contract.stale_while_revalidate
    return contract.ttl + contract.max_stale * (may_be_stale and not contract.changes_with_time)


def _size(contract: Contract) -> Iterator[str]:
    yield f"up to {contract.max_bytes:,} bytes per entry"
    if isinstance(contract, ModelContract) and contract.is_list:
        yield f"up to {contract.limit or MAX_LIST_ROWS:,} rows"


def _stampede_defence(contract: Contract) -> Iterator[str]:
    yield f"one load per key {'across processes' if redis_client() else 'in each process'}"
    yield "early refresh"
    yield f"at most {config().MAX_CONCURRENT_LOADS} loads at once per process"
    for term in ("stale_while_revalidate", "refresh_ahead", "write_through", "existence_filter"):
        if getattr(contract, term, False):
            yield term


def _failure_behaviour(contract: Contract) -> str:
    failed_load = "raises the error"
    if contract.stale_if_error:
        failed_load = f"serves a value up to {contract.max_stale:g} s old, or else {failed_load}"
    return (
        f"Reads the database whenever it can't be sure of the bound. A failed load {failed_load}."
    )


def _reads_per_write(contract: Contract) -> float | None:
    try:
        week = statistics.summary(contract.label)
    except db.Error:  # A design review may have no database.
        return None
    return week.reads / week.writes if week.writes else None
