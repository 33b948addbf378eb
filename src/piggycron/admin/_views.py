"""What the admin page shows and does. Its URLs differ only in the query, so any prefix works."""

from __future__ import annotations

import json
import time
from collections import Counter
from typing import Any
from urllib.parse import quote, unquote, urlencode

import jinja2
from werkzeug.exceptions import BadRequest, Conflict, MethodNotAllowed, NotFound
from werkzeug.utils import redirect
from werkzeug.wrappers import Request, Response

from .._doctor import STARVED_FIX, is_starved
from .._model.durations import describe_duration, describe_moment
from .._model.records import RunRecord, moment
from .._model.rows import SiteRow
from .._scheduler import Scheduler
from .._task import Task

_PAGE_SIZE = 50
_PICTURED_RUNS = 24
_NOTICES = {
    "run": "Queued. It starts in the background in a moment.",
    "pause": "Paused in every worker. A run under way stops at its next checkpoint.",
    "resume": "Resumed.",
    "retry": "The job is due again.",
    "cancel": "The job is cancelled.",
}

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters.update(
    relative=describe_moment,
    duration=lambda seconds: "-" if seconds is None else describe_duration(seconds, parts=2),
    thousands="{:,}".format,
    arguments=lambda kwargs: (
        json.dumps(kwargs, ensure_ascii=False, default=str)[:300] if kwargs else ""
    ),
    # Browsers rewrite the line breaks in form fields.
    verbatim=quote,
)
_templates.globals["link"] = lambda **query: f"?{urlencode(query)}"


def _render(template: str, code: int = 200, /, **values: Any) -> Response:
    html = _templates.get_template(template).render(values)
    return Response(html.encode(errors="backslashreplace"), code, mimetype="text/html")


def message(status: int, title: str, text: str) -> Response:
    return _render("message.html", status, title=title, text=text)


class Views:
    def __init__(self, scheduler: Scheduler, site: SiteRow, request: Request) -> None:
        self._scheduler, self._site, self._request = scheduler, site, request
        self._page = min(max(request.args.get("page", 1, type=int), 1), 10**6)
        self._offset = (self._page - 1) * _PAGE_SIZE

    def respond(self) -> Response:
        if self._request.method == "POST":
            return self._act()
        if self._request.method not in ("GET", "HEAD"):
            raise MethodNotAllowed
        name = self._request.args.get("task")
        return self._task_page(self._task(name)) if name else self._overview()

    def _task(self, name: str) -> Task[..., Any]:
        try:
            return self._scheduler.find(name)
        except LookupError as error:
            raise NotFound(str(error)) from None

    def _why_not_runnable(self, name: str) -> str | None:
        return self._scheduler.dispatcher.site.spec(name).why_not_runnable()

    def _show(self, template: str, total: int, **values: Any) -> Response:
        return _render(
            template,
            site=self._site,
            looked_at=moment(self._site.looked_at),
            made_at=moment(self._site.created_at),
            enabled=self._scheduler.enabled,
            is_starved=is_starved(self._site, time.time()),
            starved_fix=STARVED_FIX,
            notice=_NOTICES.get(self._request.args.get("done", "")),
            runnable=lambda name: self._why_not_runnable(name) is None,
            page=self._page,
            pages=-(-total // _PAGE_SIZE),
            **values,
        )

    def _overview(self) -> Response:
        statuses = self._scheduler.status()
        statuses.sort(key=lambda status: (status.orphan, status.healthy and not status.failed_jobs))
        shown = statuses[self._offset : self._offset + _PAGE_SIZE]
        with self._scheduler.dispatcher.site.store.read() as db:
            runs = {
                s.name: list(map(RunRecord.of, db.finished_runs(s.name, _PICTURED_RUNS)))
                for s in shown
            }
        totals: Counter[str] = Counter()
        for status in statuses:
            totals.update(
                tasks=not status.orphan, running=status.running, trouble=not status.healthy
            )
            totals.update(waiting=status.waiting_jobs, failed=status.failed_jobs)
        return self._show("overview.html", len(statuses), statuses=shown, runs=runs, totals=totals)

    def _task_page(self, task: Task[..., Any]) -> Response:
        status = task.status()
        return self._show(
            "task.html",
            max(status.waiting_jobs, status.failed_jobs),
            status=status,
            runs=task.history(),
            failed=task.jobs(failed=True, limit=_PAGE_SIZE, offset=self._offset),
            waiting=task.jobs(limit=_PAGE_SIZE, offset=self._offset),
        )

    def _act(self) -> Response:
        form = self._request.form
        action = form.get("action")
        task = self._task(form["task"]) if "task" in form else None
        if action in ("pause", "resume"):
            getattr(task or self._scheduler, action)()
        elif task is not None and action == "run":
            if reason := self._why_not_runnable(task.name):
                raise Conflict(reason)
            if task.status().running:
                raise Conflict("The task is already running.")
            task.run_now()
        elif task is not None and action in ("retry", "cancel"):
            try:
                found = getattr(task, action)(unquote(form.get("key", "")))
            except ValueError as error:
                raise BadRequest(str(error)) from None
            if not found:
                raise Conflict("That job has run or changed since the page was loaded.")
        else:
            raise BadRequest("There is no such action.")
        back = {key: value for key, value in self._request.args.items() if key in ("task", "page")}
        return redirect(f"?{urlencode({**back, 'done': action})}", 303)
