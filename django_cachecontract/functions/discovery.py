"""Finds the fragments in templates that this process hasn't rendered yet."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from django.template import Engine, TemplateDoesNotExist, TemplateSyntaxError, engines
from django.template.backends.django import DjangoTemplates

_TAG = re.compile(rb"\{%\s*cached\s")


@cache
def declare_fragments() -> None:
    """Parse the templates that use the tag, so that checks, commands and the admin know them."""
    for backend in engines.all():
        if isinstance(backend, DjangoTemplates):
            for name in _templates_with_fragments(backend.engine):
                # A broken template says so when it is rendered. It mustn't hide the others.
                with suppress(TemplateSyntaxError, TemplateDoesNotExist, UnicodeError):
                    backend.engine.get_template(name)


def _templates_with_fragments(engine: Engine) -> Iterator[str]:
    for loader in engine.template_loaders:
        for directory in getattr(loader, "get_dirs", tuple)():
            for path in sorted(Path(directory).rglob("*")):
                with suppress(OSError):
                    if path.is_file() and _TAG.search(path.read_bytes()):
                        yield path.relative_to(directory).as_posix()
