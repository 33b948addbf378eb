from __future__ import annotations

from django.db import models


class _NoRows(models.Manager["Task"]):
    """Lets `dumpdata`, and whatever else goes through every model, pass over this one."""

    def get_queryset(self) -> models.QuerySet[Task]:
        return super().get_queryset().none()


class Task(models.Model):
    """Has no table. Django makes permissions only for models, so this one carries the page's."""

    name = models.CharField(max_length=255, primary_key=True)

    objects = _NoRows()

    class Meta:
        managed = False
        base_manager_name = "objects"
        default_permissions = ("view", "change")
        verbose_name = "scheduled task"
