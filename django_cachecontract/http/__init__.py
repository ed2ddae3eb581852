"""Carries contracts to browsers and CDNs."""

from .decorators import edge_cache
from .usage import HeadersAlreadySent

__all__ = ["HeadersAlreadySent", "edge_cache"]
