"""Reads and rewrites the headers that tell caches what they may keep."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from urllib.request import parse_http_list

from django.http import HttpResponseBase

CACHE_CONTROL = "Cache-Control"
#: Headers that some shared cache obeys in place of Cache-Control, with the value that stops it.
_OVERRIDES = {"surrogate-control": "no-store", "edge-control": "no-store", "x-accel-expires": "0"}


def _name(directive: str) -> str:
    return directive.partition("=")[0].strip().lower()


def directives(response: HttpResponseBase, header: str = CACHE_CONTROL) -> list[tuple[str, str]]:
    """Each directive's lower-case name and its argument. A name may come more than once."""
    found = parse_http_list(response.get(header, ""))
    return [(_name(each), each.partition("=")[2].strip(' "')) for each in found]


def overrides(response: HttpResponseBase) -> list[str]:
    """The response's headers that overrule Cache-Control, such as those of RFC 9213."""
    names = map(str.lower, response.headers)
    return [name for name in names if name in _OVERRIDES or name.endswith("-cache-control")]


def rewrite(response: HttpResponseBase, add: list[str], drop: Collection[str]) -> None:
    # Not patch_cache_control(): it can't drop a directive, and it splits quoted lists.
    gone = {*drop, *map(_name, add), ""}
    kept = [d for d in parse_http_list(response.get(CACHE_CONTROL, "")) if _name(d) not in gone]
    # Ours go first, where a quote that the view left open can't swallow them.
    response[CACHE_CONTROL] = ", ".join(add + kept)


def make_private(response: HttpResponseBase, *, no_store: bool) -> None:
    add = ["private", "no-store"] if no_store else ["private"]
    if response.get(CACHE_CONTROL, ours := ", ".join(add)) == ours:
        response[CACHE_CONTROL] = ours
    else:
        # must-understand lets a cache ignore no-store (RFC 9111, 5.2.2.3).
        rewrite(response, add, ["public", "s-maxage", *["must-understand"] * no_store])
    for name in overrides(response):
        response[name] = ", ".join([_OVERRIDES.get(name, "no-store"), *_esi(response, name)])


def make_public(response: HttpResponseBase, lifetimes: Mapping[str, int]) -> None:
    rewrite(response, ["public", *(f"{name}={n}" for name, n in lifetimes.items())], ())
    for name in overrides(response):
        if esi := _esi(response, name):
            response[name] = ", ".join([f"max-age={lifetimes['s-maxage']}", *esi])
        else:
            del response[name]


def _esi(response: HttpResponseBase, header: str) -> list[str]:
    """Surrogate-Control also switches on edge-side includes, without which the page is broken."""
    return [each for each in parse_http_list(response[header]) if "esi/" in each.lower()]


def limit_browser(response: HttpResponseBase, lifetimes: Mapping[str, int]) -> None:
    """Cut the lifetimes that the response has, or that a browser would work out for it."""
    present = {name for name, _ in directives(response)}
    if "Expires" in response or "Last-Modified" in response:  # RFC 9111, 4.2.1 and 4.2.2.
        present.add("max-age")
    if cut := [f"{name}={n}" for name, n in lifetimes.items() if name in present]:
        rewrite(response, cut, ())


def append(
    response: HttpResponseBase, header: str, ours: str, earlier: str, gap: str = ", "
) -> str:
    """Add to a list that others add to as well, in place of what was added ``earlier``."""
    present = response.get(header, "")
    if earlier and earlier in present:
        response[header] = present.replace(earlier, ours)
    else:
        response[header] = f"{present}{gap}{ours}" if present else ours
    return ours


def is_no_store(response: HttpResponseBase) -> bool:
    names = dict(directives(response))
    return "no-store" in names and "must-understand" not in names
