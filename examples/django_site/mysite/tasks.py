from django.conf import settings
from django.contrib.auth.models import User
from django.core.management import call_command

from piggycron import Scheduler

# A process=True task imports the WSGI module, which sets Django up.
scheduler = Scheduler(settings.VAR / "piggycron", import_name="mysite.wsgi")


@scheduler.task(every="30s")
def count_users():
    return f"{User.objects.count()} users"


@scheduler.task(every="daily", process=True)
def clear_sessions():
    call_command("clearsessions")


@scheduler.task(retries=3)
def welcome(user_id):
    return f"welcomed {User.objects.get(pk=user_id).username}"
