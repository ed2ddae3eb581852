from __future__ import annotations

from argparse import SUPPRESS, ArgumentError
from importlib import import_module
from typing import Any

from django import db
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.management.base import BaseCommand, CommandError, CommandParser

from ...conf import suggest
from ...functions.discovery import declare_fragments
from ...operations.databases import OperationFailed
from ..verbs import VERBS


class _Suggesting(dict[str, Any]):
    """As a parser's choices, it answers an unknown one with the nearest."""

    def __contains__(self, name: object) -> bool:
        if name not in self.keys():
            raise ArgumentError(None, f"There is no verb {name!r}. {suggest(name, list(self))}")
        return True


class Command(BaseCommand):
    help = "Inspects and controls the cache."
    # One broken contract must not keep an operator from switching another off.
    requires_system_checks = []

    def add_arguments(self, parser: CommandParser) -> None:
        verbs = parser.add_subparsers(dest="verb", metavar="verb", required=True)
        for name, verb in VERBS.items():
            own = verbs.add_parser(name, help=verb.__doc__, description=verb.__doc__)
            verb.add_arguments(own)
            # Django's own options, which people put last.
            hidden: dict[str, Any] = {"default": SUPPRESS, "help": SUPPRESS}
            own.add_argument("-v", "--verbosity", type=int, **hidden)
            for option in ("--settings", "--pythonpath"):
                own.add_argument(option, **hidden)
            for option in ("--traceback", "--no-color", "--force-color"):
                own.add_argument(option, action="store_true", **hidden)
        verbs.choices = _Suggesting(verbs.choices)

    def handle(self, *args: Any, verb: str, **options: Any) -> None:
        self._import_views()
        declare_fragments()
        try:
            VERBS[verb](self, options["verbosity"]).run(**options)
        except (LookupError, ValueError, ImproperlyConfigured, OperationFailed) as error:
            raise CommandError(error) from error
        except db.Error as error:
            raise CommandError(f"The database failed: {error}") from error

    def _import_views(self) -> None:
        """A cached function is a contract only once its module has been imported."""
        try:
            if urls := getattr(settings, "ROOT_URLCONF", None):
                import_module(urls)
        except Exception as error:
            self.stderr.write(f"Cached functions may be left out: the URLs failed ({error!r}).")
