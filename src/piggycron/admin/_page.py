"""The admin page's front door: who may come in, and which requests may change things."""

from __future__ import annotations

import hmac
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from .._model.spec import check_function
from .._scheduler import Scheduler
from .._store import Room, StoreError
from .._system.log import logger
from .._wsgi import SchedulerMiddleware

if TYPE_CHECKING:
    from wsgiref.types import StartResponse, WSGIEnvironment

    from werkzeug.wrappers import Request, Response

Authorize = Callable[["Request"], object]

_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:; "
    "form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


class AdminApp:
    """`authorize(request)` lets a request in by returning True, and nothing else does.

    It may return a werkzeug response, such as a redirect to a login page, to be sent instead.
    """

    def __init__(self, scheduler: Scheduler, *, authorize: Authorize) -> None:
        check_function("authorize", authorize)
        self._scheduler = scheduler
        self._authorize = authorize
        self._waking = SchedulerMiddleware(self._answer, scheduler)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        return self._waking(environ, start_response)

    def _answer(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        from werkzeug.wrappers import Request  # slow to import, and most requests never come here

        request = Request(environ, populate_request=False)
        request.max_content_length = 100_000
        return self.respond(request)(environ, start_response)

    def respond(self, request: Request) -> Response:
        from werkzeug.exceptions import HTTPException
        from werkzeug.wrappers import Response

        from ._views import Views, message

        try:
            verdict = self._authorize(request)
        except HTTPException as refusal:
            verdict = Response.force_type(refusal.get_response(), request.environ)
        except Exception:
            logger().exception("authorize failed, so the request is refused")
            verdict = False
        if isinstance(verdict, Response):
            response = verdict
        elif verdict is not True:
            if verdict:
                logger().error(
                    "authorize must return True to let a request in, not %r", type(verdict)
                )
            response = message(403, "Not allowed", "Log in to the site first.")
        else:
            try:
                with self._scheduler.dispatcher.site.store.write(room=Room.NONE) as db:
                    site = db.site
                if request.method == "POST" and not _is_our_form(request, site.secret):
                    response = message(403, "Not done", "Reload the admin page and try again.")
                else:
                    response = Views(self._scheduler, site, request).respond()
            except StoreError as error:
                response = message(503, "The store cannot be used", str(error))
            except HTTPException as error:
                response = message(error.code or 400, error.name, error.description or "")
        response.headers.update(_HEADERS)
        return response


def _is_our_form(request: Request, secret: str) -> bool:
    """The token is in the store, so every worker knows it and no other site can read it."""
    headers = request.headers
    if "Sec-Fetch-Site" in headers:
        if headers["Sec-Fetch-Site"] != "same-origin":
            return False
    elif "Origin" in headers:
        hosts = (request.host, headers.get("X-Forwarded-Host"))
        if headers["Origin"].partition("://")[2] not in hosts:
            return False
    return hmac.compare_digest(request.form.get("token", "").encode(), secret.encode())
