"""What the WSGI and the ASGI middleware share: their options, and the trigger."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ._model.spec import check_function
from ._model.text import check_flag, check_name
from ._scheduler import Scheduler

if TYPE_CHECKING:
    from werkzeug.wrappers import Request

Trigger = Callable[["Request"], object]


def new_session(cookie: str = "session") -> Trigger:
    """A trigger for visitors who do not have the app's session cookie yet."""
    check_name("cookie", cookie)
    return lambda request: cookie not in request.cookies


def kind_of_app(app: Callable[..., Any]) -> str | None:
    """ "WSGI" or "ASGI", where that can be told without calling it."""
    if inspect.iscoroutinefunction(app) or inspect.iscoroutinefunction(type(app).__call__):
        return "ASGI"
    kinds = []
    for kind, arguments in (("WSGI", 2), ("ASGI", 3)):
        with suppress(TypeError, ValueError, NameError):
            inspect.signature(app).bind(*range(arguments))
            kinds.append(kind)
    return kinds[0] if len(kinds) == 1 else None


class Middleware:
    def __init__(
        self, app: Any, scheduler: Scheduler, trigger: Trigger | None, timer: bool
    ) -> None:
        if not callable(app) or not isinstance(scheduler, Scheduler):
            raise TypeError("SchedulerMiddleware takes an app and then a Scheduler")
        self.app = app
        self.scheduler = scheduler
        self._dispatcher = scheduler.dispatcher
        self._gate = scheduler.dispatcher.gate
        self._trigger = trigger
        if trigger is not None:
            if trigger is new_session:  # type: ignore[comparison-overlap]
                raise TypeError("write trigger=new_session(), with the parentheses")
            check_function("trigger", trigger)
            # Slow to import, so neither for every site nor in a visitor's time.
            from werkzeug.wrappers import Request

            self._request = Request
        if check_flag("timer", timer):
            self._dispatcher.timer.is_wanted = True

    def _picks(self, environ: dict[str, Any]) -> bool:
        if (trigger := self._trigger) is None:
            return True
        self._dispatcher.note_serving(environ)
        try:
            # A shallow request refuses to read the body, which belongs to the app.
            return bool(trigger(self._request(environ, populate_request=False, shallow=True)))
        except (Exception, SystemExit) as error:
            message = "the trigger failed, and counts as true"
            self._dispatcher.complaints.complain("trigger", message, error)
            return True
