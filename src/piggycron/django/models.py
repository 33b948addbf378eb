from __future__ import annotations

from typing import Any

from django.db import models


class _NoRows(models.Manager[Any]):
    """Lets `dumpdata`, and whatever else goes through every model, pass over this one."""

    def get_queryset(self) -> models.QuerySet[Any]:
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


class OutboxRow(models.Model):
    """A job between its transaction and the store. The model is only for making the table."""

    id = models.CharField(max_length=32, primary_key=True)
    owner = models.CharField(max_length=32)  # a digest of its store and its database
    written_at = models.BigIntegerField(db_index=True)
    waits_for = models.SmallIntegerField()  # a `WaitsFor`
    job_key = models.CharField(max_length=32)  # a digest, which any collation compares exactly
    job = models.TextField()

    objects = _NoRows()

    class Meta:
        db_table = "piggycron_outbox"
        base_manager_name = "objects"
        default_permissions = ()
