"""Call a task's function, and say how that ended."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from types import GeneratorType
from typing import NamedTuple

from .._model import values
from .._model.rows import ItemRow, RunRow
from .._model.states import Outcome
from .._model.text import storable
from .._model.transitions import Ending
from .._system.testruns import TestedRun, tested_run
from .claims import Claim
from .control import Control
from .current import active_run
from .errors import as_text, describe_error, ends_process, is_clean_exit
from .run import Run, RunParts
from .scopes import Stop
from .site import Site

_LONGEST_SUMMARY = 1000


class CannotStart(Exception):
    """Raised in place of a task whose process did not start. Its job is not to blame."""


class Ended(NamedTuple):
    """A run whose end is still to be recorded."""

    claim: Claim
    run: RunRow
    ending: Ending
    unsaved: Sequence[ItemRow] = ()
    undone: Sequence[ItemRow] = ()


def call(site: Site, control: Control, claim: Claim) -> Ended:
    control.may_roll_back = site.may_roll_back and not control.spec.needs_no_commit
    parts = RunParts(control)
    token = active_run.set(Run(control, parts, claim.last_success))
    kind = TestedRun.UNNAMED if site.only is None else TestedRun.NAMED
    tested = tested_run.set(kind if control.store.is_scratch else None)
    try:
        ending = _Call(control, parts).make(site)
        log = parts.log.close() if parts.log else None
    finally:
        active_run.reset(token)
        tested_run.reset(tested)
        parts.has_ended = True
    if ending.error is not None and control.terms.on_error is not None:
        control.terms.on_error(ending.error)
    if isinstance(ending.error, Stop):
        ending = ending._replace(error=None)
    duration = time.monotonic() - control.began if ending.began else None
    ending = ending._replace(duration=duration, log=log)
    if parts.progress is None:
        return Ended(claim, control.run, ending)
    parts.progress.note_commit()
    journal = parts.progress.journal
    progress = journal.text()
    ending = ending._replace(progress=progress, detail=ending.detail or progress or "")
    if loose_ends := parts.progress.loose_ends(ending.outcome):
        ending = ending._replace(doubt="\n".join(filter(None, [ending.doubt, loose_ends])))
    return Ended(claim, control.run, ending, journal.unsaved, journal.undone)


class _Call:
    def __init__(self, control: Control, parts: RunParts) -> None:
        self._control, self._parts = control, parts
        self._returned: Ending | None = None
        self._error: BaseException | None = None

    def make(self, site: Site) -> Ending:
        try:
            if site.contexts:
                with site.in_context():
                    self._call_function()
            else:
                self._call_function()
        except BaseException as error:
            if ends_process(error):
                raise
            if self._returned is not None and self._control.stopped is None:
                return self._returned._replace(doubt=_doubt("the function finished", error))
            if self._error_is_hidden():  # so the error is the context's own
                doubt = _doubt("steps or items were done", error) if self._has_progress() else None
                return Ending(Outcome.FAILED, describe_error(error), error=error, doubt=doubt)
            if self._control.stopped is None:
                self._error = error
        return self._ending()

    def _call_function(self) -> None:
        control = self._control
        try:
            self._returned = _success(self._result())
        except BaseException as error:
            if is_clean_exit(error):
                self._returned = Ending(Outcome.OK, "")
            else:
                self._error = error  # even if a context swallows it
        if control.is_forked():  # this child of the task's has no run to record
            os._exit(_exit_code(self._error))
        if self._error is not None and ends_process(self._error):
            control.stopped = None
        failure = control.stopped or self._error
        if failure is not None and not self._error_is_hidden():
            raise failure

    def _result(self) -> object:
        control, parts = self._control, self._parts
        assert control.spec.func is not None
        try:
            result = control.spec.func(**values.decode(control.job.kwargs))
            if not _is_final(result):
                from .progress import wait_for

                result = wait_for(control, result)
        finally:
            for coroutine in parts.unawaited:
                coroutine.close()
        if parts.unawaited:
            raise TypeError("in an async task, step() and each() do nothing unless you await them")
        return result

    def _error_is_hidden(self) -> bool:
        """A context such as a transaction must keep the work that the job counts as done."""
        failure, progress = self._control.stopped or self._error, self._parts.progress
        if isinstance(failure, Stop) and failure.is_pause and not (progress and progress.broken):
            return True
        return failure is not None and self._has_progress() and not ends_process(failure)

    def _has_progress(self) -> bool:
        return self._parts.progress is not None and self._parts.progress.has_finished_work

    def _ending(self) -> Ending:
        stop, error = self._control.stopped, self._error
        if stop is not None:
            cause = stop if stop.outcome == Outcome.TIMEOUT else None
            ending = Ending(stop.outcome, str(stop), error=cause, is_final=stop.is_final)
            return ending._replace(wait=stop.wait, delay=stop.delay, until=stop.until)
        if isinstance(error, CannotStart):
            return Ending(Outcome.FAILED, str(error), began=False)
        if error is not None or self._returned is None:
            error = error or RuntimeError("its context did not let it run")
            return Ending(Outcome.FAILED, describe_error(error), error=error)
        return self._returned


def _is_final(result: object) -> bool:
    """Whether it surely shows that the function has run, with nothing left to await."""
    if type(result) is GeneratorType:
        return result.__name__ == "<genexpr>"
    return type(result) in (type(None), str, int, dict)


def _doubt(what: str, error: BaseException) -> str:
    return f"{what}, but its context failed and may have lost that work: {describe_error(error)}"


def _success(result: object) -> Ending:
    """Nothing about a result can make a failure of a function that has returned."""
    if result is None:
        return Ending(Outcome.OK, "")
    detail, encoded = "", None
    with suppress(Exception):
        detail = storable(as_text(result), _LONGEST_SUMMARY)
        encoded = values.encode("the result", result)
    return Ending(Outcome.OK, detail, result=encoded)


def _exit_code(failure: BaseException | None) -> int:
    code = failure.code if isinstance(failure, SystemExit) else failure
    return code if isinstance(code, int) else int(code is not None)
