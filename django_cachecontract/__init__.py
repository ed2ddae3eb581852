"""Model caching with a contract: whose data, who decided, and how stale it may get."""

from importlib import import_module
from typing import TYPE_CHECKING

from .context import bypass, scope, tenant
from .contracts.declarations import SHARED, CachedList, CachedQueries, CachedRow, CachedValue
from .counters.contract import BufferedCounter
from .exceptions import InvalidKey, StaleCopy, TenantRequired
from .functions import cached
from .registration import Contracts, register

if TYPE_CHECKING:
    from .queries import cached_queries
    from .reads.reader import Reader

__all__ = [
    "SHARED",
    "BufferedCounter",
    "CachedList",
    "CachedQueries",
    "CachedRow",
    "CachedValue",
    "Contracts",
    "InvalidKey",
    "Reader",
    "StaleCopy",
    "TenantRequired",
    "bypass",
    "cached",
    "cached_queries",
    "register",
    "scope",
    "tenant",
]


#: These import this app's models, which can't be done until Django has loaded the apps.
_IMPORTED_LATE = {"Reader": ".reads.reader", "cached_queries": ".queries"}


def __getattr__(name: str) -> object:
    if name not in _IMPORTED_LATE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_IMPORTED_LATE[name], __name__), name)
