"""The Flask extension."""

from __future__ import annotations

import weakref
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

import click
import flask

from ._edge import Trigger
from ._scheduler import Scheduler
from ._wsgi import SchedulerMiddleware
from .admin import AdminApp, HealthApp

if TYPE_CHECKING:
    from flask.typing import ResponseReturnValue

    from .admin._page import Authorize, NameUser

__all__ = ["Piggycron"]


class _LatestApp:
    app: flask.Flask

    def flask_context(self) -> AbstractContextManager[object]:
        return self.app.app_context()


_contexts: weakref.WeakKeyDictionary[Scheduler, _LatestApp] = weakref.WeakKeyDictionary()


class Piggycron:
    """Wraps the app, gives tasks its context, and adds `flask piggycron`.

    It serves the health URL, `admin_url` + "health".
    With `authorize`, which runs in the app's request context, it serves the admin page too.
    `user` names who is logged in there; by default it is the user id that Flask-Login keeps.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        app: flask.Flask | None = None,
        *,
        authorize: Authorize | None = None,
        user: NameUser | None = None,
        admin_url: str = "/piggycron/",
        trigger: Trigger | None = None,
        timer: bool = False,
    ) -> None:
        self.scheduler = scheduler
        self._admin: AdminApp | None = None
        if authorize is not None:
            self._admin = AdminApp(scheduler, authorize=authorize, user=user or _flask_login_user)
        self._admin_url, self._trigger, self._timer = admin_url, trigger, timer
        scheduler.dispatcher.site.missing_setup = (
            None
            if scheduler in _contexts
            else (
                "its tasks need the Flask app, which this module has not made. "
                "Use: flask --app MODULE piggycron, or name the WSGI module"
            )
        )
        if app is not None:
            self.init_app(app)

    def init_app(self, app: flask.Flask) -> None:
        """Tasks get the context of the app that this was last called with."""
        app.extensions["piggycron"] = self
        context = _contexts.setdefault(self.scheduler, _LatestApp())
        context.app, self.scheduler.dispatcher.site.missing_setup = app, None
        self.scheduler.add_context(context.flask_context, commits=False)
        self.scheduler.dispatcher.site.flask_apps.add(app)
        app.wsgi_app = SchedulerMiddleware(  # type: ignore[method-assign]
            app.wsgi_app, self.scheduler, trigger=self._trigger, timer=self._timer
        )
        health = HealthApp(self.scheduler)
        health_url = f"{self._admin_url.rstrip('/')}/health"
        app.add_url_rule(health_url, "piggycron_health", lambda: health)
        if self._admin is not None:
            _mount_page(app, self._admin, self._admin_url)

        @app.cli.command(
            "piggycron", add_help_option=False, context_settings={"ignore_unknown_options": True}
        )
        @click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
        def command(arguments: tuple[str, ...]) -> None:
            """See and steer scheduled tasks."""
            from ._cli.commands import run_for

            run_for(self.scheduler, arguments, "flask piggycron")


def _flask_login_user(request: object) -> object:
    return flask.session.get("_user_id")


def _mount_page(app: flask.Flask, admin: AdminApp, url: str) -> None:
    def page() -> ResponseReturnValue:
        from .admin._visitors import SiteSession

        session, sessions = flask.session, app.session_interface
        if sessions.is_null_session(session):  # the app has no secret key
            return admin.respond(flask.request)
        return admin.respond(flask.request, SiteSession(session, sessions.get_cookie_name(app)))

    # The page checks a token of its own. Flask-WTF may be set up after us, so look at each request.
    @app.url_value_preprocessor
    def exempt_from_flask_wtf(endpoint: str | None, values: object) -> None:
        if endpoint == "piggycron" and "csrf" in app.extensions:
            app.extensions["csrf"].exempt(page)

    app.add_url_rule(url, "piggycron", page, methods=["GET", "POST"])
