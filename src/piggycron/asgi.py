"""Where an ASGI request meets the scheduler. Nothing here waits on the event loop's thread."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, MutableMapping
from time import monotonic
from typing import Any

from ._edge import Middleware, Trigger, kind_of_app
from ._scheduler import Scheduler

__all__ = ["SchedulerMiddleware"]

_Message = MutableMapping[str, Any]
_Receive = Callable[[], Awaitable[_Message]]
_Send = Callable[[_Message], Awaitable[None]]


class SchedulerMiddleware(Middleware):
    """Starts due tasks in the background of requests, or of those that `trigger` picks."""

    def __init__(
        self,
        app: Callable[..., Awaitable[None]],
        scheduler: Scheduler,
        *,
        trigger: Trigger | None = None,
        timer: bool = False,
    ) -> None:
        super().__init__(app, scheduler, trigger, timer)
        if kind_of_app(app) == "WSGI":
            raise TypeError(f"{app!r:.80} is a WSGI app; wrap it in piggycron.SchedulerMiddleware")

    async def __call__(self, scope: _Message, receive: _Receive, send: _Send) -> None:
        if scope["type"] == "lifespan":
            await self._lifespan(scope, receive, send)
            return
        gate, app = self._gate, self.app
        # Before the app, since a stream or a websocket may last for hours.
        if monotonic() >= gate.opens_at:
            self._meet_loop()
            if self._trigger is None or self._picks(_environ(scope)):
                self._poke()
        wakes = gate.wakes
        await app(scope, receive, send)
        if wakes != gate.wakes and not gate.opens_at:  # the view asked for work
            self._poke()

    def _meet_loop(self) -> None:
        try:
            self._dispatcher.loop = asyncio.get_running_loop()
        except RuntimeError:  # under Trio, async tasks get a loop of their own
            self._dispatcher.loop = None

    def _poke(self) -> None:
        if self._dispatcher.poke("request") is not None:  # no thread to be had just now
            self._gate.open_within(1)

    async def _lifespan(self, scope: _Message, receive: _Receive, send: _Send) -> None:
        has_listened = False

        async def listen() -> _Message:
            nonlocal has_listened
            has_listened, message = True, await receive()
            # Before the app hears of it, while what its tasks use is still open.
            if message["type"] == "lifespan.shutdown" and self._dispatcher.loop is not None:
                await asyncio.to_thread(self._dispatcher.drain)
            return message

        async def answer(message: _Message) -> None:
            if message["type"] == "lifespan.startup.complete":
                self._dispatcher.note_serving(None)
            await send(message)

        self._meet_loop()  # the app's startup may poke
        try:
            await self.app(scope, listen, answer)
        except Exception as error:
            if has_listened or not _declines_lifespan(error):
                raise
        # The app has no lifespan, as Django has none. Without one a server just ends the process.
        if not has_listened:
            for _ in ("startup", "shutdown"):
                await answer({"type": f"{(await listen())['type']}.complete"})


def _declines_lifespan(error: Exception) -> bool:
    """As Django does, or an app that asserts the scope's type. Any other error is a real fault."""
    return isinstance(error, AssertionError) or "lifespan" in str(error)


def _environ(scope: _Message) -> dict[str, Any]:
    """As much as a trigger's request needs."""
    host, port = scope.get("server") or ("localhost", 80)
    root = scope.get("root_path", "")
    environ = {
        "REQUEST_METHOD": scope.get("method", "GET"),
        "SCRIPT_NAME": root.encode().decode("latin-1"),
        "PATH_INFO": scope.get("path", "/")
        .removeprefix(root)
        .encode(errors="replace")
        .decode("latin-1"),
        "QUERY_STRING": scope.get("query_string", b"").decode("latin-1"),
        "SERVER_NAME": host,
        "SERVER_PORT": str(port or ""),
        "REMOTE_ADDR": (scope.get("client") or [None])[0],
        "wsgi.url_scheme": scope.get("scheme", "http"),
    }
    for raw_name, raw_value in scope.get("headers", ()):
        name, value = (
            raw_name.decode("latin-1").upper().replace("-", "_"),
            raw_value.decode("latin-1"),
        )
        name = name if name in ("CONTENT_TYPE", "CONTENT_LENGTH") else f"HTTP_{name}"
        joiner = "; " if name == "HTTP_COOKIE" else ", "
        environ[name] = f"{environ[name]}{joiner}{value}" if name in environ else value
    return environ
