"""The values that keep users, locales, roles and time zones apart."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from inspect import signature

from django.utils.timezone import get_current_timezone, get_default_timezone
from django.utils.translation import get_language

from ..context import Scope
from ..contracts.contract import Contract
from ..contracts.keys import stable_identity
from ..exceptions import InvalidKey


def values(contract: Contract, scope: Scope) -> tuple[str, ...]:
    found = []
    for by in contract.vary:
        if by == "locale":
            value: object = get_language()
        elif by == "user":
            value = _user(contract, scope)
        else:
            assert callable(by)
            value = by(_request(contract, scope)) if _takes_request(by) else by()
        found.append(stable_identity(value, f"What {contract.label} varies by"))
    # The ORM's date lookups and functions follow the active time zone, without saying so.
    if contract.is_computed and (zone := get_current_timezone()) is not get_default_timezone():
        found.append(str(zone))
    return tuple(found)


def _user(contract: Contract, scope: Scope) -> object:
    user = scope.user if scope.user is not None else getattr(scope.request, "user", None)
    if user is None:
        raise InvalidKey(
            f"{contract.label} varies by user, but there is none. Read it in a request with "
            "request.user, or inside scope(user=...)."
        )
    if not getattr(user, "is_authenticated", True):
        return None
    return str(getattr(user, "pk", user))


def _request(contract: Contract, scope: Scope) -> object:
    if scope.request is None:
        raise InvalidKey(
            f"{contract.label} varies by a function of the request, but there is none."
        )
    return scope.request


@cache
def _takes_request(function: Callable[..., object]) -> bool:
    parameters = signature(function).parameters.values()
    return any(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
