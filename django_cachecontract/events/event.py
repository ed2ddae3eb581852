"""What a subscriber is given, and its form on the wire."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from django.db.models import Model


@dataclass(frozen=True, kw_only=True, slots=True)
class Event:
    """Which rows to read again. They may have been added, changed, deleted or moved."""

    #: The same each time that this event is delivered.
    id: str
    #: The database's alias.
    database: str
    model: type[Model]
    #: The tenant's id. None if the rows have no tenant, or may be any tenant's.
    tenant: Any
    #: None for any row.
    pks: tuple[Any, ...] | None

    def as_json(self) -> str:
        """A CloudEvents 1.0 document. Other services read it, so its format must not change."""
        label = self.model._meta.label
        data = {"database": self.database, "model": label, "tenant": self.tenant, "pks": self.pks}
        document = {
            "specversion": "1.0",
            "id": self.id,
            "source": f"/django-cachecontract/{quote(self.database, safe='')}",
            "type": "django_cachecontract.changed.v1",
            "subject": label,
            "datacontenttype": "application/json",
            "data": data,
        }
        return json.dumps(document, default=str)
