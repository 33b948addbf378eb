"""The steps and items of an async task, which may be under way side by side."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine, Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from typing import Any

from ..scopes import Scope, Stop

_POLL_SECONDS = 0.005

_innermost: ContextVar[tuple[Branches, Scope] | None] = ContextVar("piggycron_scope", default=None)
"""With the branches that it belongs to, since a context can outlive a run."""


class Branches:
    def __init__(self, base: Scope) -> None:
        self.base = base
        self.has_returned = False
        """Whether the coroutine that they all stem from has ended."""
        self._under_way: set[Scope] = set()
        self._callers: list[Any] = []
        """The asyncio task of each call of `step` or `each` that has not ended."""

    @property
    def scope(self) -> Scope:
        owner, scope = _innermost.get() or (self, self.base)
        return scope if owner is self else self.base

    @property
    def has_unrepeatable(self) -> bool:
        return any(scope.is_unrepeatable for scope in self._under_way)

    def includes(self, task: object) -> bool:
        """Whether the run cannot end while this asyncio task goes on as it is."""
        return task is self.base.branch or task in self._callers

    @contextmanager
    def inside(self, scope: Scope) -> Iterator[None]:
        scope.branch, token = asyncio.current_task(), _innermost.set((self, scope))
        try:
            yield
        finally:
            _innermost.reset(token)

    async def drive(self, call: Coroutine[Any, Any, Any]) -> Any:
        """Await a call of `step` or `each`, which must not outlive the run."""
        with closing(call):
            self._refuse_if_over()
            self._callers.append(caller := asyncio.current_task())
            try:
                return await call
            finally:
                self._callers.remove(caller)

    def _refuse_if_over(self) -> None:
        if self.has_returned and self.scope not in self._under_way:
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

    def name_call(self, call: str) -> str:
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

    def cut(self, reason: Stop) -> None:
        for scope in self._under_way:
            scope.cut(reason)
            if self.has_returned and scope.branch is not None:
                scope.branch.cancel()

    async def end(self) -> None:
        """When one branch raises, `gather` leaves the others running."""
        self.has_returned = True
        while self._under_way:
            await asyncio.sleep(_POLL_SECONDS)
        for caller in set(self._callers):
            caller.cancel()
        while self._callers:
            await asyncio.sleep(_POLL_SECONDS)
