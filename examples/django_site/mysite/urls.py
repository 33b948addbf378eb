import secrets

from django.contrib import admin
from django.contrib.auth.models import User
from django.db import transaction
from django.http import HttpResponse
from django.middleware.csrf import get_token
from django.urls import include, path
from django.utils.html import format_html

from piggycron.django import schedule_on_commit

from .tasks import welcome

HOME = """<form method="post"><input type="hidden" name="csrfmiddlewaretoken" value="{}">
<button>Sign up as a guest</button></form><p><a href="piggycron/">See the tasks</a>"""


@transaction.atomic
def home(request):
    if request.method == "POST":
        user = User.objects.create_user(f"guest-{secrets.token_hex(3)}")
        # On commit, or the job could run before its user exists, or after a rollback.
        schedule_on_commit(welcome, kwargs={"user_id": user.pk})
    return HttpResponse(format_html(HOME, get_token(request)))


urlpatterns = [
    path("", home),
    path("admin/", admin.site.urls),
    path("piggycron/", include("piggycron.django.urls")),
]
