"""Django's request handling: two hooks that it doesn't offer, and some private state."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar, copy_context
from functools import partial, wraps
from typing import Any

from asgiref.sync import SyncToAsync
from django.core.handlers.base import BaseHandler
from django.http import HttpRequest, HttpResponseBase
from django.middleware.cache import UpdateCacheMiddleware
from django.utils.functional import LazyObject, empty


def veto_page_cache(forbids: Callable[[HttpRequest], bool]) -> None:
    """``cache_page`` stores a response before any middleware has seen it, so it must ask."""
    should_update = UpdateCacheMiddleware._should_update_cache  # type: ignore[attr-defined]

    @wraps(should_update)
    def unless_forbidden(self: Any, request: HttpRequest, response: HttpResponseBase) -> bool:
        return should_update(self, request, response) and not forbids(request)

    UpdateCacheMiddleware._should_update_cache = unless_forbidden  # type: ignore[attr-defined]


def around_all_middleware(
    begin: Callable[[HttpRequest], AbstractContextManager[object]],
    review: Callable[[HttpRequest, HttpResponseBase], None],
) -> None:
    """Middleware above ours may read a contract, set a cookie, rewrite a header or answer 304."""
    get_response, get_response_async = BaseHandler.get_response, BaseHandler.get_response_async

    @wraps(get_response)
    def reviewed(self: BaseHandler, request: HttpRequest) -> HttpResponseBase:
        with begin(request):
            response = get_response(self, request)
        review(request, response)
        return response

    @wraps(get_response_async)
    async def areviewed(self: BaseHandler, request: HttpRequest) -> HttpResponseBase:
        with begin(request):
            response = await get_response_async(self, request)
        review(request, response)
        return response

    BaseHandler.get_response = reviewed  # type: ignore[method-assign]
    BaseHandler.get_response_async = areviewed  # type: ignore[method-assign]


def close_through(response: Any, run: Callable[..., object]) -> None:
    """Have ``run`` call whatever closes the body that the response has now."""
    response._resource_closers[:] = [partial(run, close) for close in response._resource_closers]


def application_context() -> dict[ContextVar[Any], Any]:
    """The context, less asgiref's record of which threads are waiting, which soon goes stale."""
    return {
        variable: value
        for variable, value in copy_context().items()
        if variable.name != "asgiref.local" and variable is not SyncToAsync.deadlock_context
    }


def known_user(request: HttpRequest) -> object:
    """The user, if somebody has looked. Looking now would use the session."""
    user = vars(request).get("user")
    if issubclass(type(user), LazyObject) and user._wrapped is empty:  # type: ignore[union-attr]
        return None
    return user


def used_csp_nonce(request: HttpRequest) -> bool:
    # Django's lazy nonce is false until it is used. django-csp keeps its own in the same place.
    return bool(getattr(request, "_csp_nonce", None))


def used_csrf_token(request: HttpRequest) -> bool:
    # The value goes back to False once the cookie is set, but the key stays.
    return "CSRF_COOKIE_NEEDS_UPDATE" in request.META
