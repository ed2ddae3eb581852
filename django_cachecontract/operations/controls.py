"""What an operator can do to a running cache. Each goes through the outbox, like a write.

A name that isn't known raises ``LookupError``, any other bad argument ``ValueError``, and a part
that is out of reach ``OperationFailed``.
"""

from __future__ import annotations

import secrets

from django.db.transaction import atomic

from .. import clock
from ..backends.connection_state import ConnectionState
from ..capture.delivery import publish
from ..conf import suggest
from ..contracts import registry
from ..contracts.queries_contract import QueriesContract
from ..counters.contract import counters
from ..freshness.database import Database
from ..freshness.listing import LISTING_DELAY
from ..models import ListedWatch, Switch
from ..planning.changes import Change
from ..planning.dependency_keys import EVERYTHING, SWITCHES, purge_key
from .arguments import ANY_TENANT, ContractReference, find_contract, find_key, find_tenant
from .databases import OperationFailed, on_each
from .erasing import erase

__all__ = ["OperationFailed", "erase", "keys_to_purge", "purge", "reset", "set_switch", "switches"]


def set_switch(label: ContractReference | None, mode: str, percent: int | str = 100) -> None:
    """Put a contract, or with None all of them, in a mode, for a stable share of the tenants."""
    chosen, share = str(mode).strip().lower(), str(percent).strip().removesuffix("%")
    if chosen not in Switch.Mode.values:
        raise ValueError(f"There is no mode {mode!r}. {suggest(mode, Switch.Mode.values)}")
    if not share.isdecimal() or int(share) > 100:
        raise ValueError(f"The percentage must be a whole number from 0 to 100, not {percent!r}.")
    if chosen == Switch.Mode.OFF and int(share) < 100:
        raise ValueError("A contract is off for every tenant. For some of them, use a canary.")
    name = switch_name(label)
    if name in counters() and (chosen == Switch.Mode.SHADOW or int(share) < 100):
        raise ValueError(f"{name} is a counter, which can only be disabled or enabled.")

    def store(database: Database, state: ConnectionState) -> None:
        rows = Switch.objects.using(database.alias)
        with atomic(using=database.alias):
            with state.untracked():
                # Writing first takes SQLite's lock before the transaction has read anything.
                was_shadowed = rows.filter(contract=name, mode=Switch.Mode.SHADOW).delete()[0]
                rows.filter(contract=name).delete()
                if (chosen, int(share)) != (Switch.Mode.ON, 100):
                    values = {"mode": chosen, "percent": share, "revision": secrets.randbits(40)}
                    rows.update_or_create(values, contract=name)
            changed = [SWITCHES]
            if was_shadowed and chosen != Switch.Mode.SHADOW:
                # Shadow mode may have found entries wrong, in processes that haven't said so yet.
                changed.append(EVERYTHING if name == Switch.ALL else purge_key(name))
            publish(state, Change.of_keys("SWITCH", *changed))

    on_each(store)


def switch_name(label: ContractReference | None) -> str:
    if label is None or label == Switch.ALL:
        return Switch.ALL
    try:
        return find_contract(label, or_counter=True).label
    except LookupError:
        if label in switches():  # It outlived its contract, and must be possible to clear.
            return str(label)
        raise


def switches() -> dict[str, tuple[str, int]]:
    """The mode and percentage of each label that isn't simply on. ``"*"`` stands for all."""
    found = on_each(lambda database, state: database.catalog.switches)
    return {label: switch for each in found.values() for label, switch in each.items()}


def purge(
    contract: ContractReference | None = None, tenant: object = None, key: object = None
) -> None:
    """Invalidate a key, a contract, a tenant or everything. A key of several values is a tuple."""
    change = Change.of_keys("PURGE", *keys_to_purge(contract, tenant, key))
    on_each(lambda database, state: publish(state, change))


def keys_to_purge(contract: ContractReference | None, tenant: object, key: object) -> list[bytes]:
    found = None if contract is None else find_contract(contract, or_counter=True)
    tenant_id, key_id = find_tenant(tenant, found), None
    if key is not None:
        if found is None:
            raise ValueError("To purge a key, name its contract.")
        if found.scoped and tenant_id is None:
            raise ValueError(f"To purge a key of {found.label}, name its tenant.")
        key_id = found.identify(find_key(found, key))[1]
    if isinstance(found, QueriesContract) and tenant_id is not None:
        return [purge_key(found.label, tenant_id), purge_key(found.label, ANY_TENANT)]
    if found:
        return [purge_key(found.label, tenant_id, key_id)]
    if tenant_id is None:
        return [EVERYTHING]
    own = [purge_key(tenant=tenant_id), purge_key(tenant=ANY_TENANT)]
    # With no tenant model, the tenant may be a schema, whose entries are among the SHARED ones.
    return own if registry.tenant_model() else [*own, purge_key(tenant=None)]


def reset(*, unlist: bool = False) -> int:
    """Invalidate everything. ``unlist`` drops other releases' watches, and returns how many."""

    def invalidate(database: Database, state: ConnectionState) -> int:
        dropped = 0
        with atomic(using=database.alias):
            if unlist:
                database.plans.complete(state)
                own = [watch.id for watch in database.catalog.own]
                with state.untracked():
                    rows = ListedWatch.objects.using(database.alias)
                    dropped = rows.exclude(digest__in=own).delete()[0]
            publish(state, Change.of_keys("RESET", EVERYTHING))
        return dropped

    dropped = sum(on_each(invalidate).values())
    if dropped:
        # A release that is running after all lists its watches again. What it was loading
        # meanwhile may have missed a write.
        clock.sleep(2 * LISTING_DELAY)
        purge()
    return dropped
