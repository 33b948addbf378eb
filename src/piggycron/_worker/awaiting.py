"""Run a task's coroutine on the app's event loop, or on a fresh one, while its thread waits.

That thread does the run's store work meanwhile, so that the app's loop is never blocked by it.
"""

from __future__ import annotations

import _thread
import asyncio
from _queue import Empty, SimpleQueue  # gevent replaces the one in `queue`
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextvars import copy_context
from functools import partial
from typing import Any

from .._model.states import Outcome
from .._system import threads
from .control import Control, Stop

_POLL_SECONDS = 0.05
_LOOP_ENDED = "its event loop has ended; it goes on in another"


class Awaiter:
    def __init__(self, control: Control) -> None:
        self._control = control
        self._errands: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._loop_thread: int | None = None
        self._outcome: Future[Any] = Future()

    def wait_for(self, awaitable: Awaitable[Any]) -> Any:
        control, loop = self._control, self._control.terms.loop
        outer, control.awaiting = control.awaiting, self
        supervising = self._supervise(awaitable)
        try:
            if loop is not None and loop.is_running():
                asyncio.run_coroutine_threadsafe(supervising, loop)
                self._run_errands(loop.is_running)
            elif _has_running_loop():  # which we are holding up
                threads.start_thread(partial(copy_context().run, asyncio.run, supervising))
                self._run_errands(lambda: True)
            else:
                asyncio.run(supervising)
        finally:
            control.awaiting = outer
        if not self._outcome.done():
            raise control.stop(Stop(Outcome.STOPPED, _LOOP_ENDED))
        result, error = self._outcome.result()
        if error is not None:
            raise error
        return result

    def is_on_loop(self) -> bool:
        return self._loop_thread == _thread.get_ident()

    async def off_loop(self, work: Callable[[], Any]) -> Any:
        if self._control.is_owner():  # the loop is this run's alone
            return work()
        errand: Future[Any] = Future()
        errand.set_running_or_notify_cancel()  # it is done even if its caller is cancelled
        self._errands.put(partial(_fulfil, errand, work))
        return await asyncio.wrap_future(errand)

    def _run_errands(self, loop_is_alive: Callable[[], bool]) -> None:
        while not (self._outcome.done() and self._errands.empty()):
            try:
                self._errands.get(timeout=_POLL_SECONDS)()
            except Empty:
                if not loop_is_alive():
                    return

    async def _supervise(self, awaitable: Awaitable[Any]) -> None:
        control = self._control
        self._loop_thread = _thread.get_ident()
        task, cancelled = asyncio.ensure_future(self._contain(awaitable)), False
        try:
            while not (await asyncio.wait([task], timeout=_POLL_SECONDS))[0]:
                await self.off_loop(control.poll)
                reason = control.reason_to_stop(budget=False)
                if reason and reason.at_once and not (cancelled or task.done()):
                    control.stop(reason)
                    cancelled = task.cancel()
        except asyncio.CancelledError:
            control.stop(Stop(Outcome.STOPPED, _LOOP_ENDED))
            task.cancel()
            raise

    async def _contain(self, awaitable: Awaitable[Any]) -> None:
        """A task's SystemExit would otherwise end the app's loop."""
        try:
            self._outcome.set_result((await awaitable, None))
        except BaseException as error:
            self._outcome.set_result((None, error))
        self._errands.put(lambda: None)  # wakes the waiting thread


def _fulfil(errand: Future[Any], work: Callable[[], Any]) -> None:
    try:
        errand.set_result(work())
    except BaseException as error:
        errand.set_exception(error)


def _has_running_loop() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False
