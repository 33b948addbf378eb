from django.db import models


class Task(models.Model):
    """Has no table. Django makes permissions only for models, so this one carries the page's."""

    name = models.CharField(max_length=255, primary_key=True)

    class Meta:
        managed = False
        default_permissions = ("view", "change")
        verbose_name = "scheduled task"
