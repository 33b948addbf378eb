"""A task factory for the time of a run, so that the asyncio tasks it starts tell who awaits them.

Awaiting a task that has already ended leaves no other trace.
"""

from __future__ import annotations

import asyncio
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from itertools import islice
from types import FrameType
from typing import Any

from .waiters import origin

_AS_COMPLETED = {"as_completed", "_AsCompletedIterator.__init__"}
_JOINS = {
    *("gather", "_wait", "wait_for", "shield", "TaskGroup.create_task", *_AS_COMPLETED),
    *("as_completed.<locals>._wait_for_one", "_AsCompletedIterator._wait_for_one"),
}
_LONGEST_WAY_IN = 8
"""In frames, from the caller of `as_completed` to the factory."""


class Child(asyncio.Task[Any]):
    on_join: Callable[[Child, object], None] | None = None
    """Called with this task and the one that begins to await it."""
    as_completed_in: FrameType | None = None
    """The caller of the `as_completed` that made it of a coroutine. Nobody else has it then."""

    def __await__(self) -> Generator[Any, None, Any]:
        self._join()
        return super().__await__()

    def done(self) -> bool:
        self._join_if_called_by(sys._getframe().f_back)  # noqa: SLF001
        return super().done()

    def result(self) -> Any:
        self._join_if_called_by(sys._getframe().f_back)  # noqa: SLF001
        return super().result()

    def add_done_callback(self, fn: Any, /, **options: Any) -> None:
        super().add_done_callback(fn, **options)
        self._join_if_called_by(sys._getframe().f_back)  # noqa: SLF001

    def _join_if_called_by(self, frame: FrameType | None) -> None:
        if self.on_join and frame and _is_asyncios(frame) and frame.f_code.co_qualname in _JOINS:
            self._join()

    def _join(self) -> None:
        if self.on_join:
            self.on_join(self, asyncio.current_task(self.get_loop()))


def _make_task(coroutine: Any, **options: Any) -> asyncio.Task[Any]:
    if origin.get(None) is None:
        return asyncio.Task(coroutine, **options)
    child = Child(coroutine, **options)
    child.as_completed_in = _caller_of_as_completed(sys._getframe(2))  # noqa: SLF001
    return child


def _caller_of_as_completed(innermost: FrameType) -> FrameType | None:
    is_inside = False
    for frame, _ in islice(traceback.walk_stack(innermost), _LONGEST_WAY_IN):
        if not _is_asyncios(frame):
            return frame if is_inside else None
        is_inside = is_inside or frame.f_code.co_qualname in _AS_COMPLETED
    return None


def _is_asyncios(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("asyncio.")


_STAND_INS: dict[Any, Any] = {
    None: lambda loop, coroutine, **options: _make_task(coroutine, loop=loop, **options)
}
if sys.version_info >= (3, 12):
    _STAND_INS[asyncio.eager_task_factory] = asyncio.create_eager_task_factory(_make_task)
_ORIGINALS = {ours: original for original, ours in _STAND_INS.items()}
_runs_on: Counter[object] = Counter()


@contextmanager
def making_children(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    """A factory of the app's own stays, since it would not make tasks of our class."""
    _swap_factory(loop, _STAND_INS)
    _runs_on[loop] += 1
    try:
        yield
    finally:
        _runs_on[loop] -= 1
        if not _runs_on[loop]:
            del _runs_on[loop]
            _swap_factory(loop, _ORIGINALS)


def _swap_factory(loop: asyncio.AbstractEventLoop, swaps: dict[Any, Any]) -> None:
    for old, new in swaps.items():
        if loop.get_task_factory() is old:
            loop.set_task_factory(new)
