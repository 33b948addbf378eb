"""Run a task's coroutine on the app's event loop, or on a fresh one, while its thread waits.

That thread does the run's store work meanwhile, so that the app's loop is never blocked by it.
"""

from __future__ import annotations

import _thread
import asyncio
import math
import time
from _queue import Empty, SimpleQueue  # gevent replaces the one in `queue`
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextvars import Context, copy_context
from functools import partial
from typing import Any

from .._model.states import Outcome
from .._system import threads
from . import leftovers
from .branches import Branches
from .control import Control
from .scopes import Stop
from .site import take_to_loop

_POLL_SECONDS = 0.05
_LOOP_ENDED = "its event loop has ended; it goes on in another"


class Awaiter:
    def __init__(self, control: Control) -> None:
        self.branches = Branches(control.scope)
        self._control = control
        self._errands: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._loop_thread: int | None = None
        self._outcome: Future[Any] = Future()
        self._has_begun = False
        self._thread_calls: dict[int, Context] = {}
        """Those that a cancellation has left behind, since it cannot end a thread."""

    def wait_for(self, awaitable: Awaitable[Any]) -> Any:
        control, loop = self._control, self._control.terms.loop
        outer, control.awaiting = control.awaiting, self
        take = take_to_loop.get()
        supervising = self._supervise(take(awaitable) if take else awaitable)
        try:
            if loop is not None and loop.is_running():
                asyncio.run_coroutine_threadsafe(supervising, loop)
                self._run_errands(loop.is_running)
            elif threads.running_loop():  # which we are holding up
                threads.start_thread(partial(copy_context().run, asyncio.run, supervising))
                self._run_errands(lambda: True)
            else:
                asyncio.run(supervising)
        finally:
            control.awaiting = outer
        if not self._outcome.done():
            raise self._stop_part_way(Stop(Outcome.STOPPED, _LOOP_ENDED))
        for call in self._thread_calls.values():
            leftovers.wait_for_thread(call)
        result, error = self._outcome.result()
        if error is not None:
            raise error
        return result

    def is_on_loop(self) -> bool:
        return self._loop_thread == _thread.get_ident()

    def is_in_own_task(self) -> bool:
        """The run's asyncio task, or that of a step or an item."""
        return self.is_on_loop() and asyncio.current_task() is self.branches.scope.branch

    async def off_loop(self, work: Callable[[], Any]) -> Any:
        if self._control.is_owner():  # the loop is this run's alone
            return work()
        errand: Future[Any] = Future()
        errand.set_running_or_notify_cancel()  # it is done even if its caller is cancelled
        self._errands.put(partial(copy_context().run, _fulfil, errand, work))
        return await asyncio.wrap_future(errand)

    def _run_errands(self, loop_is_alive: Callable[[], bool]) -> None:
        while not (self._outcome.done() and self._errands.empty()):
            try:
                self._errands.get(timeout=_POLL_SECONDS)()
            except Empty:
                if not loop_is_alive():
                    return

    async def _supervise(self, awaitable: Awaitable[Any]) -> None:
        self._loop_thread, branches = _thread.get_ident(), self.branches
        task = branches.base.branch = asyncio.create_task(self._contain(awaitable))
        for ours in filter(None, (task, asyncio.current_task())):
            ours.set_name(leftovers.OUR_TASK)
        cancel_at, cancelled = math.inf, False
        try:
            while not (await asyncio.wait([task], timeout=_POLL_SECONDS))[0]:
                await self.off_loop(self._control.poll)
                reason = self._control.reason_to_stop(budget=False)
                if cancelled or task.done() or reason is None or reason.cancels_after is None:
                    continue
                cancel_at = min(cancel_at, time.monotonic() + reason.cancels_after)
                if time.monotonic() >= cancel_at and (
                    reason.outcome == Outcome.TIMEOUT or not branches.has_unrepeatable
                ):
                    cancelled = self._cancel(task, reason)
        except asyncio.CancelledError:
            self._cancel(task, Stop(Outcome.STOPPED, _LOOP_ENDED))
            raise

    def _cancel(self, task: asyncio.Future[None], reason: Stop) -> bool:
        self._thread_calls |= leftovers.thread_calls()
        self.branches.cut(self._stop_part_way(reason))
        return self.branches.has_returned or task.cancel()

    def _stop_part_way(self, reason: Stop) -> Stop:
        """As after a kill, only a job that is made for it starts again by itself."""
        control = self._control
        may_repeat = control.job.resumable or control.has_checkpoints or control.spec.retries
        if reason.outcome == Outcome.STOPPED and self._has_begun and not may_repeat:
            cause = str(reason).partition(";")[0]
            detail = f"{cause}; it was cut off part way, and starting again could repeat its work"
            reason = Stop(Outcome.STOPPED, detail, is_final=True)
        control.stop(reason)
        return reason

    async def _contain(self, awaitable: Awaitable[Any]) -> None:
        """A task's SystemExit would otherwise end the app's loop."""
        outcome: tuple[Any, BaseException | None]
        self._has_begun = True
        try:
            outcome = await awaitable, None
        except BaseException as error:
            outcome = None, error
        try:
            await self.branches.end()
            # What still awaits a thread was not cancelled, and may be meant to last.
            for call in leftovers.thread_calls() if self._thread_calls else ():
                self._thread_calls.pop(call, None)
        finally:
            self._outcome.set_result(outcome)
            self._errands.put(lambda: None)  # wakes the waiting thread


def _fulfil(errand: Future[Any], work: Callable[[], Any]) -> None:
    try:
        errand.set_result(work())
    except BaseException as error:
        errand.set_exception(error)
