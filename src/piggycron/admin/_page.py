"""The admin page's front door: who may come in."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from .._model.spec import check_function
from .._scheduler import Scheduler
from .._system.log import logger
from .._wsgi import SchedulerMiddleware

if TYPE_CHECKING:
    from wsgiref.types import StartResponse, WSGIEnvironment

    from werkzeug.wrappers import Request, Response

    from ._visitors import SiteSession

Authorize = Callable[["Request"], object]
NameUser = Callable[["Request"], object]

_NOT_ALLOWED = (
    "You do not have permission to see this page. If you are logged in, ask the site's owner "
    "for access. If you are not, log in and come back."
)


class AdminApp:
    """`authorize(request)` lets a request in by returning True, and nothing else does.

    It may return a werkzeug response, such as a redirect to a login page, to be sent instead.
    `user(request)` names who is logged in. Their actions are logged under that name, and their
    forms work for nobody else.
    """

    def __init__(
        self, scheduler: Scheduler, *, authorize: Authorize, user: NameUser | None = None
    ) -> None:
        check_function("authorize", authorize)
        if user is not None:
            check_function("user", user)
        self._scheduler = scheduler
        self._authorize, self._user = authorize, user
        self._waking = SchedulerMiddleware(self._answer, scheduler)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        return self._waking(environ, start_response)

    def _answer(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        from werkzeug.wrappers import Request  # slow to import, and most requests never come here

        request = Request(environ, populate_request=False)
        request.max_content_length = 100_000
        return self.respond(request)(environ, start_response)

    def respond(self, request: Request, session: SiteSession | None = None) -> Response:
        from ._render import HEADERS, static_file
        from ._views import Views
        from ._visitors import SESSION_COOKIE, Browser

        if (file := static_file(request.args.get("static"))) is not None:
            return file
        if (refusal := self._refuse(request)) is not None:
            refusal.headers.update(HEADERS)
            if SESSION_COOKIE in request.cookies:  # whoever logs in next gets new forms
                refusal.delete_cookie(SESSION_COOKIE)
            return refusal
        browser = Browser(request, self._user and self._user(request), session)
        response = Views(self._scheduler, request, browser).respond()
        browser.remember(response)
        return response

    def _refuse(self, request: Request) -> Response | None:
        from werkzeug.exceptions import HTTPException
        from werkzeug.wrappers import Response

        from ._render import message

        try:
            verdict = self._authorize(request)
        except HTTPException as refusal:
            verdict = Response.force_type(refusal.get_response(), request.environ)
        except Exception:
            logger().exception("authorize failed, so the request is refused")
            verdict = False
        if verdict is True:
            return None
        if isinstance(verdict, Response):
            return verdict
        if verdict:
            logger().error("authorize must return True to let a request in, not %r", type(verdict))
        return message(403, "Not allowed", _NOT_ALLOWED)
