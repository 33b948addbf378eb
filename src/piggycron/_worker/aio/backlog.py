"""Log records of asyncio tasks that a run has started, held back until they prove to be its own.

A task does so when the run awaits it, or when only the run holds it. Everything here happens in the
loop's thread.
"""

from __future__ import annotations

import asyncio
import gc
import inspect
import math
import sys
import time
import traceback
from collections.abc import Callable
from contextvars import Context
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

from ..runlog import Excerpt
from .branches import Branches
from .holdings import Holding, Survey, count_references, registry_of
from .waiters import callbacks_of, is_awaited_by, is_task, name_of, waiters

_MOST_CHARACTERS = 1_000_000
_MOST_CREDIT, _CREDIT_PER_TASK, _CREDIT_PER_POLL = 50_000, 200, 2000
"""In objects that surveys may visit. Without a limit, n tasks would take n squared."""
_CHECKS_PER_POLL = 50
_CANCEL_SECONDS = 1.0


class _Held:
    """The records of one task, and of those that it holds."""

    def __init__(self, task: Any) -> None:
        self.thing = task
        self.text, self.records = Excerpt(), 0
        self.since = time.monotonic()
        self.parent: _Held | None = None
        self.is_joined = self.is_kept_by_app = False
        self.is_own: bool | None = None
        """Whether it was its parent's alone, once that is settled."""


class Backlog:
    def __init__(
        self, branches: Branches, is_own: Callable[[Any], bool], log: Callable[[str], None]
    ) -> None:
        self._branches, self._is_own, self._log = branches, is_own, log
        self._run = _Held(None)
        self._held: dict[int, _Held] = {}
        self._ended: list[_Held] = []
        self._eager: list[_Held] = []
        self._last_start: tuple[list[Any], Any] = ([], None)
        self._holdings: WeakKeyDictionary[Any, Holding] = WeakKeyDictionary()
        self._entered: set[int] = set()
        self._registries: dict[int, tuple[object, _Held | None]] = {}
        """The run's own sets of tasks, and who has each. Tasks leave them before a survey."""
        self._credit, self._characters, self._left_out = _MOST_CREDIT, 0, 0
        self._is_closed = False

    def add(self, caller: Any, line: str) -> None:
        """The caller is an asyncio task, the future of a thread's call, or None."""
        if self._is_closed:
            return
        self._settle_eager()
        if self._held:
            for task in filter(is_task, waiters(caller)):
                self._release_if_awaited(self._held.get(id(task)))
        self._put(self._place_for(caller), line, 1)

    def poll(self) -> None:
        self._credit = min(self._credit + _CREDIT_PER_POLL, _MOST_CREDIT)
        self._settle_ended()
        for key in list(islice(self._held, _CHECKS_PER_POLL)):
            self._held[key] = held = self._held.pop(key)  # to the end of the line
            self._release_if_awaited(held)

    def notice_lasting(self, moment: float) -> bool:
        """Whether records have waited from that moment on, for a task that was not noticed yet."""
        due = [h for h in self._held.values() if h.records and h.since < moment and h.parent]
        for held in due:
            held.since = math.inf
        return any(not held.is_kept_by_app for held in due)

    async def close(self) -> None:
        try:
            # Those that are being cancelled too, as a pool of workers is when its work is done.
            deadline = time.monotonic() + _CANCEL_SECONDS
            while time.monotonic() < deadline and any(
                held.thing.done() or held.thing.cancelling() for held in self._held.values()
            ):
                await asyncio.sleep(0.001)
                self._credit = _MOST_CREDIT
                self._settle_ended()
        finally:
            self._is_closed = True
            for held in self._held.values():
                self._left_out += held.records
                held.thing.remove_done_callback(self._on_end)
            self._held.clear()
            if self._left_out:
                self._log(f"[records left out, as they may not be this run's: {self._left_out:,}]")

    def _place_for(self, caller: Any) -> _Held | None:
        """The run's log, or else with the outermost task that waits for the caller."""
        if is_awaited_by(caller, self._is_own):
            return self._run
        tasks = [one for one in waiters(caller) if is_task(one)]
        tasks[1:] = [one for one in tasks[1:] if not one.done()]  # as in an as_completed's queue
        return (self._held.get(id(tasks[-1])) or self._hold(tasks[-1])) if tasks else None

    def _hold(self, task: Any) -> _Held:
        held = self._held[id(task)] = _Held(task)
        self._credit = min(self._credit + _CREDIT_PER_TASK, _MOST_CREDIT)
        task.add_done_callback(self._on_end, context=Context())
        if starter := self._eager_starter(task):  # which has yet to put it anywhere
            held.parent = self._place_for(starter)
            self._eager.append(held)
            task.get_loop().call_soon(self._after_eager_start, held, context=Context())
        else:
            self._find(held)
        return held

    def _put(self, place: _Held | None, text: str, records: int) -> None:
        while place is not None and place.is_own is not None:
            place = place.parent if place.is_own else None
        if place is self._run:
            self._log(text)
        elif place is None or self._characters > _MOST_CHARACTERS:
            self._left_out += records
        else:
            before, place.text = place.text, place.text.add(text.removesuffix("\n") + "\n")
            self._characters += place.text.size - before.size
            place.records += records

    def _move(self, held: _Held, place: _Held | None) -> None:
        text, records, held.text, held.records = held.text, held.records, Excerpt(), 0
        self._characters -= text.size
        if records:
            self._put(place, str(text), records)

    def _release_if_awaited(self, held: _Held | None) -> None:
        if held is None or not held.records or held.is_kept_by_app:
            return
        if is_awaited_by(held.thing, self._is_own):
            self._move(held, self._run)

    def _survey(self) -> bool:
        if self._credit <= 0:
            return False
        branches, base = self._branches, self._branches.base
        survey = Survey([*branches.tasks, *base.callers.values(), branches.error], base.branch)
        self._holdings, self._credit = survey.holdings(), self._credit - survey.cost
        self._entered = survey.entered()
        return True

    def _find(self, held: _Held) -> None:
        if known := self._registries.get(id(registry_of(held.thing))):
            held.parent = known[1]
            return
        if held.thing not in self._holdings:
            self._survey()
        self._note_holder(held)
        registry = registry_of(held.thing)  # only now, or the survey would count this variable
        if held.parent and id(registry) in self._entered:
            self._registries[id(registry)] = registry, held.parent
        else:
            held.is_kept_by_app = _shows_a_keeper(held.thing)

    def _note_holder(self, held: _Held) -> int:
        """Gives the number of the run's references to it, as of the last survey."""
        if (holding := self._holdings.get(held.thing)) is None:
            return 0
        held.parent, held.is_joined = self._place_for(holding.holder()), holding.is_joined
        return holding.references

    def _on_end(self, task: Any) -> None:
        """Whoever awaits it has not gone on yet. Its references tell once the loop has let go."""
        self._settle_eager()
        if (held := self._held.get(id(task))) is None:
            return
        if not self._ended:  # those that end together share their surveys
            self._survey()
            task.get_loop().call_soon(self._settle_ended)
        self._note_holder(held)
        if self._is_own(task):
            held.parent, held.is_joined = self._run, True
        if held.is_joined:
            self._settle(held, is_own=True)
        else:
            self._ended.append(held)

    def _settle_ended(self) -> None:
        if self._ended and not self._is_closed and self._survey():
            ended, self._ended = self._ended, []
            for held in ended:
                references = self._note_holder(held)
                is_private = count_references(held) <= references and not held.is_kept_by_app
                self._settle(held, is_own=held.is_joined or is_private)

    def _settle(self, held: _Held, *, is_own: bool) -> None:
        ancestor = held.parent
        while ancestor is not None and ancestor.is_own:
            ancestor = ancestor.parent
        held.is_own = is_own and ancestor is not held  # two tasks may have held each other
        del self._held[id(held.thing)]
        held.thing = None
        self._move(held, held)

    def _eager_starter(self, task: Any) -> Any:
        """The task in whose call of `create_task` this one is taking its first step, if it is."""
        if sys.version_info < (3, 12) or not getattr(task.get_coro(), "cr_running", False):
            return None
        outer = traceback.walk_stack(_first_frame(task))
        frames = [frame for frame, _ in outer if frame.f_code.co_flags & inspect.CO_COROUTINE][1:]
        if frames and frames != self._last_start[0]:  # one may start thousands
            tasks = {_first_frame(one): one for one in asyncio.all_tasks()}
            starter = next(filter(None, map(tasks.get, frames)), None)
            self._last_start = frames, starter
        return self._last_start[1] if frames else None

    def _settle_eager(self) -> None:
        """One that has ended in its first step was no more than a call."""
        while self._eager and (task := self._eager[-1].thing) is not None and task.done():
            self._settle(self._eager.pop(), is_own=True)

    def _after_eager_start(self, held: _Held) -> None:
        self._last_start = ([], None)
        if self._is_closed or held.thing is None:
            return
        self._eager.remove(held)
        if held.thing.done():
            self._settle(held, is_own=True)
        else:
            held.parent = None
            self._find(held)


def _first_frame(task: Any) -> Any:
    return getattr(task.get_coro(), "cr_frame", None)


def _shows_a_keeper(task: Any) -> bool:
    """One that lets go when the task ends, so that its references no longer tell."""
    if any(not (name_of(one) or _is_ours(one)) for one in callbacks_of(task)):
        return True
    if frame := _first_frame(task):
        attributes = gc.get_referents(frame.f_locals.get("self"))
        dicts = [frame.f_globals, *(one for one in attributes if type(one) is dict)]
        return any(one is task for one in attributes + gc.get_referents(*dicts))
    return False


def _is_ours(callback: object) -> bool:
    """A callback of this module's, or one that wakes a task."""
    owner = getattr(callback, "__self__", None)
    return type(owner) is Backlog or is_task(owner)
