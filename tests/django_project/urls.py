import os
import time

from django.contrib.auth.models import User
from django.db import transaction
from django.http import HttpResponse, StreamingHttpResponse
from django.urls import path
from shop import tasks


def home(request):
    return HttpResponse(f"pid {os.getpid()}")


@transaction.atomic
def enqueue(request, name):
    User.objects.create(username=f"user{User.objects.count()}")
    return HttpResponse(getattr(tasks, name).enqueue().id)


def stream(request):
    result = tasks.echo.enqueue()

    def report():
        for _ in range(1000):
            result.refresh()
            if result.is_finished:
                break
            time.sleep(0.02)
        yield result.status

    return StreamingHttpResponse(report())


urlpatterns = [
    path("", home, name="home"),
    path("enqueue/<name>", enqueue),
    path("stream", stream),
]
