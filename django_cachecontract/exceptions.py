from django.core.exceptions import ImproperlyConfigured
from django.db import DatabaseError


class TenantRequired(RuntimeError):
    """A tenant-scoped contract was read with no tenant."""


class InvalidKey(ValueError, TypeError):
    """A key, tenant or vary value can't be what the contract is keyed by."""


class StaleCopy(DatabaseError):
    """A bare ``save()`` of a cached copy whose row has changed or gone. Nothing was written."""


class ListTooLong(RuntimeError):
    """A ``CachedList`` with no ``limit`` matched more rows than a list may hold."""


class UndeclaredDependency(ImproperlyConfigured):
    """Never raised. It is a documented name, so it keeps its import path."""


class InvalidContract(ImproperlyConfigured):
    """A mistake in a declaration. System checks report it, and reading the contract raises it."""

    def __init__(self, check_id: str, message: str, hint: str) -> None:
        super().__init__(check_id, message, hint)
        self.check_id = f"cachecontract.{check_id}"
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message} {self.hint} ({self.check_id})"
