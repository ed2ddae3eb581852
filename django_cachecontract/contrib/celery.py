"""A Celery task class that runs as the tenant that sent it."""

from __future__ import annotations

from typing import Any

from celery.contrib.django.task import DjangoTask

from ..context import active_tenant, current_tenant
from ..contracts import registry

HEADER = "cachecontract_tenant"


def _with_tenant(options: dict[str, Any]) -> dict[str, Any]:
    headers = options.get("headers") or {}
    if HEADER in headers:  # A retry, or a task that waited for its commit.
        return options
    sender = active_tenant()
    return {**options, "headers": {**headers, HEADER: None if sender is None else str(sender)}}


class TenantTask(DjangoTask):  # type: ignore[misc]
    """Use it as ``@shared_task(base=TenantTask)``. Other tasks start with no tenant."""

    def apply_async(self, *args: Any, **options: Any) -> Any:
        return super().apply_async(*args, **_with_tenant(options))

    def apply(self, *args: Any, **options: Any) -> Any:
        return super().apply(*args, **_with_tenant(options))

    def apply_async_on_commit(self, *args: Any, **options: Any) -> None:
        # By the time of the commit, the sender's tenant() block may have ended.
        super().apply_async_on_commit(*args, **_with_tenant(options))

    def delay_on_commit(self, *args: Any, **kwargs: Any) -> None:
        self.apply_async_on_commit(args, kwargs)

    def before_start(self, task_id: str, args: Any, kwargs: Any) -> None:
        # It lasts until the task has finished, so that the next of a chain is sent with it too.
        current_tenant.set(registry.tenant_id((self.request.headers or {}).get(HEADER)))
        super().before_start(task_id, args, kwargs)
