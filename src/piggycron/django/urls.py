"""The admin page and health URL: path("piggycron/", include("piggycron.django.urls"))."""

from __future__ import annotations

import io
from typing import Any

from django.conf import settings
from django.contrib.auth.views import redirect_to_login
from django.http import HttpRequest, HttpResponse
from django.urls import NoReverseMatch, path, reverse
from django.views.decorators.csrf import csrf_exempt
from werkzeug.wrappers import Request, Response

from ..admin import AdminApp, HealthApp
from .apps import site_scheduler


@csrf_exempt  # the page checks a token of its own
def admin_page(request: HttpRequest) -> HttpResponse:
    if not request.user.is_authenticated:
        try:
            login = reverse("admin:login")
        except NoReverseMatch:
            login = str(settings.LOGIN_URL)
        return redirect_to_login(request.get_full_path(), login)
    user: Any = request.user
    wanted = ["change"] if request.method == "POST" else ["view", "change"]
    is_allowed = bool(getattr(user, "is_staff", False)) and any(
        user.has_perm(f"piggycron.{verb}_task") for verb in wanted
    )
    # Django's middleware may have read the body already.
    form = request.POST.urlencode().encode()
    environ = {
        **request.META,
        "wsgi.url_scheme": request.scheme,
        "wsgi.input": io.BytesIO(form),
        "CONTENT_TYPE": "application/x-www-form-urlencoded",
        "CONTENT_LENGTH": str(len(form)),
    }
    page = AdminApp(site_scheduler(), authorize=lambda _: is_allowed).respond(Request(environ))
    return _for_django(page)


def health(request: HttpRequest) -> HttpResponse:
    return _for_django(Response.from_app(HealthApp(site_scheduler()), request.META))


health.login_required = False  # type: ignore[attr-defined]  # for LoginRequiredMiddleware


def _for_django(response: Response) -> HttpResponse:
    body, headers = response.get_data(), dict(response.headers)
    return HttpResponse(body, status=response.status_code, headers=headers)


urlpatterns = [
    path("", admin_page, name="piggycron"),
    path("health", health, name="piggycron-health"),
]
