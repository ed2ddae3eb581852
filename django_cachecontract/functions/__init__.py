"""Caches what a function returns, by its arguments. The template tag is built on the same parts."""

from .decorator import cached

__all__ = ["cached"]
