"""Model caching with a contract: whose data, who decided, and how stale it may get."""

from .context import bypass, scope, tenant
from .declarations.contracts import SHARED, CachedList, CachedRow, CachedValue
from .exceptions import InvalidKey, TenantRequired
from .registration import register

__all__ = [
    "SHARED",
    "CachedList",
    "CachedRow",
    "CachedValue",
    "InvalidKey",
    "TenantRequired",
    "bypass",
    "register",
    "scope",
    "tenant",
]
