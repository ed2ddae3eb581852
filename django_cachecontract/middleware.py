"""Gives each request one scope and its tenant, and its response the headers that follow."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache, partial
from inspect import isawaitable
from typing import Any

from asgiref.sync import async_to_sync, iscoroutinefunction, markcoroutinefunction, sync_to_async
from django.conf import settings
from django.http import HttpRequest, HttpResponseBase
from django.utils.module_loading import import_string

from . import lifecycle
from .compat import pages
from .conf import config
from .context import LazyTenant, Scope, current_scope, current_tenant, query_block
from .http import responses
from .http.usage import Usage
from .queries import activation


class CacheContractMiddleware:
    sync_capable = async_capable = True

    def __init__(self, get_response: Callable[[HttpRequest], Any]) -> None:
        self.get_response = get_response
        self._is_async = iscoroutinefunction(get_response)
        if self._is_async:
            markcoroutinefunction(self)

    def __call__(self, request: HttpRequest) -> Any:
        if self._is_async:
            return self._acall(request)
        with _Visit(request) as visit, _tenant_of(request):
            if lifecycle.needs_early_check():
                lifecycle.check_early(visit.scope)
            response = self.get_response(request)
            responses.finish(request, visit.usage, response)
        if visit.has_chores():
            lifecycle.do_chores()
        return response

    async def _acall(self, request: HttpRequest) -> HttpResponseBase:
        with _Visit(request) as visit, _tenant_of(request):
            if lifecycle.needs_early_check():
                await sync_to_async(lifecycle.check_early)(visit.scope)
            response: HttpResponseBase = await self.get_response(request)
            responses.finish(request, visit.usage, response)
        if visit.has_chores():
            await sync_to_async(lifecycle.do_chores)()
        return response


def is_installed() -> bool:
    return _includes_ours(tuple(settings.MIDDLEWARE or ()))


@cache
def _includes_ours(paths: tuple[str, ...]) -> bool:
    for path in paths:
        with suppress(ImportError):
            found = import_string(path)
            if isinstance(found, type) and issubclass(found, CacheContractMiddleware):
                return True
    return False


@cache  # Tests that change INSTALLED_APPS make apps ready again.
def ready() -> None:
    activation.ready()
    pages.veto_page_cache(responses.forbids_page_cache)
    pages.around_all_middleware(_begin_visit, responses.review)


def _begin_visit(request: HttpRequest) -> AbstractContextManager[object]:
    """Opens the scope ahead of all middleware, since what those above ours read shapes pages."""
    return _Visit(request) if is_installed() else nullcontext()


class _Visit:
    """A request's scope, for the length of a ``with`` block. An inner one joins the outer."""

    __slots__ = ("_block", "_is_first", "_tokens", "scope", "usage")

    def __init__(self, request: HttpRequest) -> None:
        parent, usage = current_scope.get(), Usage.of(request)
        if parent and usage and parent.request is request:
            self.scope, self.usage, self._is_first = parent, usage, False
            self._block = query_block.get()
        else:
            self.usage, self._is_first = Usage(request, parent.observer if parent else None), True
            self.scope = Scope(parent, request, self.usage)
            self.scope.user = None  # Not that of a scope around the request, as in a test.
            self._block = activation.block_for(request, self.scope)

    def __enter__(self) -> _Visit:
        self._tokens = current_scope.set(self.scope), query_block.set(self._block)
        return self

    def __exit__(self, *exc_info: object) -> None:
        query_block.reset(self._tokens[1])
        current_scope.reset(self._tokens[0])
        if self._is_first:
            self.usage.has_left = True
            if self._block:
                self._block.close()

    def has_chores(self) -> bool:
        """A request that had nothing to do with the cache doesn't pay for its upkeep."""
        usage, written = self.usage, self.scope.written
        return bool(usage.scopes or usage.privacy or written or written is None) and (
            lifecycle.has_chores()
        )


@contextmanager
def _tenant_of(request: HttpRequest) -> Iterator[None]:
    resolver = config().TENANT_RESOLVER
    find = partial(_resolve, resolver, request)
    token = current_tenant.set(LazyTenant(find, request) if resolver else current_tenant.get())
    try:
        yield
    finally:
        current_tenant.reset(token)


def _resolve(resolver: Any, request: HttpRequest) -> object:
    found = (import_string(resolver) if isinstance(resolver, str) else resolver)(request)
    # Async reads leave the event loop before they resolve a tenant, so waiting here is safe.
    return async_to_sync(_awaited)(found) if isawaitable(found) else found


async def _awaited(result: Awaitable[object]) -> object:
    return await result
