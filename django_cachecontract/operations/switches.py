"""Explains which switch decides how a contract is served, and to whom."""

from __future__ import annotations

from collections.abc import Mapping

from django.db import router
from django.db.models import Model, QuerySet

from ..context import bypass
from ..contracts import registry
from ..contracts.contract import Contract
from ..contracts.shares import is_in_share
from ..models import Switch

#: A mode and a percentage, by label.
Switches = Mapping[str, tuple[str, int]]
MAX_TENANTS_NAMED, MAX_TENANTS_COUNTED = 20, 100_000
_ON = (Switch.Mode.ON.value, 100)


def explain(contract: Contract | None, switches: Switches) -> list[str]:
    """In sentences. With no contract, what the switch for every contract leaves undecided."""
    every = switches.get(Switch.ALL, _ON)
    if contract is None:
        own = [f"{label} is {_words(it)}" for label, it in switches.items() if label != Switch.ALL]
        found = [f"The switch for every contract is {_words(every)}."]
        if own:
            more = f", and {len(own) - 5:,} more" if len(own) > 5 else ""
            found.append(
                f"Contracts' own switches still apply: {'; '.join(sorted(own)[:5])}{more}."
            )
        return found
    chosen = switches.get(contract.label, _ON)
    mode = next(m for m in ("off", "shadow", "on") if m in (every[0], chosen[0]))
    percent = 100 if mode == "off" else min(every[1], chosen[1])
    found = [f"{contract.label} is {_words((mode, percent))}."]
    if every != _ON:
        found.append(
            f"Its own switch is {_words(chosen)}, and the switch for every contract is "
            f"{_words(every)}. The more cautious applies."
        )
    elif chosen != _ON:
        found.append("Its own switch says so.")
    return found + ([who_is_in(contract, percent)] if percent < 100 else [])


def _words(switch: tuple[str, int]) -> str:
    mode, percent = switch
    share = f" for {percent}% of tenants" if percent < 100 else ""
    return {"on": f"on{share}", "shadow": f"in shadow mode{share}"}.get(mode, "off")


def who_is_in(contract: Contract, percent: int) -> str:
    if not contract.scoped:
        place = "in" if is_in_share(contract.label, "", percent) else "out"
        return (
            f"Its entries belong to no tenant, so it is wholly in or out, and it is {place}. "
            "Where tenants are schemas, each schema is in or out."
        )
    if (model := registry.tenant_model()) is None:
        return "There is no tenant model, so the tenants that are in can't be listed."
    with bypass():
        rows: QuerySet[Model] = QuerySet(model, using=router.db_for_write(model))
        every = list(rows.order_by("pk").values_list("pk", flat=True)[:MAX_TENANTS_COUNTED])
    chosen = [pk for pk in every if is_in_share(contract.label, pk, percent)]
    first = "the first " if len(every) == MAX_TENANTS_COUNTED else ""
    named = ", ".join(map(str, chosen[:MAX_TENANTS_NAMED])) or "none"
    more = ", \N{HORIZONTAL ELLIPSIS}" if len(chosen) > MAX_TENANTS_NAMED else "."
    return f"Tenants that are in, {len(chosen):,} of {first}{len(every):,}: {named}{more}"
