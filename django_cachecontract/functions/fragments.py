"""Renders a template fragment so that it can see only what its key holds."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, NoReturn

from django.template import Context, NodeList
from django.urls import get_script_prefix, get_urlconf
from django.utils.functional import SimpleLazyObject
from django.utils.timezone import get_current_timezone_name
from django.utils.translation import get_language

from ..exceptions import UndeclaredDependency

_BUILTINS = {"True", "False", "None"}


def surroundings(context: Context) -> tuple[object, ...]:
    """What changes the output of Django's own tags and filters without being a variable."""
    return (
        context.autoescape,
        context.use_l10n,
        context.use_tz,
        get_language(),
        get_current_timezone_name(),
        get_script_prefix(),
        str(get_urlconf()),
        _current_app(context),
    )


def _current_app(context: Context) -> str | None:
    """As ``{% url %}`` works it out."""
    request = getattr(context, "request", None)
    app: str | None = getattr(request, "current_app", "")
    return (
        app if app != "" else getattr(getattr(request, "resolver_match", None), "namespace", None)
    )


def render_alone(label: str, nodes: NodeList, context: Context, given: Mapping[str, Any]) -> str:
    """Any other variable of the page raises when it is used, rather than render as nothing."""
    refused: list[UndeclaredDependency] = []

    def refuse(name: str) -> NoReturn:
        advice = f"Add `with {name}={name}`, or pass just the part that it needs."
        if name in ("csrf_token", "csp_nonce", "request"):
            advice = "That differs for each visitor: move it out, or pass just the part needed."
        refused.append(UndeclaredDependency(f"The fragment {label} uses {name!r}. {advice}"))
        raise refused[0]

    outside = {"csrf_token", *map(str, context.flatten())} - _BUILTINS
    traps = {name: SimpleLazyObject(partial(refuse, name)) for name in outside}
    inner: Any = context.new({**traps, **given})
    if hasattr(context, "request"):
        inner.request = _RequestTrap(partial(refuse, "request"), _current_app(context))
    with inner.render_context.push():  # {% cycle %} and the like start afresh.
        html = nodes.render(inner)
    if refused:  # {% if %} swallows the errors in its operands.
        raise refused[0]
    return html


class _RequestTrap:
    def __init__(self, refuse: Any, current_app: str | None) -> None:
        self._refuse, self.current_app = refuse, current_app

    def __getattr__(self, name: str) -> Any:
        return self._refuse()
