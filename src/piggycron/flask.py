"""The Flask extension."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click
import flask

from ._middleware import SchedulerMiddleware, Trigger
from ._scheduler import Scheduler
from .admin import AdminApp, HealthApp

if TYPE_CHECKING:
    from .admin._page import Authorize

__all__ = ["Piggycron"]


class Piggycron:
    """Wraps the app, gives tasks its context, and adds `flask piggycron`.

    It serves the health URL, `admin_url` + "health".
    With `authorize`, which runs in the app's request context, it serves the admin page too.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        app: flask.Flask | None = None,
        *,
        authorize: Authorize | None = None,
        admin_url: str = "/piggycron/",
        trigger: Trigger | None = None,
        timer: bool = False,
    ) -> None:
        self.scheduler = scheduler
        self._admin = None if authorize is None else AdminApp(scheduler, authorize=authorize)
        self._admin_url, self._trigger, self._timer = admin_url, trigger, timer
        if app is not None:
            self.init_app(app)

    def init_app(self, app: flask.Flask) -> None:
        """Tasks get the context of the app that this was last called with."""
        app.extensions["piggycron"] = self
        self.scheduler._runner.contexts["flask"] = app.app_context
        app.wsgi_app = SchedulerMiddleware(  # type: ignore[method-assign]
            app.wsgi_app, self.scheduler, trigger=self._trigger, timer=self._timer
        )
        health = HealthApp(self.scheduler)
        health_url = f"{self._admin_url.rstrip('/')}/health"
        app.add_url_rule(health_url, "piggycron_health", lambda: health)
        if (admin := self._admin) is not None:

            def page() -> object:
                return admin._respond(flask.request)

            app.add_url_rule(self._admin_url, "piggycron", page, methods=["GET", "POST"])  # type: ignore[arg-type]
            if "csrf" in app.extensions:  # Flask-WTF; the page checks a token of its own
                app.extensions["csrf"].exempt(page)

        @app.cli.command(
            "piggycron", add_help_option=False, context_settings={"ignore_unknown_options": True}
        )
        @click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
        def command(arguments: tuple[str, ...]) -> None:
            """See and steer scheduled tasks."""
            from ._cli import run_for

            run_for(self.scheduler, arguments, "flask piggycron")
