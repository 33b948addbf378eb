"""A job's finished steps and items: loading them, and saving them one commit apiece."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import NamedTuple

from .._model.rows import ItemRow, RunRow
from .._model.states import ItemState, Outcome, Wait
from .._store import Full, Room, Tables
from .._system.log import logger
from .control import Control
from .rates import Limiter
from .scopes import Stop

_PAGE = 20_000
_PROGRESS_SECONDS = 0.25
_WAIT_FOR_ROOM = 60.0


class _Upcoming(NamedTuple):
    started: ItemRow | None
    limiter: Limiter | None


class _Start(NamedTuple):
    """An item's start under a rate, until the item has ended."""

    limiter: Limiter
    number: int
    at: float
    began: float = 0.0


def write_items(db: Tables, unsaved: Iterable[ItemRow], undone: Iterable[ItemRow]) -> None:
    for item in unsaved:
        db.save_item(item)
    for item in undone:
        db.delete(item)


class Journal:
    def __init__(self, control: Control) -> None:
        self.done: set[str] = set()
        self.others: dict[str, ItemRow] = {}
        """Steps, which have results, and items that are not done."""
        self.unsaved: list[ItemRow] = []
        self.undone: list[ItemRow] = []
        """Items that count as never begun, though they may be stored as started, now or later."""
        self.progress: object = None
        """Its text is what the status shows."""
        self.has_progressed = False
        self._control = control
        self.is_loaded = not control.job.resumable
        self._shown_at = 0.0
        self._starts: list[_Start] = []

    def load(self) -> None:
        control, after = self._control, ""

        def read_page() -> list[tuple[str, str | None, str | None]]:
            with control.store.read(background=True) as db:
                return db.items_after(control.job.id, after, _PAGE)

        # In pages, so that a million items keep nobody else from the store.
        while not self.is_loaded and (page := control.terms.persist(read_page)):
            self.done.update([name for name, state, value in page if not (state or value)])
            for name, state, value in [row for row in page if row[1] or row[2]]:
                self.others[name] = ItemRow(control.job.id, name, ItemState(state or "done"), value)
            after = page[-1][0]
        self.is_loaded = True

    def before_step(self) -> None:
        if self.unsaved or not self._control.job.resumable:
            self.save()
        else:
            self._control.poll()

    def before_item(self, started: ItemRow | None, limiter: Limiter | None) -> None:
        """One commit ends the last item and starts the next."""
        try:
            self._commit(Room.PLENTY, _Upcoming(started, limiter))
        except Full as error:
            self.save()
            raise self._wait_for_room(error) from None

    def save(self) -> None:
        """On a full disk this draws on the reserve, so that a long cleanup goes on."""
        self._shown_at = 0.0
        try:
            try:
                self._commit(Room.PLENTY)
            except Full:
                self._commit(Room.SOME)
        except Full as error:
            raise self._wait_for_room(error) from None

    def _wait_for_room(self, error: Full) -> Stop:
        logger().error("task %r waits for disk space: %s", self._control.spec.name, error)
        reason = f"the disk is full; it goes on when there is room ({error})"
        return self._control.stop(Stop(Outcome.DEFERRED, reason, delay=_WAIT_FOR_ROOM))

    def _commit(self, room: Room, upcoming: _Upcoming | None = None) -> None:
        control = self._control
        # An async task may add to these lists while we write.
        unsaved, undone, starts = self.unsaved[:], self.undone[:], self._starts[:]
        progressed = self.has_progressed or bool(unsaved)
        if upcoming and upcoming.started in undone:  # it was cancelled while it waited for us
            upcoming = None

        def change(db: Tables) -> tuple[RunRow, Stop | _Start | None]:
            write_items(db, unsaved, undone)
            for start in starts:
                start.limiter.end(db, start.number, start.at, time.monotonic() - start.began)
            if not control.job.resumable:
                db.update(control.job, control.job._replace(resumable=1))
            verdict = self._begin(db, upcoming, progressed) if upcoming else None
            run, stale = control.run, time.monotonic() - self._shown_at > _PROGRESS_SECONDS
            if unsaved and (stale or isinstance(verdict, Stop)):
                db.update(run, run := run._replace(progressed_at=db.now, progress=self.text()))
            return run, verdict

        run, verdict = control.write(change, room)
        del self.unsaved[: len(unsaved)], self._starts[: len(starts)]
        self.has_progressed = progressed
        if not control.job.resumable:
            control.job = control.job._replace(resumable=1)
        if run is not control.run:
            control.run, self._shown_at = run, time.monotonic()
        if isinstance(verdict, Stop):
            raise control.stop(verdict)
        if verdict is not None:
            self._starts.append(verdict._replace(began=time.monotonic()))

    def _begin(self, db: Tables, upcoming: _Upcoming, progressed: bool) -> Stop | _Start | None:
        started, limiter = upcoming
        # The budget waits for some progress, or a slow start would repeat for ever.
        if stop := self._control.reason_to_stop(budget=progressed):
            return stop
        if limiter and (until := limiter.opens_at(db, for_a_batch=True)):
            reason = f"it keeps to its rate of {limiter.rate}, and goes on later"
            return Stop(Outcome.DEFERRED, reason, wait=Wait.RATE, until=until)
        if started:
            db.save_item(started)
        return _Start(limiter, limiter.start(db), db.now) if limiter else None

    def text(self) -> str | None:
        return None if self.progress is None else str(self.progress)
