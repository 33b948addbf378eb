"""A task factory for the time of a run, so that the asyncio tasks it starts tell who awaits them.

Awaiting a task that has already ended leaves no other trace.
"""

from __future__ import annotations

import asyncio
import sys
import traceback
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

from .owners import note_owner_soon, note_sole_owner
from .waiters import origin

_AS_COMPLETED = {"as_completed", "_AsCompletedIterator.__init__"}
_JOINS = {
    *("gather", "_wait", "wait_for", "shield", "TaskGroup.create_task", *_AS_COMPLETED),
    *("as_completed.<locals>._wait_for_one", "_AsCompletedIterator._wait_for_one"),
}
_EAGER: Any = getattr(asyncio, "eager_task_factory", None)  # since Python 3.12


class Child(asyncio.Task[Any]):
    on_join: Callable[[Child, object], None] | None = None
    """Called with this task and the one that begins to await it."""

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
        self._join_if_called_by(sys._getframe().f_back)  # noqa: SLF001
        super().add_done_callback(fn, **options)

    def _join_if_called_by(self, frame: FrameType | None) -> None:
        if frame and frame.f_code.co_qualname in _JOINS and _is_asyncios(frame):
            self._join()

    def _join(self) -> None:
        if not super().done():
            note_owner_soon(self)
        if self.on_join:
            self.on_join(self, asyncio.current_task(self.get_loop()))


def _make_task(make: Callable[..., Any], coroutine: Any, **options: Any) -> Any:
    """`make` is how the app makes a task."""
    is_runs = origin.get(None) is not None
    task = (Child if is_runs and make is asyncio.Task else make)(coroutine, **options)
    if is_runs and _is_in_as_completed(sys._getframe(2)):  # noqa: SLF001
        note_sole_owner(task)
    elif is_runs and make is not asyncio.Task:  # no join will tell
        note_owner_soon(task)
    return task


def _is_in_as_completed(innermost: FrameType) -> bool:
    for frame, _ in traceback.walk_stack(innermost):
        if not _is_asyncios(frame):
            break
        if frame.f_code.co_qualname in _AS_COMPLETED:
            return True
    return False


def _is_asyncios(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("asyncio.")


def _stand_in_for(original: Any) -> Any:
    # AnyIO knows an eager factory by its code, and must go round it.
    if _EAGER and getattr(original, "__code__", None) is _EAGER.__code__:
        make_eager = asyncio.create_eager_task_factory  # type: ignore[attr-defined,unused-ignore]
        [constructor] = original.__closure__
        return make_eager(partial(_make_task, constructor.cell_contents))
    make = asyncio.Task if original is None else partial(_call_factory, original)
    return lambda loop, coroutine, **options: _make_task(make, coroutine, loop=loop, **options)


def _call_factory(factory: Callable[..., Any], coroutine: Any, *, loop: Any, **options: Any) -> Any:
    return factory(loop, coroutine, **options)


@dataclass
class _Swap:
    original: Any
    stand_in: Any
    runs: int = 0


_swaps: WeakKeyDictionary[Any, _Swap] = WeakKeyDictionary()


@contextmanager
def making_children(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    if (swap := _swaps.get(loop)) is None:
        original = loop.get_task_factory()
        swap = _swaps[loop] = _Swap(original, _stand_in_for(original))
        loop.set_task_factory(swap.stand_in)
    swap.runs += 1
    try:
        yield
    finally:
        swap.runs -= 1
        if not swap.runs:
            del _swaps[loop]
            if loop.get_task_factory() is swap.stand_in:  # else the app has set another meanwhile
                loop.set_task_factory(swap.original)
