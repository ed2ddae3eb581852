"""How a model's rows lead to their tenant."""

from collections import deque

from django.db.models import ForeignKey, Model

from .keys import AnyField, concrete, stored_as


def path_to_tenant(model: type[Model], tenant_model: type[Model]) -> str | None:
    """The shortest path of foreign keys, as ``tenant`` takes it. None if there is none.

    Among paths of one length, keys that can't be null come first, and then the order of the fields.
    """
    seen = {concrete(model)}
    queue: deque[tuple[type[Model], tuple[str, ...], bool]] = deque([(concrete(model), (), False)])
    found: list[tuple[int, bool, int, str]] = []
    while queue:
        current, path, may_be_null = queue.popleft()
        if current is tenant_model:
            found.append((len(path), may_be_null, len(found), "__".join(path) or "pk"))
            continue
        keys = [field for field in current._meta.concrete_fields if isinstance(field, ForeignKey)]
        for key in sorted(keys, key=lambda key: key.null):
            target = concrete(key.related_model)
            if target is tenant_model or target not in seen:
                seen.add(target)
                queue.append((target, (*path, key.name), may_be_null or key.null))
    return min(found)[-1] if found else None


def kind_of_id(field: AnyField) -> str | None:
    """What a column would hold a tenant's id as. None if it can't hold one."""
    kind = stored_as(field).get_internal_type()
    if kind.endswith(("IntegerField", "AutoField")):
        return "a number"
    if kind in ("CharField", "SlugField", "TextField"):
        return "text"
    return "a UUID" if kind == "UUIDField" else None
