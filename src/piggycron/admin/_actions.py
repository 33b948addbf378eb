"""Carry out what a form asks: on the state that the owner saw, once, and on the record."""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from typing import NamedTuple

from .._model.text import printable
from .._scheduler import Scheduler
from .._store import Tables
from .._system.log import logger
from .._worker.look import recover_if_dead
from .._worker.queue import TaskQueue
from .._worker.site import edit_task
from ._clock import Clock
from ._plans import TASK_ACTIONS, Order, Plan, Refused, TaskPlanner, plan_for_site

_MEMO = ("", "page actions")  # no task can have this name
_KEPT_ACTIONS = 20
_DOUBLE_CLICK_SECONDS = 15
_SECONDS_FOR_MANY = 10
_ONLY_SOME = "So far only some of this is done; press again for any jobs that are left: {}"


class Verdict(Enum):
    DONE = auto()
    REPEATED = auto()
    REFUSED = auto()
    ASK = auto()
    STALE = auto()


class Result(NamedTuple):
    verdict: Verdict
    notice: str = ""
    go_on: Callable[[TaskQueue], bool] | None = None


class Action(NamedTuple):
    """Something that was done from the page."""

    form: str
    at: float
    who: str
    notice: str


def recent_actions(db: Tables) -> list[Action]:
    """Newest first."""
    with suppress(ValueError, TypeError):
        return [Action(*entry) for entry in json.loads(db.memo(*_MEMO) or "[]")]
    return []


def look_ahead(scheduler: Scheduler, order: Order) -> Plan:
    """The plan for a task, to put its question. Raises `Refused`."""
    site = scheduler.dispatcher.site
    with site.store.read() as db:
        return _plan(scheduler, TaskQueue(db, site.spec(order.task or "")), order)


def carry_out(scheduler: Scheduler, order: Order, *, who: str, form: str) -> Result:
    """`form` tells one form from any other, so that sending it twice has one effect."""

    def once(db: Tables, make_plan: Callable[[], Plan]) -> Result:
        for action in recent_actions(db):
            if form and action.form == form and 0 <= db.now - action.at < _DOUBLE_CLICK_SECONDS:
                return Result(Verdict.REPEATED, action.notice)
        result = _apply(make_plan, order)
        if result.verdict == Verdict.DONE:
            notice = _ONLY_SOME.format(result.notice) if result.go_on else result.notice
            _remember(db, Action(form, db.now, who, notice))
        return result

    _settle_dead_runs(scheduler, order.task)
    result = _change(scheduler, order, once)
    if result.go_on and _finish(scheduler, order.task or "", result.go_on):
        scheduler.dispatcher.site.store.update(
            lambda db: _remember(db, Action(form, db.now, who, result.notice)), background=False
        )
    elif result.go_on:
        result = result._replace(notice=_ONLY_SOME.format(result.notice))
    if result.verdict == Verdict.DONE:
        logger().warning("%s, on the admin page: %s", printable(who), printable(result.notice))
    return result


def _remember(db: Tables, action: Action) -> None:
    others = [old for old in recent_actions(db) if not old.form or old.form != action.form]
    db.save_memo(*_MEMO, json.dumps([action, *others][:_KEPT_ACTIONS]))


def _finish(scheduler: Scheduler, task: str, go_on: Callable[[TaskQueue], bool]) -> bool:
    """Many jobs take several transactions, so that the site's own writes get their turn."""
    site, deadline = scheduler.dispatcher.site, time.monotonic() + _SECONDS_FOR_MANY
    while time.monotonic() < deadline:
        if not edit_task(site.store, site.spec(task), go_on):
            return True
    return False


def _apply(make_plan: Callable[[], Plan], order: Order) -> Result:
    try:
        plan = make_plan()
    except Refused as refusal:
        return Result(Verdict.REFUSED, str(refusal))
    if plan.state is not None and order.seen not in (None, plan.state):
        return Result(Verdict.STALE)
    if plan.must_ask and not order.is_confirmed:
        return Result(Verdict.ASK)
    plan.apply()
    return Result(Verdict.DONE, plan.notice, plan.go_on)


def _change(
    scheduler: Scheduler, order: Order, change: Callable[[Tables, Callable[[], Plan]], Result]
) -> Result:
    site = scheduler.dispatcher.site

    def of_site(db: Tables) -> Result:
        return change(db, lambda: plan_for_site(db, order))

    def of_task(queue: TaskQueue) -> Result:
        return change(queue.db, lambda: _plan(scheduler, queue, order))

    if order.task is None:
        result = site.store.update(of_site, background=False)
    else:
        result = edit_task(site.store, site.spec(order.task), of_task, background=False)
    site.store.orders += 1
    scheduler.dispatcher.gate.wake()
    return result


def _plan(scheduler: Scheduler, queue: TaskQueue, order: Order) -> Plan:
    clock = Clock(scheduler.timezone, queue.now)
    return TASK_ACTIONS[order.action](TaskPlanner(queue, order, clock, enabled=scheduler.enabled))


def _settle_dead_runs(scheduler: Scheduler, task: str | None) -> None:
    """The page showed a killed run as ended, so the action must find it so."""
    site = scheduler.dispatcher.site
    if task in site.specs:
        with site.store.read() as db:
            runs = db.unfinished_runs(task)
        for run in runs:
            recover_if_dead(site.store, site.spec(run.task), run)
