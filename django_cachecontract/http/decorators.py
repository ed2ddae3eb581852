from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import wraps
from inspect import isawaitable
from typing import Any, TypeVar, cast

from asgiref.sync import iscoroutinefunction
from django.core.exceptions import ImproperlyConfigured

from ..context import current_scope
from .conf import TOKEN
from .usage import Usage

View = TypeVar("View", bound=Callable[..., Any])

_NOT_TENANT_HEADERS = ("authorization", "cookie", "session", "user", "subdomain", "domain", "url")


def edge_cache(*, tenant_in: str) -> Callable[[View], View]:
    """Let shared caches keep the view's pages, for as long as the contracts that it read allow.

    ``tenant_in`` is what tells one tenant's request from another's: ``"host"``, ``"path"`` or the
    name of a request header. It decorates a function, a method or a class-based view.
    """
    tenant_headers = _tenant_headers(tenant_in)

    def decorate(view: Any) -> Any:
        if isinstance(view, type):
            view.dispatch = decorate(view.dispatch)  # type: ignore[attr-defined]
            return view

        def called(*args: Any, **kwargs: Any) -> Any:
            scope = current_scope.get()
            usage = Usage.of(scope.request if scope else None)
            if usage is None:  # Called without the middleware, as a unit test does.
                return view(*args, **kwargs)
            usage.tenant_headers = (*(usage.tenant_headers or ()), *tenant_headers)
            result = view(*args, **kwargs)
            # An async class's dispatch() is a plain function that returns a coroutine.
            return _offer_later(usage, result) if isawaitable(result) else _offer(usage, result)

        async def awaited(*args: Any, **kwargs: Any) -> Any:
            return await called(*args, **kwargs)

        return wraps(view)(awaited if iscoroutinefunction(view) else called)

    return cast("Callable[[View], View]", decorate)


def _offer(usage: Usage, response: Any) -> Any:
    # A view that answers 304 by itself hasn't read what the page was built from.
    usage.offered = None if getattr(response, "status_code", None) == 304 else response
    return response


async def _offer_later(usage: Usage, result: Awaitable[Any]) -> Any:
    return _offer(usage, await result)


def _tenant_headers(tenant_in: object) -> tuple[str, ...]:
    name = tenant_in.strip() if isinstance(tenant_in, str) else ""
    if name.lower() in ("host", "path"):
        return ()  # Every cache keys by both.
    # An underscore is the spelling of request.META. No header by that name reaches Django.
    if not TOKEN.fullmatch(name) or "_" in name or name.lower() in _NOT_TENANT_HEADERS:
        raise ImproperlyConfigured(
            f"edge_cache() got tenant_in={tenant_in!r}. Give 'host', 'path', or the name of a "
            "request header that holds the tenant and no credentials, such as 'X-Tenant'."
        )
    return (name,)
