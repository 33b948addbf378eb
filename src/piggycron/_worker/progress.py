"""Steps and items. They are written as coroutines, so that one text serves both kinds of task.

In a plain task nothing here ever suspends, and `run_through` drives them with no event loop.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Sized
from contextvars import ContextVar
from functools import partial
from hashlib import blake2b
from typing import Any, NamedTuple

from .._model import values
from .._model.durations import Rate
from .._model.rows import ItemRow
from .._model.spec import check_ran, is_awaitable
from .._model.states import ItemState, Wait
from .._model.text import storable
from .control import Control
from .errors import gist, is_clean_exit, is_failure
from .items import Tally, check_label
from .journal import Journal
from .rates import Limiter

_VALUES = (str, int, float, tuple, list, dict, os.PathLike)


class _Scope(NamedTuple):
    """A call is named by what encloses it, and by how often it has been made there."""

    owner: object
    name: str
    calls: Counter[str]


_scope: ContextVar[_Scope | None] = ContextVar("piggycron_scope", default=None)


def run_through(coroutine: Coroutine[Any, Any, Any]) -> Any:
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value
    raise AssertionError("a plain task's step was suspended")


def wait_for(control: Control, result: Any) -> Any:
    """What a function's call comes to, once it has been awaited if need be."""
    if is_awaitable(result):
        from .awaiting import Awaiter

        result = Awaiter(control).wait_for(result)
    return check_ran(result, was_awaited=True)


class Progress:
    def __init__(self, control: Control) -> None:
        self.journal = Journal(control)
        self._control = control
        self._top = _Scope(self, "", Counter())

    def name_call(self, call: str) -> str:
        scope = _scope.get()
        scope = scope if scope is not None and scope.owner is self else self._top
        scope.calls[call] += 1
        return _digest(f"{scope.name} {scope.calls[call]} {call}")

    async def step(self, name: str, title: str, func: Callable[..., Any], *args: object) -> Any:
        journal, control = self.journal, self._control
        if not journal.is_loaded:
            await self._use_store(journal.load)
        item = journal.others.pop(name, None)
        if item is None:
            await self._use_store(journal.before_step)
            control.obey(budget=journal.has_progressed)
            result = await self._call(name, func, *args)
            value = values.encode(f"the result of step {title!r}", result)
            item = ItemRow(control.job.id, name, ItemState.DONE, value)
            journal.unsaved.append(item)
            journal.progress = storable(f"step {title!r:.200} done", 300)
            await self._use_store(journal.save)
        return values.decode(item.value or "null")

    async def each(
        self,
        scope: str,
        items: Any,
        action: Callable[[Any], object],
        *,
        skip: bool,
        key: Callable[[Any], object],
        rate: Rate | None,
    ) -> None:
        journal, control = self.journal, self._control
        if not journal.is_loaded:
            await self._use_store(journal.load)
        limiter = Limiter(control.spec.name, "items", rate) if rate else None
        streams = control.awaiting is not None and hasattr(items, "__aiter__")
        tally = Tally(len(items) if isinstance(items, Sized) and not streams else None)
        done, seen, journal.progress = journal.done, set(), tally
        try:
            async for batch in _one_by_one(items) if streams else _all_at_once(items):
                for item in batch:
                    label = str(key(item))
                    name = _digest(f"{scope} {label}")
                    if name in done:
                        done.remove(name)
                    elif name in seen:
                        _count_repeat(tally, label, key is str and not isinstance(item, _VALUES))
                    elif name in journal.others:
                        _count_earlier(tally, journal.others.pop(name))
                    else:
                        check_label(label)
                        started = ItemRow(
                            control.job.id, name, ItemState.STARTED, storable(label, 200)
                        )
                        await self._do(partial(action, item), started, skip, limiter, tally)
                    seen.add(name)
                    tally.seen += 1
        finally:
            if journal.unsaved and control.stopped is None and not control.is_forked():
                await self._use_store(journal.save)
        tally.raise_failures()

    async def _do(
        self,
        action: Callable[[], object],
        item: ItemRow,
        skip: bool,
        limiter: Limiter | None,
        tally: Tally,
    ) -> None:
        journal, control, began = self.journal, self._control, False
        try:
            await self._use_store(partial(journal.before_item, item if skip else None, limiter))
            if control.stopped is not None:
                raise control.stopped
            began, control.unrepeatable = True, control.unrepeatable + skip
            try:
                await self._call(item.name, action)
            finally:
                control.unrepeatable -= skip
            journal.unsaved.append(item._replace(state=ItemState.DONE, value=None))
        except BaseException as error:
            stop = control.stopped
            if not began or (stop and stop.wait in (Wait.DEFERRAL, Wait.RATE)):
                journal.undone.append(item)
            elif is_failure(error) and not (stop or control.is_forked()):
                failure = storable(f"{item.value!r}: {gist(error)}", 400)
                journal.unsaved.append(item._replace(state=ItemState.FAILED, value=failure))
                tally.add_failure(failure, error)
                return
            raise
        finally:
            journal.progress = tally

    async def _call(self, name: str, func: Callable[..., Any], *args: object) -> Any:
        control, result = self._control, None
        token = _scope.set(_Scope(self, name, Counter()))
        try:
            result = func(*args)
            if control.awaiting is None:
                result = wait_for(control, result)
            else:
                result = check_ran(
                    await result if is_awaitable(result) else result, was_awaited=True
                )
        except SystemExit as exit:
            if control.is_forked() or not is_clean_exit(exit):
                raise
            result = None
        finally:
            _scope.reset(token)
        if control.stopped is not None:  # the function caught our Stop, and so did not finish
            raise control.stopped
        return result

    async def _use_store(self, work: Callable[[], object]) -> None:
        if self._control.awaiting is None:
            work()
        else:
            await self._control.awaiting.off_loop(work)


async def _all_at_once(items: Iterable[Any]) -> AsyncIterator[Iterable[Any]]:
    yield items


async def _one_by_one(items: Any) -> AsyncIterator[Iterable[Any]]:
    async for item in items:
        yield (item,)


def _count_repeat(tally: Tally, label: str, unclear: bool) -> None:
    """Equal text is one item; two objects that merely print alike may be two."""
    if unclear:
        tally.add_failure(f"{label!r:.200} is the key of two items; pass key=")
    else:
        tally.repeats += 1


def _count_earlier(tally: Tally, item: ItemRow) -> None:
    if item.state == ItemState.FAILED:
        tally.add_failure(item.value or "")
    else:
        tally.in_doubt += 1


def _digest(text: str) -> str:
    return blake2b(text.encode("utf-8", "surrogatepass"), digest_size=12).hexdigest()
