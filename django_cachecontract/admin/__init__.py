"""The dashboard. For a site of your own: ``site.register(Monitor, DashboardAdmin)``."""

from django.contrib import admin

from ..models.statistics import Monitor
from .site import DashboardAdmin

__all__ = ["DashboardAdmin", "Monitor"]

admin.site.register(Monitor, DashboardAdmin)
