"""Where a request meets the scheduler."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from time import monotonic
from typing import TYPE_CHECKING

from ._dispatch.dispatcher import request_handlers
from ._edge import Middleware, Trigger, kind_of_app
from ._scheduler import Scheduler
from ._system import hosts
from ._system.testruns import find_flask_app

if TYPE_CHECKING:
    from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment


class SchedulerMiddleware(Middleware):
    """Starts due tasks in the background of requests, or of those that `trigger` picks."""

    app: WSGIApplication

    def __init__(
        self,
        app: WSGIApplication,
        scheduler: Scheduler,
        *,
        trigger: Trigger | None = None,
        timer: bool = False,
    ) -> None:
        super().__init__(app, scheduler, trigger, timer)
        if kind_of_app(app) == "ASGI":
            raise TypeError(
                f"{app!r:.80} is an ASGI app; wrap it in piggycron.asgi.SchedulerMiddleware"
            )
        self._cgi = hosts.is_cgi()
        self._plain = trigger is None and not self._cgi
        if (flask_app := find_flask_app(app)) is not None:
            self._dispatcher.site.flask_apps.add(flask_app)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if not self._plain:
            return self._choose(environ, start_response)
        app = self.app
        try:
            response = app(environ, start_response)
        except BaseException:
            if monotonic() >= self._gate.opens_at:  # a broken page must not stop the tasks
                self._dispatcher.poke("request", environ)
            raise
        # After the app, so that a job that the view has just scheduled starts now.
        if monotonic() < self._gate.opens_at:
            return response
        return _then(response, self._dispatcher.poke("request", environ))

    def _choose(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        dispatcher, work = self._dispatcher, None
        picked = monotonic() >= self._gate.opens_at and self._picks(environ)
        if picked and self._cgi:  # fork now, before the app opens connections that we would share
            picked = False
            dispatcher.poke("request", environ)
        wakes = self._gate.wakes
        try:
            response = self.app(environ, start_response)
        finally:
            # Work that the view itself asked for does not wait for another visitor.
            if picked or wakes != self._gate.wakes:
                work = dispatcher.poke("request", environ)
        return _then(response, work)


request_handlers.add(SchedulerMiddleware.__call__.__code__)


def _then(response: Iterable[bytes], work: Callable[[], None] | None) -> Iterable[bytes]:
    return response if work is None else _ThenWork(response, work)


class _ThenWork:
    """The last resort where there is no thread: work when the server closes the response."""

    def __init__(self, response: Iterable[bytes], work: Callable[[], None]) -> None:
        self._response = response
        self._work = work

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._response)

    def close(self) -> None:
        try:
            getattr(self._response, "close", bool)()
        finally:
            hosts.release_client()
            self._work()
