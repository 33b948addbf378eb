"""Real threads and locks, also under gevent, where the standard library's are greenlets."""

from __future__ import annotations

import _thread
import atexit
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from .hosts import gevent_monkey
from .locks import in_forked_child

_starting: set[object] = set()
"""Threads that are starting, or under gevent ending."""
in_forked_child(_starting.clear)


def _original(name: str) -> Any:
    monkey = gevent_monkey()
    return monkey.get_original("_thread", name) if monkey else getattr(_thread, name)


def real_lock() -> _thread.LockType:
    lock: _thread.LockType = _original("allocate_lock")()
    return lock


def acquire(lock: _thread.LockType, seconds: float) -> bool:
    """Wait for a real lock. Under gevent its holder may be a greenlet of this thread."""
    if not gevent_monkey():
        return lock.acquire(timeout=seconds)
    deadline = time.monotonic() + seconds
    while not (taken := lock.acquire(timeout=0.001)) and time.monotonic() < deadline:
        time.sleep(0.001)
    return taken


def holding(lock: _thread.LockType) -> AbstractContextManager[object]:
    """The bare lock where it can be, since Ctrl+C cannot then leave it taken."""
    return _holding_politely(lock) if gevent_monkey() else lock


@contextmanager
def _holding_politely(lock: _thread.LockType) -> Iterator[None]:
    while not acquire(lock, 1):
        pass
    try:
        yield
    finally:
        lock.release()


def running_loop() -> Any:
    """This thread's event loop, if it has one. It does not import asyncio."""
    with suppress(RuntimeError, KeyError, AttributeError):
        return sys.modules["asyncio"].get_running_loop()
    return None


def start_thread(work: Callable[[], object]) -> None:
    """Start a daemon thread, without waiting for it. Raises RuntimeError if the host refuses."""

    def begin() -> None:
        _starting.discard(begin)
        work()

    if gevent_monkey():  # two threads that make their first hubs at once deadlock in this import
        sys.modules["gevent"].get_hub()
    _starting.add(begin)
    try:
        _original("start_new_thread")(_without_leaking_hub if gevent_monkey() else _named, (begin,))
    except BaseException:
        _starting.discard(begin)
        raise


@atexit.register
def _let_threads_start() -> None:
    """Python 3.11.2 can crash if a thread gets going while the interpreter ends."""
    deadline = time.monotonic() + 1
    while _starting and time.monotonic() < deadline:
        time.sleep(0.001)


def _named(work: Callable[[], object]) -> None:
    """Thread.start() waits for the new thread to be scheduled, so a request does not call it."""
    try:
        threading.Thread(target=work, name="piggycron", daemon=True).start()
    except RuntimeError:
        work()


def _without_leaking_hub(work: Callable[[], object]) -> None:
    """gevent gives an event loop to each thread that sleeps, and never takes it back."""
    gevent = sys.modules["gevent"]
    hub = gevent.get_hub()
    try:
        work()
    finally:
        _starting.add(work)  # the interpreter must not end in the middle of this either
        try:
            gevent.sleep(0.001)  # lets it finish the closes that it has put off
            hub.destroy(destroy_loop=True)
        finally:
            _starting.discard(work)


class Helper:
    """A call that another thread makes, and whose outcome can be waited for."""

    def __init__(self, work: Callable[[], Any]) -> None:
        self._work = work
        self._done = real_lock()
        self._done.acquire()
        self._result: Any = None
        self._error: BaseException | None = None

    def run(self) -> None:
        try:
            self._result = self._work()
        except BaseException as error:
            self._error = error
        finally:
            self._done.release()

    def result(self) -> Any:
        while not acquire(self._done, 1):
            pass
        self._done.release()  # it may be asked again
        if self._error is not None:
            raise self._error
        return self._result


class OwnThread:
    """Runs calls in one thread, since a gevent socket works only in the thread that made it."""

    def __init__(self) -> None:
        from _queue import SimpleQueue  # gevent replaces the one in `queue`

        self._calls: SimpleQueue[Helper | None] = SimpleQueue()
        start_thread(self._serve)

    def _serve(self) -> None:
        while helper := self._calls.get():
            helper.run()

    def call(self, work: Callable[[], Any]) -> Any:
        self._calls.put(helper := Helper(work))
        return helper.result()

    def end(self) -> None:
        self._calls.put(None)


def at_shutdown(callback: Callable[[], object]) -> None:
    """The callback may be called twice."""
    # mod_wsgi's sub-interpreters never run atexit.
    subscribe = getattr(sys.modules.get("mod_wsgi"), "subscribe_shutdown", None)
    if subscribe is not None:
        subscribe(lambda *args, **kwargs: callback() and None)
        return
    atexit.register(callback)
    # By then executors refuse new work, which would fail tasks that use one. Python has no public
    # way to go before them.
    with suppress(AttributeError, RuntimeError):
        from concurrent.futures.thread import _threads_queues as executor_threads

        def early() -> None:
            others = {thread for thread in threading.enumerate() if not thread.daemon}
            if others <= {threading.main_thread(), *executor_threads}:  # or the process goes on
                callback()

        threading._register_atexit(early)  # type: ignore[attr-defined]  # noqa: SLF001
