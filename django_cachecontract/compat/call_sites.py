"""Reads the call stack for where a query came from, and which relation asked for it."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from django.db.models import Model, QuerySet
from django.db.models.fields.related_descriptors import (
    ForwardManyToOneDescriptor,
    ReverseOneToOneDescriptor,
)
from django.template.base import Node

_FRAMEWORKS = ("django", "django_cachecontract", "asgiref", "functools", "contextlib")


class CallSite(NamedTuple):
    #: A template's or a module's name, and a line.
    place: str
    #: The model whose instance the query was made for, if it was.
    owner: type[Model] | None
    #: The relation to one row that was followed, if one was.
    relation: str | None


def call_site() -> CallSite:
    owner = relation = None
    for frame in _frames():
        # isinstance() would wake a lazy object, which may run a query.
        subject: Any = frame.f_locals.get("self")
        kind = type(subject)
        if issubclass(kind, QuerySet) and (instance := subject._hints.get("instance")) is not None:
            owner = owner or type(instance)
        elif issubclass(kind, ForwardManyToOneDescriptor):
            relation = relation or subject.field.name
        elif issubclass(kind, ReverseOneToOneDescriptor):
            relation = relation or subject.related.name
        elif issubclass(kind, Node) and getattr(subject, "token", None):
            name = subject.origin.template_name or "a template"
            return CallSite(f"{name}:{subject.token.lineno}", owner, relation)
        module = str(frame.f_globals.get("__name__", ""))
        # A queryset's subclass, or a manager, is not where the loop is.
        if module.partition(".")[0] not in _FRAMEWORKS and not issubclass(kind, QuerySet):
            depth = module.count(".") + 1
            path = "/".join(Path(frame.f_code.co_filename).parts[-depth:])
            return CallSite(f"{path}:{frame.f_lineno}", owner, relation)
    return CallSite("inside Django", owner, relation)


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame
