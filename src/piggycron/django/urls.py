"""The admin page and health URL: path("piggycron/", include("piggycron.django.urls"))."""

from __future__ import annotations

import io
from typing import TYPE_CHECKING, Any

from django.conf import settings
from django.http import HttpRequest, HttpResponse
from django.middleware.csrf import CsrfViewMiddleware, get_token
from django.urls import NoReverseMatch, path, reverse
from django.views.decorators.csrf import csrf_exempt, requires_csrf_token

from ..admin import HealthApp
from .apps import site_scheduler

if TYPE_CHECKING:
    from werkzeug.wrappers import Request, Response

_NOT_ALLOWED = (
    "You are logged in as {}, who does not have permission to see this page. It takes staff "
    "status and the permission “Can view scheduled task”, which a superuser can grant."
)


class _Staff:
    """The page's visitor, with Django's permissions and its CSRF token."""

    def __init__(self, request: HttpRequest) -> None:
        user: Any = request.user
        is_staff = bool(user.is_active and getattr(user, "is_staff", False))
        self.name = str(user.get_username())
        self.may_act = is_staff and bool(user.has_perm("piggycron.change_task"))
        self.may_see = self.may_act or (is_staff and user.has_perm("piggycron.view_task"))
        self.admin_url = _url_of("admin:index")
        self._request = request

    def form_fields(self, secret: str) -> dict[str, str]:
        return {"csrfmiddlewaretoken": get_token(self._request)}

    def refuse_form(self, secret: str) -> Response | None:
        from ..admin._render import message
        from ..admin._visitors import OLD_FORM

        request, reason = self._request, OLD_FORM
        request.csrf_processing_done = False  # type: ignore[attr-defined]
        if CsrfViewMiddleware(admin_page).process_view(request, health, (), {}) is None:
            return None
        ours = f"{request.scheme}://{request.get_host()}"
        if (origin := request.headers.get("Origin", ours)) not in (
            ours,
            *settings.CSRF_TRUSTED_ORIGINS,
        ):
            reason = (
                f"This form was sent from {origin[:200]}, but the request reached Django as "
                f"{ours}. If the first is this site's address, a proxy is rewriting the Host "
                "header or the scheme: add that address to CSRF_TRUSTED_ORIGINS."
            )
        return message(403, "Nothing was done", reason)


@csrf_exempt  # `refuse_form` makes Django's check itself, so that it can name the cause
@requires_csrf_token
def admin_page(request: HttpRequest) -> HttpResponse:
    from django.contrib.auth.views import redirect_to_login

    from ..admin._render import message, static_file
    from ..admin._views import Views

    if (file := static_file(request.GET.get("static"))) is not None:
        return _for_django(file)
    if not request.user.is_authenticated:
        return redirect_to_login(request.get_full_path(), _url_of("admin:login"))
    visitor = _Staff(request)
    if not visitor.may_see:
        return _for_django(message(403, "Not allowed", _NOT_ALLOWED.format(visitor.name)))
    return _for_django(Views(site_scheduler(), _for_werkzeug(request), visitor).respond())


def health(request: HttpRequest) -> HttpResponse:
    from werkzeug.wrappers import Response

    response = _for_django(Response.from_app(HealthApp(site_scheduler()), request.META))
    # Or Django would mail ADMINS for each 503 that a monitor gets. It has no public way to say so.
    response._has_been_logged = True  # type: ignore[attr-defined]  # noqa: SLF001
    return response


# LoginRequiredMiddleware would send visitors to LOGIN_URL, which many sites do not serve.
admin_page.login_required = health.login_required = False  # type: ignore[attr-defined]


def _url_of(name: str) -> str | None:
    try:
        return reverse(name)
    except NoReverseMatch:
        return None


def _for_werkzeug(request: HttpRequest) -> Request:
    from werkzeug.wrappers import Request

    form = request.POST.urlencode().encode()  # Django has read the body already
    environ = {
        **request.META,
        "QUERY_STRING": request.GET.urlencode(),
        "wsgi.url_scheme": request.scheme,
        "wsgi.input": io.BytesIO(form),
        "CONTENT_TYPE": "application/x-www-form-urlencoded",
        "CONTENT_LENGTH": str(len(form)),
    }
    return Request(environ)


def _for_django(response: Response) -> HttpResponse:
    headers = {name: value for name, value in response.headers if name != "Set-Cookie"}
    converted = HttpResponse(response.get_data(), status=response.status_code, headers=headers)
    for cookie in response.headers.getlist("Set-Cookie"):
        converted.cookies.load(cookie)
    return converted


urlpatterns = [
    path("", admin_page, name="piggycron"),
    path("health", health, name="piggycron-health"),
]
