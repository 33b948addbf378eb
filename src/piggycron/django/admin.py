"""Lists the page in the admin's index, for those who may see it, and serves it there."""

from __future__ import annotations

from typing import Any

from django.contrib import admin
from django.http import HttpRequest
from django.urls import URLPattern, path

from .models import Task
from .urls import admin_page


@admin.register(Task)
class TaskAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    def get_urls(self) -> list[URLPattern]:
        # Cacheable, because the page sets its own caching headers.
        view = self.admin_site.admin_view(admin_page, cacheable=True)
        return [path("", view, name="piggycron_task_changelist")]

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False
