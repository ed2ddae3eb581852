"""What every contract on a model has: the model, and the way from its rows to their tenant."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from django.core.exceptions import FieldDoesNotExist
from django.db import models
from django.db.models import Model

from ..conf import suggest
from .contract import Contract
from .declarations import Declaration
from .keys import AnyField, concrete
from .tenancy import kind_of_id


class TableContract(Contract):
    model: type[Model]
    is_computed = False

    def __init__(self, model: type[Model], declaration: Declaration) -> None:
        super().__init__(declaration, f"{model._meta.label}.{declaration.name}")
        self.model = model
        #: The foreign keys that lead from a row towards its tenant.
        self.tenant_path: list[models.ForeignKey[Any, Any]] = []
        #: They end at the tenant model, or else at a plain column that holds the tenant's id.
        self.tenant_model: type[Model] | None = None
        self.tenant_column: AnyField | None = None
        if self.scoped:
            self._follow_tenant_path()

    @property
    def tenant_steps(self) -> list[AnyField]:
        """The fields that ``tenant`` names. There are none on the tenant model itself."""
        return [*self.tenant_path, *filter(None, [self.tenant_column])]

    @property
    def tenant_lookup(self) -> str:
        """What to filter by to get one tenant's rows."""
        last = self.tenant_column.name if self.tenant_column else "pk"
        return "__".join([*(field.name for field in self.tenant_path), last])

    def models_held(self) -> Iterator[type[Model]]:
        yield self.model

    def column(self, model: type[Model], name: Any, term: str) -> AnyField:
        """The field that a term names, or the mistake."""
        try:
            field = model._meta.pk if name == "pk" else model._meta.get_field(name)
        except (FieldDoesNotExist, TypeError):
            field = None
        if not isinstance(field, models.Field) or field.many_to_many:
            known = [f.name for f in model._meta.concrete_fields]
            what = f"has {name!r} in {term}, which isn't a column of {model._meta.label}"
            raise self.mistake("E001", what, suggest(name, known))
        return field

    def _follow_tenant_path(self) -> None:
        model, names = self.model, str(self.tenant).split("__")
        for position, name in enumerate(names, 1):
            field, is_last = self.column(model, name, "tenant"), position == len(names)
            if is_last and (name == "pk" or (field.primary_key and not field.is_relation)):
                break
            if isinstance(field, models.ForeignKey):
                self.tenant_path.append(field)
                model = field.related_model
            elif is_last and kind_of_id(field):
                self.tenant_column = field
                return
            else:
                hint = (
                    "Name foreign keys that lead to the tenant model, 'pk' on that model, or a "
                    "column that holds the tenant's id."
                )
                raise self.mistake("E006", f"has the tenant {name!r}, which is no relation", hint)
        self.tenant_model = concrete(model)
