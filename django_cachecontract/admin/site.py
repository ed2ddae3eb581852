"""The dashboard's addresses and permissions."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from django import db
from django.conf import settings
from django.contrib import admin, messages
from django.contrib.admin.models import CHANGE, LogEntry
from django.contrib.admin.options import get_content_type_for_model
from django.contrib.admin.utils import quote, unquote
from django.core.exceptions import PermissionDenied
from django.db import connections
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import URLPattern, path, reverse
from django.views.decorators.http import require_http_methods, require_safe

from ..advisor import recordings
from ..backends.search_path import SearchPath
from ..contracts import registry
from ..contracts.contract import Contract
from ..functions.discovery import declare_fragments
from ..models import Switch
from ..monitoring import storage
from ..operations import actions
from ..operations.controls import OperationFailed
from . import advisor, pages, queues
from .controls import CONTROLS, ControlForm

LOG_PATIENCE = 1.0


class DashboardAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return not _in_tenant_schema() and request.user.has_perm("cachecontract.view_dashboard")

    def has_control_permission(self, request: HttpRequest) -> bool:
        return request.user.has_perm("cachecontract.control_cache")

    def has_add_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    has_change_permission = has_delete_permission = has_add_permission

    def get_urls(self) -> list[URLPattern]:
        def route(pattern: str, view: Callable[..., HttpResponse], name: str) -> URLPattern:
            guarded = storage.non_atomic(self.admin_site.admin_view(view))
            return path(pattern, guarded, name=f"cachecontract_monitor_{name}")

        get_or_post = require_http_methods(["GET", "HEAD", "POST"])
        # The admin's index and its log of recent actions link to "changelist" and "change".
        return [
            route("", require_safe(self.overview), "changelist"),
            route("contract/<path:object_id>/", require_safe(self.contract_page), "change"),
            route("advisor/", get_or_post(self.advisor_page), "advisor"),
            route("history/", require_safe(self.history_page), "history"),
            route("control/<slug:action>/", get_or_post(self.control), "control"),
        ]

    def overview(self, request: HttpRequest) -> HttpResponse:
        self._require(self.has_view_permission(request))
        context = pages.overview(request.GET, self._url_of)
        return self._render(request, "overview", "Cache dashboard", context)

    def contract_page(self, request: HttpRequest, object_id: str) -> HttpResponse:
        self._require(self.has_view_permission(request))
        if (label := unquote(object_id)) == Switch.ALL:
            return HttpResponseRedirect(self._url_of(None))
        contract = _find(label)
        context = pages.contract_page(contract, request.GET, self._url_of)
        return self._render(request, "contract", contract.label, context, contract)

    def history_page(self, request: HttpRequest) -> HttpResponse:
        self._require(self.has_view_permission(request))
        contract = _find(request.GET["contract"]) if "contract" in request.GET else None
        title = f"History of {contract.label}" if contract else "History"
        return self._render(request, "history", title, pages.history_of(contract, actions.KEPT))

    def advisor_page(self, request: HttpRequest) -> HttpResponse:
        self._require(self.has_view_permission(request))
        form = advisor.RecordingForm(request.POST if request.method == "POST" else None)
        if form.is_bound:
            self._require(self.has_control_permission(request))
        if form.is_valid():
            minutes, who = form.cleaned_data["minutes"], request.user.get_username()
            try:
                with actions.recorded(f"Record traffic for {minutes} min", None, who):
                    recordings.start(60 * minutes)
                return HttpResponseRedirect(request.path)
            except db.Error as error:
                form.add_error("minutes", f"The recording didn't start: {error}")
        return self._render(request, "advisor", "What to cache", {"form": form, **advisor.page()})

    def control(self, request: HttpRequest, action: str) -> HttpResponse:
        """Ask for the details, show what they would do, and do it once that is confirmed."""
        self._require(self.has_view_permission(request) and self.has_control_permission(request))
        if not (control := CONTROLS.get(action) or queues.CONTROLS.get(action)):
            raise Http404("There is no such control.")
        contract = _find(request.GET["contract"]) if "contract" in request.GET else None
        form = control(request.POST if request.method == "POST" else None, contract)
        back = self._url_of(contract.label if contract else None) + pages.view_of(request.GET)
        if form.is_valid() and "confirmed" in request.POST and self._apply(request, form):
            return HttpResponseRedirect(back)
        context = {"form": form, "back": back, "confirming": form.is_valid() or not form.fields}
        return self._render(request, "control", form.title, context, contract)

    def _apply(self, request: HttpRequest, form: ControlForm) -> bool:
        try:
            with actions.recorded(form.record(), form.contract, request.user.get_username()):
                result = form.apply()
        except (OperationFailed, db.Error) as error:  # Part of it may have happened.
            self._log(request, form, f"{form.record()} (not finished)")
            form.add_error(None, f"It wasn't finished, and is safe to try again. {error}")
            return False
        self._log(request, form, form.record())
        is_found = all(subject.exists for subject in form.subjects)
        text = " ".join([*result, *(subject.text for subject in form.subjects)])
        self.message_user(request, text, messages.SUCCESS if is_found else messages.WARNING)
        return True

    def _log(self, request: HttpRequest, form: ControlForm, text: str) -> None:
        """For the admin's "Recent actions". A locked database mustn't hide the result."""
        with suppress(db.Error), storage.writing(LOG_PATIENCE):
            LogEntry.objects.create(
                user_id=request.user.pk,  # type: ignore[misc]
                content_type=get_content_type_for_model(self.model),
                object_id=form.contract.label if form.contract else Switch.ALL,
                object_repr=text[:200],
                action_flag=CHANGE,
                change_message=text,
            )

    def _require(self, permitted: bool) -> None:
        if not permitted:
            raise PermissionDenied

    def _reverse(self, name: str, *args: str) -> str:
        name = f"admin:cachecontract_monitor_{name}"
        return reverse(name, args=args, current_app=self.admin_site.name)

    def _url_of(self, label: str | None) -> str:
        return self._reverse("change", quote(label)) if label else self._reverse("changelist")

    def _render(
        self,
        request: HttpRequest,
        template: str,
        title: str,
        context: dict[str, Any],
        contract: Contract | None = None,
    ) -> HttpResponse:
        request.current_app = self.admin_site.name
        query = pages.view_of(request.GET, **({"contract": contract.label} if contract else {}))
        controls = [
            (control.title, self._reverse("control", action) + query)
            for action, control in CONTROLS.items()
            if control.for_contracts or not contract
        ]
        return TemplateResponse(
            request,
            f"cachecontract/admin/{template}.html",
            {
                **self.admin_site.each_context(request),
                "title": title,
                "overview_url": self._url_of(None) + pages.view_of(request.GET),
                "advisor_url": self._reverse("advisor"),
                "history_url": self._reverse("history") + query,
                "controls": controls if self.has_control_permission(request) else [],
                **context,
            },
        )


def _find(label: str) -> Contract:
    declare_fragments()
    try:
        return registry.find(label)
    except LookupError as error:
        raise Http404(str(error)) from error


def _in_tenant_schema() -> bool:
    """With a schema for each customer, any may be a superuser. The dashboard is all customers'."""
    public = getattr(settings, "PUBLIC_SCHEMA_NAME", "public")
    paths = map(SearchPath.of, connections.all())
    return any(path.is_declared and path.current() != public for path in paths)
