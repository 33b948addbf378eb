"""The URL for uptime monitors."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from .._middleware import SchedulerMiddleware
from .._scheduler import Scheduler
from .._store import StoreError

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
            store = self._scheduler._runner.store
            # Proves that it can be written and locked, and changes nothing.
            with store.session(patience=3) as db, db.locks("health"), db.transaction(write=True):
                pass
            return all(status.healthy for status in self._scheduler.status())
        except StoreError as error:
            self._scheduler._dispatcher.complain("store", str(error))
            return False
