"""The URL for uptime monitors."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from .._scheduler import Scheduler
from .._store import Room, StoreError
from .._wsgi import SchedulerMiddleware

if TYPE_CHECKING:
    from wsgiref.types import StartResponse, WSGIEnvironment


class HealthApp:
    """Wakes the scheduler. Answers 200, or 503 with no details if anything needs attention."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._waking = SchedulerMiddleware(self._answer, scheduler)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        return self._waking(environ, start_response)

    def _answer(self, environ: WSGIEnvironment, start_response: StartResponse) -> list[bytes]:
        healthy = self._is_healthy()
        body = b"ok\n" if healthy else b"unhealthy\n"
        start_response(
            "200 OK" if healthy else "503 Service Unavailable",
            [
                ("Content-Type", "text/plain; charset=utf-8"),
                ("Content-Length", str(len(body))),
                ("Cache-Control", "no-store"),
            ],
        )
        return [] if environ.get("REQUEST_METHOD") == "HEAD" else [body]

    def _is_healthy(self) -> bool:
        try:
            store = self._scheduler.dispatcher.site.store
            # Proves that it can be written and locked, and changes nothing.
            with store.connection.kept_open():
                with store.write(patience=3, room=Room.AMPLE):
                    pass
                with store.locks("health"):
                    return all(status.healthy for status in self._scheduler.status())
        except StoreError as error:
            self._scheduler.dispatcher.complaints.complain("store", str(error))
            return False
