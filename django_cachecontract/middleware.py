"""Gives each request one scope and its tenant."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from asgiref.sync import iscoroutinefunction, markcoroutinefunction, sync_to_async
from django.http import HttpRequest
from django.utils.cache import patch_cache_control
from django.utils.module_loading import import_string

from . import units
from .conf import config
from .context import LazyTenant, Scope, current_scope, current_tenant


class CacheContractMiddleware:
    sync_capable = async_capable = True

    def __init__(self, get_response: Callable[[HttpRequest], Any]) -> None:
        self.get_response = get_response

    async_capable = False

    def __call__(self, request: HttpRequest) -> Any:
        resolver = config().TENANT_RESOLVER
        scope = Scope(current_scope.get(), request)
        a = current_scope.set(scope)
        b = current_tenant.set(
            LazyTenant(lambda: import_string(resolver)(request))
            if resolver
            else current_tenant.get()
        )
        try:
            if units.needs_early_check():
                units.check_early(scope)
            response = self.get_response(request)
            if scope.accesses:
                patch_cache_control(response, private=True)
            return response
        finally:
            current_tenant.reset(b)
            current_scope.reset(a)
            if units.has_chores():
                units.do_chores()
