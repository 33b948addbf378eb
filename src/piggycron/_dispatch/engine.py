"""Looks and turns, in the thread that calls. The dispatcher chooses that thread."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from functools import cached_property, partial
from typing import TYPE_CHECKING

from .._model.rows import RunRow
from .._model.spec import TaskSpec
from .._store import KEPT_RUNS
from .._system import hosts
from .._worker import look as looking
from .._worker import monitors
from .._worker.lane_locks import watch_lock
from .._worker.look import Look, OnFault, isolated
from .._worker.site import TIDY_LOCK, Site, launch_lock, process_lock, report_lock, run_locks
from .complaints import Complaints
from .gate import Gate

if TYPE_CHECKING:
    from .._worker.terms import Terms
    from .._worker.worker import Turn, Worker

STARVED = (
    "background work got no CPU for a while: this host seems to freeze the site between "
    "requests. `piggycron doctor` and the admin page say what to do"
)
_DEFAULT_THREADS = 4


class Engine:
    def __init__(self, site: Site, max_threads: int | None) -> None:
        self.site = site
        self.gate = Gate(is_folder=site.real_store.folder is not None)
        self.complaints = Complaints(str(site.real_store))
        self.origin: dict[str, str] = {}
        """How another process can load this scheduler."""
        self.was_starved = False
        """Whether background threads have stood still for want of CPU, since the last look."""
        self._max_threads = max_threads
        self._prepared: set[str] = set()

    @cached_property
    def _worker(self) -> Worker:
        from .._worker.worker import Worker

        return Worker(self.site)

    def look(self, mode: str) -> Look:
        site = self.site
        try:
            self._worker.record_leftovers()
            found = looking.look(site, self.complaints.about_task, mode)
            if self.was_starved:
                site.store.update(lambda db: db.update_site(starved_at=db.now))
                self.was_starved = False
                self.complaints.complain("starved", STARVED)
        except BaseException:
            self.gate.after_failure()
            raise
        self._prepare_locks()
        self.gate.after_look(found)
        self.complaints.forget_all_but({"", *(due.spec.name for due in found.due)})
        return found

    def _prepare_locks(self) -> None:
        """While there is room on the disk for their files."""
        if len(self._prepared) == len(self.site.specs) or self.site.is_under_test:
            return
        names = [TIDY_LOCK]
        for spec in list(self.site.specs.values()):
            if spec.name not in self._prepared:
                self._prepared.add(spec.name)
                names += run_locks(spec, 0)
                if spec.process:
                    names += [launch_lock(spec.name), process_lock(spec.name, 0)]
                    names += [watch_lock(spec.name, 0)]
                names += [report_lock(spec.name)] * (self.site.on_problem is not None)
        for name in names:
            self.site.store.connection.prepare_lock(name)

    def _turn(self, spec: TaskSpec, terms: Terms, *, wait: bool) -> Turn | None:
        if spec.process and not self.site.is_under_test:
            from .process import launch

            return launch(self.site, self._worker, self.origin, spec, terms, wait=wait)
        return self._worker.turn(spec, terms)

    # For background threads, where nothing may raise

    def max_threads(self) -> int:
        widest = max((spec.concurrency for spec in self.site.specs.values()), default=1)
        return self._max_threads or _DEFAULT_THREADS - 1 + widest

    def look_in_background(self, trigger: str) -> Look | None:
        with self.complaints.contained():
            return self.look("timer" if trigger == "timer" else "thread")
        return None

    def turn_in_background(self, spec: TaskSpec, terms: Terms) -> Turn | None:
        with self.complaints.contained(spec.name):
            return self._turn(spec, terms, wait=False)
        return None

    def report_in_background(self, task: str) -> None:
        from .._worker.problems import deliver

        with self.complaints.contained(task):
            deliver(self.site, task)

    def tidy_in_background(self, terms: Terms) -> None:
        from .._worker.tidy import tidy

        with self.complaints.contained():
            tidy(self.site, terms)

    # For a caller that waits

    def run_due(self, terms: Terms, mode: str, *, is_awaited: bool) -> Iterator[RunRow]:
        """Run in this thread whatever is due now, giving the tasks turns.

        If `is_awaited`, jobs that come meanwhile are left, and the first fault is raised last.
        """
        faults: list[Exception] = []
        on_fault = (
            (lambda _, error: faults.append(error)) if is_awaited else self.complaints.about_task
        )
        with self.site.store.connection.kept_open():
            found = self.look(mode)
            terms = terms._replace(
                slots_by=found.now, jobs_by=found.now if is_awaited else math.inf
            )
            passed_over: set[str] = set()
            while due := [spec for spec in found.due_under(terms) if spec.name not in passed_over]:
                yield from self._give_turns(deque(due), terms, is_awaited, passed_over, on_fault)
                found = Look(found.now)
                with isolated("", on_fault):
                    found = self.look(mode)
                if is_awaited or terms.is_over():
                    break
            self.gate.open_within(0 if found.due and not passed_over else math.inf)
            self.finish(found, terms, on_fault)
        if faults:
            raise faults[0]

    def _give_turns(
        self, queue: deque[TaskSpec], terms: Terms, wait: bool, idle: set[str], on_fault: OnFault
    ) -> Iterator[RunRow]:
        """Adds to `idle` the tasks whose turn got nowhere."""
        while queue and not terms.is_over():
            spec, turn = queue.popleft(), None
            with isolated(spec.name, on_fault):
                turn = self.turn_here(spec, terms, wait=wait)
            if turn is None or turn.is_stalled or not turn.runs:
                idle.add(spec.name)
            elif turn.was_cut_short:
                queue.append(spec)
            yield from turn.runs if turn else ()

    def finish(self, found: Look, terms: Terms, on_fault: OnFault | None = None) -> None:
        """Report and tidy. That comes last, so that a hook that blocks holds up no task."""
        from .._worker.problems import deliver
        from .._worker.tidy import tidy

        on_fault = on_fault or self.complaints.about_task
        monitors.flush(wait=False)
        for task in dict.fromkeys(found.to_report):
            with isolated(task, on_fault):
                deliver(self.site, task)
        if found.is_untidy:
            with isolated("", self.complaints.about_task):
                tidy(self.site, terms)

    def turn_here(self, spec: TaskSpec, terms: Terms, *, wait: bool) -> Turn | None:
        """A turn in as many lanes as the task and the host allow."""
        from .lanes import in_lanes

        is_launched = spec.process and not self.site.is_under_test
        if is_launched and not wait:
            turns = [self._turn(spec, terms, wait=False) for _ in range(spec.concurrency)]
            return turns[0]
        is_serial = terms.by_hand or self.site.is_under_test or not hosts.threads_run()
        width = 1 if is_serial else min(spec.concurrency, self.max_threads())
        earlier = self._latest_run(spec) if is_launched else None
        turn = in_lanes(partial(self._turn, spec, wait=wait), terms, width)
        if turn is None or earlier is None:
            return turn
        with self.site.store.read(background=True) as db:
            runs = {
                run.number: run for run in (*turn.runs, *db.finished_runs(spec.name, KEPT_RUNS))
            }
        return turn._replace(runs=[runs[number] for number in sorted(runs) if number > earlier])

    def _latest_run(self, spec: TaskSpec) -> int:
        with self.site.store.read(background=True) as db:
            return row.runs if (row := db.task(spec.name)) else 0
