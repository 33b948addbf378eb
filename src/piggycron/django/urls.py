"""The admin page, for staff: path("piggycron/", include("piggycron.django.urls"))."""

from __future__ import annotations

import io

from django.conf import settings
from django.contrib.auth.views import redirect_to_login
from django.http import HttpRequest, HttpResponse
from django.urls import NoReverseMatch, path, reverse
from django.views.decorators.csrf import csrf_exempt
from werkzeug.wrappers import Request

from ..admin import AdminApp
from .apps import site_scheduler


@csrf_exempt  # the page checks a token of its own
def admin_page(request: HttpRequest) -> HttpResponse:
    if not request.user.is_authenticated:
        try:
            login = reverse("admin:login")
        except NoReverseMatch:
            login = str(settings.LOGIN_URL)
        return redirect_to_login(request.get_full_path(), login)
    is_staff = bool(request.user.is_active and getattr(request.user, "is_staff", False))
    # Django's middleware may have read the body already.
    form = request.POST.urlencode().encode()
    environ = {
        **request.META,
        "wsgi.url_scheme": request.scheme,
        "wsgi.input": io.BytesIO(form),
        "CONTENT_TYPE": "application/x-www-form-urlencoded",
        "CONTENT_LENGTH": str(len(form)),
    }
    page = AdminApp(site_scheduler(), authorize=lambda _: is_staff)._respond(Request(environ))
    return HttpResponse(page.get_data(), status=page.status_code, headers=dict(page.headers))


urlpatterns = [path("", admin_page, name="piggycron")]
