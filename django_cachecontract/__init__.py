"""Model caching with a contract: whose data, who decided, and how stale it may get."""

from typing import TYPE_CHECKING

from .context import bypass, scope, tenant
from .contracts.declarations import SHARED, CachedList, CachedQueries, CachedRow, CachedValue
from .exceptions import InvalidKey, StaleCopy, TenantRequired
from .functions import cached
from .registration import Contracts, register

if TYPE_CHECKING:
    from .reads.reader import Reader

__all__ = [
    "SHARED",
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
    "register",
    "scope",
    "tenant",
]


def __getattr__(name: str) -> object:
    if name != "Reader":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # The read path imports this app's models, which can't be done while apps are loading.
    from .reads.reader import Reader

    return Reader
