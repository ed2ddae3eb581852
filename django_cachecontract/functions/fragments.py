"""Renders a template fragment so that what is kept has seen only what its key holds."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, NoReturn

from django.template import Context, NodeList
from django.urls import get_script_prefix, get_urlconf
from django.utils.functional import SimpleLazyObject
from django.utils.translation import get_language

from ..compat.interrupts import is_interruption
from ..reads.observation import Computation
from ..reads.outcomes import Reason
from ..reads.source import computing

_BUILTINS = {"True", "False", "None"}
#: Tags fetch these whether or not they will use them, as a loop does the loop around it.
_HANDED_ON = {"forloop", "request"}


def surroundings(context: Context) -> tuple[object, ...]:
    """What changes the output of Django's own tags and filters without being a variable.

    The time zone does too, but every computed value varies by that.
    """
    return (
        context.autoescape,
        context.use_l10n,
        context.use_tz,
        get_language(),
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


def render(nodes: NodeList, page: Context, given: Mapping[str, Any]) -> str:
    """A fragment that turns out to use the page's own variables is rendered, but not kept."""
    computation = computing.get()
    if isinstance(computation, Computation):
        enclosure = _Enclosure(page, given)
        try:
            html = _render(nodes, enclosure)
        except Exception as error:
            if not enclosure.refused or is_interruption(error):
                raise
        if not enclosure.refused:  # {% if %} swallows the errors in its operands.
            return html
        computation.refuse(Reason.UNKEYABLE, _advice(enclosure.refused[0]))
    with page.update(dict(given)):
        return _render(nodes, page)


def _render(nodes: NodeList, context: Context) -> str:
    with context.render_context.push():  # {% cycle %} and the like start afresh.
        return str.__str__(nodes.render(context))  # A hit needn't copy plain text.


def _advice(name: str) -> str:
    if name in ("csrf_token", "csp_nonce", "request"):
        return f"It uses {name!r}, which differs for each visitor. Move that part out."
    return f"It uses {name!r}. Add `with {name}={name}`, or pass just the part that it needs."


class _NotGiven(Exception):
    """Stops a rendering that has reached for a variable which the key doesn't hold."""


class _Trap(SimpleLazyObject):  # type: ignore[type-arg]
    """Stands for a variable of the page. A tag may hand it on, but raises if it looks inside."""


class _Enclosure(Context):
    def __init__(self, page: Context, given: Mapping[str, Any]) -> None:
        outside = {"csrf_token", *map(str, page.flatten())} - _BUILTINS
        self.traps = {name: _Trap(partial(self.refuse, name)) for name in outside}
        super().__init__(self.traps, page.autoescape, page.use_l10n, page.use_tz)
        self.update(dict(given))
        self.refused: list[str] = []
        self.template, self.template_name = page.template, page.template_name
        self.render_context = page.render_context
        if hasattr(page, "request"):
            self.request = _RequestTrap(partial(self.refuse, "request"), _current_app(page))

    def __getitem__(self, name: Any) -> Any:
        try:
            value = super().__getitem__(name)
        except KeyError:
            # The next page may have it, and would be served a result that ignores it. Inclusion
            # tags and `only` drop the traps along with the page, so they can't miss anything.
            if any(each is self.traps for each in self.dicts):
                self.refuse(name)
            raise
        if type(value) is _Trap and name not in _HANDED_ON:
            self.refuse(name)  # At once, since a trap wouldn't notice `is None`.
        return value

    def refuse(self, name: str) -> NoReturn:
        self.refused.append(name)
        raise _NotGiven(name)


class _RequestTrap:
    def __init__(self, refuse: Any, current_app: str | None) -> None:
        self._refuse, self.current_app = refuse, current_app

    def __getattr__(self, name: str) -> Any:
        return self._refuse()
