"""Whether a site's own tests are running in this process, and a scratch folder for each test."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from enum import Enum, auto
from types import FrameType
from typing import Any

PRETENDED = "left out under test, to spare real files; a sandbox's only= would run it for real"


class TestedRun(Enum):
    NAMED = auto()
    """A sandbox's `only=` names its task."""
    UNNAMED = auto()


tested_run: ContextVar[TestedRun | None] = ContextVar("piggycron_tested_run", default=None)


def is_pretending(deletes_in: str | None = None) -> bool:
    """Whether a built-in must touch nothing.

    In a sandbox that holds in the threads that a task starts, too. Outside one, a test's
    `run_due()` lets a built-in work, but not delete the site's real files.
    """
    if (run := tested_run.get()) is TestedRun.NAMED:
        return False
    if test_run.sandboxes:
        return True
    return run is not None and deletes_in is not None and not test_run.is_temporary(deletes_in)


class _TestRun:
    def __init__(self) -> None:
        self.live = False
        """The suite has asked for the real thing."""
        self.pytest_sessions = 0
        self.sandboxes = 0
        self.pytest_basetemp: str | None = None
        self._test: object = None
        self._folder: Any = None

    def is_active(self) -> bool:
        return not self.live and (self.pytest_sessions > 0 or _under_django() or _under_flask())

    def is_temporary(self, path: str) -> bool:
        import tempfile

        roots = filter(None, (tempfile.gettempdir(), self.pytest_basetemp))
        real = os.path.realpath(path) + os.sep
        return any(real.startswith(os.path.realpath(root) + os.sep) for root in roots)

    def begin_test(self, test: object) -> None:
        self._test = test
        if self._folder is not None:
            self._folder.cleanup()
        self._folder = None

    def scratch_folder(self, store: str) -> str:
        """Where the running test keeps what would have gone into `store`."""
        import hashlib
        import tempfile

        if not self.pytest_sessions and (test := _unittest_case()) not in (None, self._test):
            self.begin_test(test)
        if self._folder is None:
            self._folder = tempfile.TemporaryDirectory(
                prefix="piggycron-test-", ignore_cleanup_errors=True
            )
        return os.path.join(self._folder.name, hashlib.sha256(os.fsencode(store)).hexdigest()[:16])


test_run = _TestRun()


def _under_django() -> bool:
    if "django.core.management" in sys.modules and _is_test_command():
        return True
    # Django has no public sign that its test environment is set up.
    state = getattr(sys.modules.get("django.test.utils"), "_TestState", None)
    return hasattr(state, "saved_data")


def _is_test_command() -> bool:
    """Any script may have "test" for its first argument, so it must be Django that reads it."""
    if sys.argv[1:2] != ["test"]:
        return False
    # The command loads its runner, and so does each parallel worker, before that loads any app.
    if "django.test.runner" in sys.modules or os.path.basename(sys.argv[0]) == "manage.py":
        return True
    # The command itself is loaded after the apps.
    return any(
        frame.f_globals.get("__name__") == "django.core.management"
        and frame.f_locals.get("subcommand") == "test"
        for innermost in sys._current_frames().values()  # noqa: SLF001
        for frame in outwards(innermost)
    )


def _under_flask() -> bool:
    flask = sys.modules.get("flask")
    return bool(flask and hasattr(flask, "current_app") and is_testing(flask.current_app or None))


def is_testing(flask_app: Any) -> bool:
    return flask_app is not None and bool(flask_app.testing)


def find_flask_app(app: object) -> object:
    """The Flask app inside a WSGI callable, through the usual kind of middleware."""
    flask_class = getattr(sys.modules.get("flask"), "Flask", ())
    for _ in range(20):
        if app is None or isinstance(app, flask_class):
            return app
        inner = (getattr(app, name, None) for name in ("__self__", "app", "application"))
        app = next((found for found in inner if found is not None), None)
    return None


def _unittest_case() -> object:
    import inspect

    case_class = getattr(sys.modules.get("unittest"), "TestCase", ())
    for frame in outwards(inspect.currentframe()):
        if frame.f_code.co_name == "run" and isinstance(frame.f_locals.get("self"), case_class):
            return frame.f_locals["self"]
    return None


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back
