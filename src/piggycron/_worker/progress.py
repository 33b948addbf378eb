"""Steps and items. They are written as coroutines, so that one text serves both kinds of task.

In a plain task nothing here ever suspends, and `run_through` drives them with no event loop.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Sized
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from hashlib import blake2b
from typing import Any

from .._model import values
from .._model.durations import Rate
from .._model.rows import UNCOMMITTED, ItemRow
from .._model.spec import NO_RETRY, check_ran, is_awaitable
from .._model.states import ItemState, Outcome, Wait
from .._model.text import storable
from .control import Control
from .errors import gist, is_clean_exit, is_failure
from .items import Tally, check_identity, is_plain_value
from .journal import Journal
from .rates import Limiter
from .scopes import Scope


def run_through(coroutine: Coroutine[Any, Any, Any]) -> Any:
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value
    raise AssertionError("a plain task's step was suspended")


def wait_for(control: Control, result: Any) -> Any:
    """What a function's call comes to, once it has been awaited if need be."""
    if is_awaitable(result):
        from .aio.awaiting import Awaiter

        result = Awaiter(control).wait_for(result)
    return check_ran(result, was_awaited=True)


class Progress:
    def __init__(self, control: Control) -> None:
        self.journal = Journal(control)
        self._control = control
        self.has_finished_work = False
        self.broken: str | None = None
        """The first step or item that failed or was stopped part way."""

    def name_call(self, call: str) -> str:
        """A call is named by what encloses it, and by how often it has been made there."""
        control = self._control
        call = control.awaiting.branches.name_call(call) if control.awaiting else call
        scope = control.scope
        scope.calls[call] = scope.calls.get(call, 0) + 1
        return _digest(f"{scope.name} {scope.calls[call]} {call}")

    def loose_ends(self, outcome: Outcome) -> str | None:
        """What a person must check, now that the run is over."""
        if outcome != Outcome.OK:
            return self._half_committed()
        ends = [
            f"an item failed, and had left the list when the job went on: {item.value}"
            for item in self.journal.others.values()
            if item.state == ItemState.FAILED
        ]
        return "\n".join(ends) or None

    def _half_committed(self) -> str | None:
        if self.broken is None or not (self.has_finished_work and self._control.may_roll_back):
            return None
        return (
            f"{self.broken!r:.200} ended part way. Its context saw no error, so as to keep the "
            "work that was finished, and may have kept a part of this too"
        )

    async def step(self, name: str, title: str, func: Callable[..., Any], *args: object) -> Any:
        journal, control = self.journal, self._control
        if not journal.is_loaded:
            await self._use_store(journal.load)
        item = journal.others.pop(name, None)
        if item is None:
            with self._under_way(scope := Scope(name, control.scope)):
                await self._use_store(journal.before_step)
                control.obey(budget=journal.has_progressed)
                value = _encode_result(title, await self._call(scope, title, func, *args))
                self._finish(item := ItemRow(control.job.id, name, ItemState.DONE, value))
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
                    label = str(identity := item if key is str else key(item))
                    name = _digest(f"{scope} {label}")
                    if name in done:
                        done.remove(name)
                    elif name in seen:
                        _count_repeat(tally, label, key is str and not is_plain_value(item))
                    elif name in journal.others:
                        _count_earlier(tally, journal.others.pop(name))
                    else:
                        check_identity(identity)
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
        with self._under_way(scope := Scope(item.name, control.scope, skip=skip)):
            try:
                await self._use_store(partial(journal.before_item, item if skip else None, limiter))
                if stop := control.standing_stop():
                    raise control.stop(stop)
                began = True
                await self._call(scope, item.value or "an item", action)
                self._finish(item._replace(state=ItemState.DONE, value=None))
            except BaseException as error:
                stop = scope.cut_by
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

    def _finish(self, item: ItemRow) -> None:
        if self._control.may_roll_back and not self.has_finished_work:
            self.journal.unsaved.append(self._uncommitted())
        self.journal.unsaved.append(item)
        self.has_finished_work = True

    def note_commit(self) -> None:
        """The run's contexts have ended, so no kill can undo its finished work now."""
        if self._control.may_roll_back and self.has_finished_work:
            self.journal.undone.append(self._uncommitted())

    def _uncommitted(self) -> ItemRow:
        doubt = "its context was cut off too, so steps or items that it finished may have been lost"
        return ItemRow(self._control.job.id, UNCOMMITTED, ItemState.STARTED, doubt)

    def _under_way(self, scope: Scope) -> AbstractContextManager[None]:
        awaiting = self._control.awaiting
        return awaiting.branches.waiting_for(scope) if awaiting else nullcontext()

    async def _call(self, scope: Scope, title: str, func: Callable[..., Any], *args: object) -> Any:
        control, result = self._control, None
        try:
            if control.awaiting is None:
                outer, control.plain_scope = control.plain_scope, scope
                try:
                    result = wait_for(control, func(*args))
                finally:
                    control.plain_scope = outer
            else:
                with control.awaiting.branches.inside(scope):
                    result = func(*args)
                    result = await result if is_awaitable(result) else result
                check_ran(result, was_awaited=True)
        except BaseException as error:
            if control.is_forked() or not is_clean_exit(error):
                self.broken = self.broken or title
                raise
            result = None
        if scope.cut_by is not None:  # the function caught our Stop, and so did not finish
            self.broken = self.broken or title
            raise scope.cut_by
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


def _encode_result(title: str, result: object) -> str:
    try:
        return values.encode(f"the result of step {title!r}", result)
    except (TypeError, ValueError) as error:
        setattr(error, NO_RETRY, True)  # the work is done, and a retry would only repeat it
        raise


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
