"""Where a Django request meets the scheduler.

Due work is started from Django's request signals. They come for every request, also for one that
an earlier middleware answers from a cache, so the place in MIDDLEWARE does not matter.
"""

from __future__ import annotations

import asyncio
import signal
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any

from asgiref.sync import async_to_sync, iscoroutinefunction, markcoroutinefunction
from django.core.handlers.base import BaseHandler
from django.core.signals import request_finished, request_started
from django.http import HttpRequest

from .._dispatch.dispatcher import Dispatcher, request_handlers
from .._system import hosts
from .._system.log import logger
from .apps import site_config


class SchedulerMiddleware:
    """Starts due tasks in the background of requests, under WSGI and ASGI."""

    sync_capable = async_capable = True

    def __init__(self, get_response: Callable[[HttpRequest], Any]) -> None:
        self._get_response = get_response
        self._is_async = iscoroutinefunction(get_response)
        if self._is_async:
            markcoroutinefunction(self)
        self._config = site_config()
        self._dispatcher = self._config.scheduler.dispatcher
        for module, error in self._config.failed_imports.items():
            logger().warning("%s cannot be imported, so its tasks are missing: %s", module, error)
        request_handlers.add(BaseHandler.get_response.__code__)
        # Once, though a test client makes a middleware for each test.
        request_started.connect(self._on_first_request, weak=False, dispatch_uid=__name__)
        request_finished.connect(self._after_response, weak=False, dispatch_uid=__name__)

    def __call__(self, request: HttpRequest) -> Any:
        if self._is_async:
            return self._call_async(request)
        return self._before_stream(self._get_response(request))

    async def _call_async(self, request: HttpRequest) -> Any:
        return self._before_stream(await self._get_response(request))

    def _before_stream(self, response: Any) -> Any:
        """A stream may last for hours, or wait for the very job that its view has scheduled."""
        if response.streaming and hosts.threads_run() and self._poke() is not None:
            self._dispatcher.gate.wake()  # no thread to be had, so after the response
        return response

    def _after_response(self, **details: object) -> None:
        if work := self._poke():
            hosts.release_client()
            work()

    def _poke(self) -> Callable[[], None] | None:
        if monotonic() < self._dispatcher.gate.opens_at:
            return None
        self._config.import_urlconf()
        return self._dispatcher.poke("request")

    def _on_first_request(self, **details: object) -> None:
        # Only ASGI has a scope. Under WSGI, async_to_sync makes a loop that ends with its call.
        if "scope" in details:
            async_to_sync(_meet_server)(self._dispatcher)
        self._dispatcher.note_serving(None)
        # Last, so that a request that comes meanwhile starts no task before the loop is known.
        request_started.disconnect(dispatch_uid=__name__)


async def _meet_server(dispatcher: Dispatcher) -> None:
    """A coroutine in order to run on the server's loop, and so in the thread that has signals."""
    dispatcher.loop = asyncio.get_running_loop()
    _stop_runs_before_uvicorn(dispatcher)


def _is_uvicorns(handler: object) -> bool:
    return str(getattr(handler, "__module__", "")).startswith("uvicorn.")


def _stop_runs_before_uvicorn(dispatcher: Dispatcher) -> None:
    """uvicorn ends its process with no exit hooks, and Django has no lifespan to hear of that.

    So runs get their chance to stop first, while the server goes on serving.
    """
    loop, shut_down = asyncio.get_running_loop(), signal.getsignal(signal.SIGTERM)
    if not (callable(shut_down) and _is_uvicorns(shut_down)):
        return

    def stop_runs() -> None:
        stopped = loop.run_in_executor(None, dispatcher.pool.stop)
        stopped.add_done_callback(lambda _: shut_down(signal.SIGTERM, None))

    with suppress(ValueError):  # the server has been moved to another thread
        signal.signal(signal.SIGTERM, lambda *_: loop.call_soon_threadsafe(stop_runs))
