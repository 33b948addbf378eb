"""From a request to the page or the action that it asks for."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from typing import Any

from werkzeug.exceptions import BadRequest, Forbidden, HTTPException, MethodNotAllowed, NotFound
from werkzeug.wrappers import Request, Response

from .._doctor import STARVED_FIX, examine, is_starved
from .._model.text import LONGEST_NAME
from .._preview import can_preview, preview
from .._scheduler import Scheduler
from .._store import Room, StoreError
from .._system.log import logger
from .._worker.errors import gist
from .._worker.status import snapshot
from . import _notices
from ._actions import Verdict, carry_out, look_ahead
from ._clock import Clock
from ._plans import SITE_ACTIONS, TASK_ACTIONS, Order, Refused
from ._reading import Facts, Reader, number_in
from ._render import HEADERS, link, message, render
from ._visitors import Visitor, sign

# The parts of a URL that say where the reader is, and that an action returns to.
_PLACE = ("task", "job", "run", "key", "page", "failed", "schedules", "doubts", "history", "still")
_PREVIEW_SECONDS = 10
_PREVIEWED_FILES = 1000
_MAY_ONLY_SEE = "You have permission to see the tasks, but not to change them."


class Views:
    def __init__(self, scheduler: Scheduler, request: Request, visitor: Visitor) -> None:
        self._scheduler, self._request, self._visitor = scheduler, request, visitor
        self._site, self._query = scheduler.dispatcher.site, request.args
        self._place = {name: value for name, value in self._query.items() if name in _PLACE}

    def respond(self) -> Response:
        try:
            with self._site.store.connection.kept_open():
                return self._route()
        except StoreError as error:
            return message(503, "The store cannot be used", str(error), offers_doctor=True)
        except HTTPException as error:
            return message(error.code or 400, error.name, error.description or "")

    def _route(self) -> Response:
        method, query = self._request.method, self._query
        if method not in ("GET", "HEAD", "POST"):
            raise MethodNotAllowed
        if method != "POST" and query.get("view") == "doctor":  # it must work with no store
            findings = list(examine(self._scheduler))
            return render("doctor.html", findings=findings, visitor=self._visitor)
        if (method == "POST" or "ask" in query) and not self._visitor.may_act:
            raise Forbidden(_MAY_ONLY_SEE)
        # A write, so that a store which only reads is not shown as working.
        with self._site.store.write(room=Room.NONE) as db:
            self._site_row, self._clock = db.site, Clock(self._scheduler.timezone, db.now)
        if method == "POST":
            return self._visitor.refuse_form(db.site.secret) or self._act()
        if "ask" in query:
            return self._ask()
        task = self._find(query["task"]) if query.get("task") else None
        if task and query.get("view") == "preview":
            return self._preview(task)
        return self._read(task)

    def _find(self, name: str) -> str:
        try:
            return self._scheduler.find(name).name
        except LookupError as error:
            raise NotFound(str(error)) from None

    def _read(self, task: str | None) -> Response:
        query = self._query
        facts: Facts | None
        with snapshot(self._site, task) as found:
            reader = Reader(self._scheduler, found, query)
            if "key" in query:
                page, facts = "search", reader.search(task, _text(query, "key").strip())
            elif task is None:
                page, facts = "overview", reader.overview()
            elif "job" in query:
                page, facts = "job", reader.job(task, _text(query, "job"))
            elif "run" in query:
                page, facts = "run", reader.run(task, number_in(query["run"]))
            else:
                page, facts = "task", reader.task(task)
        if facts is None:
            return self._show("gone.html", 404, name=task, what=page)
        return self._show(f"{page}.html", name=task, **facts)

    def _preview(self, task: str) -> Response:
        if not can_preview(self._scheduler, task):
            raise NotFound("Only a cleanup can be previewed.")
        files: list[str] = []

        def note(path: str) -> None:
            if len(files) <= _PREVIEWED_FILES:
                files.append(path)

        facts: Facts = {"result": None, "is_whole": True, "error": None}
        try:
            facts["result"], facts["is_whole"] = preview(
                self._scheduler, task, note, _PREVIEW_SECONDS
            )
        except Exception as error:  # the site's own `keep` may raise anything
            logger().exception("the preview of task %r failed", task)
            facts["error"] = gist(error)
        facts.update(files=sorted(files[:_PREVIEWED_FILES]), has_more=len(files) > _PREVIEWED_FILES)
        return self._show("preview.html", name=task, **facts)

    def _show(self, template: str, code: int = 200, /, **facts: Any) -> Response:
        site = self._site_row
        notice = _notices.read(self._request, site.secret)
        response = render(
            template,
            code,
            site=site,
            clock=self._clock,
            visitor=self._visitor,
            enabled=self._scheduler.enabled,
            declared=self._scheduler.tasks,
            starved_fix=STARVED_FIX if is_starved(site, self._clock.now) else None,
            notice=notice,
            place=self._place,
            hidden={**self._visitor.form_fields(site.secret), "form": secrets.token_hex(8)},
            **facts,
        )
        if notice:
            _notices.forget(response)
        return response

    def _order(self, action: str, task: str | None, values: Mapping[str, str]) -> Order:
        if action not in (SITE_ACTIONS if task is None else TASK_ACTIONS):
            raise BadRequest("There is no such action.")
        return Order(action, task if task is None else self._find(task), _text(values, "target"))

    def _act(self) -> Response:
        form = self._request.form
        order = self._order(form.get("action", ""), form.get("task"), form)
        order = order._replace(seen=form.get("seen"), is_confirmed="confirmed" in form)
        form_id = sign(self._site_row.secret, form["form"], order) if "form" in form else ""
        result = carry_out(self._scheduler, order, who=self._visitor.name, form=form_id)
        if result.verdict in (Verdict.ASK, Verdict.STALE):
            stale = 1 if result.verdict == Verdict.STALE else None
            question = {"ask": order.action, "of": order.task, "target": order.target or None}
            return _redirect(link(**self._place, **question, stale=stale))
        response = _redirect(link(**self._place))
        secret, is_done = self._site_row.secret, result.verdict != Verdict.REFUSED
        _notices.leave(self._request, response, secret, result.notice, is_done=is_done)
        return response

    def _ask(self) -> Response:
        order = self._order(self._query["ask"], self._query.get("of", ""), self._query)
        try:
            plan = look_ahead(self._scheduler, order)
        except Refused as refusal:
            return self._show("question.html", plan=None, refusal=str(refusal))
        if plan.question is None:
            raise BadRequest("That action needs no question.")
        return self._show("question.html", plan=plan, order=order, is_stale="stale" in self._query)


def _text(values: Mapping[str, str], name: str) -> str:
    text = values.get(name, "")
    if len(text) > LONGEST_NAME or "\x00" in text:
        raise BadRequest(f"A {name} has at most {LONGEST_NAME} characters, and no NUL.")
    return text


def _redirect(location: str) -> Response:
    # A bare "?" would be tidied into an empty Location, which browsers do not follow.
    location = link(view="tasks") if location == "?" else location
    return Response(status=303, headers={**HEADERS, "Location": location})
