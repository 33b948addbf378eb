"""Run a task's coroutine on the app's event loop, or on a fresh one, while its thread waits.

That thread does the run's store work meanwhile, so that the app's loop is never blocked by it.
"""

from __future__ import annotations

import _thread
import asyncio
import math
import time
from _queue import Empty, SimpleQueue  # gevent replaces the one in `queue`
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from contextvars import copy_context
from functools import partial
from typing import Any

from .._model.states import Outcome
from .._system import threads
from .control import Control
from .scopes import Scope, Stop, async_scope

_POLL_SECONDS = 0.05
_LOOP_ENDED = "its event loop has ended; it goes on in another"


class Awaiter:
    def __init__(self, control: Control) -> None:
        self._control = control
        self._errands: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._loop_thread: int | None = None
        self._outcome: Future[Any] = Future()
        self._base = control.scope
        self._under_way: set[Scope] = set()
        self._branches: list[Any] = []
        """The asyncio task of each call of `step` or `each` that has not ended."""
        self._has_returned = False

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

    @property
    def scope(self) -> Scope:
        owner, scope = async_scope.get() or (self, self._base)
        return scope if owner is self else self._base

    @contextmanager
    def inside(self, scope: Scope) -> Iterator[None]:
        scope.branch, token = asyncio.current_task(), async_scope.set((self, scope))
        try:
            yield
        finally:
            async_scope.reset(token)

    async def drive(self, call: Coroutine[Any, Any, Any]) -> Any:
        """Await a call of `step` or `each`, which must not outlive the run."""
        with closing(call):
            self._refuse_if_over()
            self._branches.append(branch := asyncio.current_task())
            try:
                return await call
            finally:
                self._branches.remove(branch)

    def _refuse_if_over(self) -> None:
        if self._has_returned and self.scope not in self._under_way:
            raise asyncio.CancelledError

    @contextmanager
    def waiting_for(self, scope: Scope) -> Iterator[None]:
        """The run does not end before this step or item does."""
        self._refuse_if_over()
        self._under_way.add(scope)
        try:
            yield
        finally:
            self._under_way.remove(scope)

    def name_in_branch(self, call: str) -> str:
        """Asyncio tasks take no fixed order, so one's calls go by its function as well."""
        scope, task = self.scope, asyncio.current_task()
        if task is None or task is scope.branch:
            return call
        name = f"{call} in {getattr(task.get_coro(), '__qualname__', '')}"
        if scope.callers.setdefault(name, task) is not task:
            raise RuntimeError(
                f"{name} is called by two asyncio tasks, which a resumed run could mix up; "
                "give each a step with a name of its own, such as f'invoice {customer.id}'"
            )
        return name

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
        self._loop_thread = _thread.get_ident()
        task = self._base.branch = asyncio.ensure_future(self._contain(awaitable))
        cancel_at, cancelled = math.inf, False
        try:
            while not (await asyncio.wait([task], timeout=_POLL_SECONDS))[0]:
                await self.off_loop(self._control.poll)
                reason = self._control.reason_to_stop(budget=False)
                if cancelled or task.done() or reason is None or reason.cancels_after is None:
                    continue
                cancel_at = min(cancel_at, time.monotonic() + reason.cancels_after)
                in_skip_item = any(scope.is_unrepeatable for scope in self._under_way)
                if time.monotonic() >= cancel_at and (
                    reason.outcome == Outcome.TIMEOUT or not in_skip_item
                ):
                    cancelled = self._cancel(task, reason)
        except asyncio.CancelledError:
            self._cancel(task, Stop(Outcome.STOPPED, _LOOP_ENDED))
            raise

    def _cancel(self, task: asyncio.Future[None], reason: Stop) -> bool:
        self._control.stop(reason)
        for scope in self._under_way:
            scope.cut(reason)
            if self._has_returned and scope.branch is not None:
                scope.branch.cancel()
        return self._has_returned or task.cancel()

    async def _contain(self, awaitable: Awaitable[Any]) -> None:
        """A task's SystemExit would otherwise end the app's loop."""
        outcome: tuple[Any, BaseException | None]
        try:
            outcome = await awaitable, None
        except BaseException as error:
            outcome = None, error
        self._has_returned = True
        try:
            await self._end_branches()
        finally:
            self._outcome.set_result(outcome)
            self._errands.put(lambda: None)  # wakes the waiting thread

    async def _end_branches(self) -> None:
        """When one branch raises, `gather` leaves the others running."""
        while self._under_way:
            await asyncio.sleep(0.005)
        for branch in set(self._branches):
            branch.cancel()
        while self._branches:
            await asyncio.sleep(0.005)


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
