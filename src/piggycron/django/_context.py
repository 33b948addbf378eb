"""Each run starts as a management command would, whatever its thread did before."""

from __future__ import annotations

from collections.abc import Awaitable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

from asgiref.sync import AsyncToSync, SyncToAsync, ThreadSensitiveContext
from django import urls
from django.conf import settings
from django.core.cache import caches
from django.db import connections, reset_queries
from django.dispatch import Signal
from django.utils import timezone, translation

from .._worker.site import take_to_loop

run_finished = Signal()
"""Sent in each thread whose connections a run may have used."""


@contextmanager
def like_a_command() -> Iterator[None]:
    with (
        _site_urls(),
        _site_language(),
        timezone.override(None),
        _same_state_on_loops(),
        _clean_connections(),
        _outside_async_callers(),
        _own_sync_thread(),
    ):
        yield


@contextmanager
def _site_urls() -> Iterator[None]:
    prefix, urlconf = urls.get_script_prefix(), urls.get_urlconf()
    urls.set_script_prefix(settings.FORCE_SCRIPT_NAME or "/")
    urls.set_urlconf(None)
    try:
        yield
    finally:
        urls.set_script_prefix(prefix)
        urls.set_urlconf(urlconf)


@contextmanager
def _site_language() -> Iterator[None]:
    # translation.override() would load the catalogues, also on a site that translates nothing.
    language: str | None = translation.get_language()
    translation.deactivate()
    try:
        yield
    finally:
        translation.deactivate()
        _use_language(language)


def _use_language(language: str | None) -> None:
    if language is None:
        translation.deactivate_all()
    elif language != translation.get_language():
        translation.activate(language)


@contextmanager
def _same_state_on_loops() -> Iterator[None]:
    token = take_to_loop.set(_with_this_threads_state)
    try:
        yield
    finally:
        take_to_loop.reset(token)


def _with_this_threads_state(awaitable: Awaitable[Any]) -> Awaitable[Any]:
    """asgiref hides what one thread has set from a loop in another."""
    prefix, urlconf = urls.get_script_prefix(), urls.get_urlconf()
    language, zone = translation.get_language(), timezone.get_current_timezone()

    async def in_that_state() -> Any:
        urls.set_script_prefix(prefix)
        urls.set_urlconf(urlconf)
        _use_language(language)
        timezone.activate(zone)
        return await awaitable

    return in_that_state()


def _callers_connections() -> list[Any]:
    """One that is inside a transaction already belongs to our caller, such as a TestCase."""
    return [each for each in connections.all(initialized_only=True) if each.in_atomic_block]


def _close_connections(but: list[Any]) -> None:
    # close_old_connections() would spare those that CONN_MAX_AGE keeps, in a thread about to end.
    for connection in connections.all(initialized_only=True):
        if connection not in but:
            connection.close()


def _finish_with_connections(but: list[Any]) -> None:
    _close_connections(but)
    run_finished.send(None)


@contextmanager
def _clean_connections() -> Iterator[None]:
    _close_connections(callers := _callers_connections())
    try:
        yield
    finally:
        _finish_with_connections(callers)
        caches.close_all()
        if not callers:
            reset_queries()


@contextmanager
def _outside_async_callers() -> Iterator[None]:
    """If async code has called us, asgiref would send a task's queries to this busy thread."""
    outer = getattr(AsyncToSync.executors, "current", None)
    AsyncToSync.executors.current = None
    try:
        yield
    finally:
        AsyncToSync.executors.current = outer


@contextmanager
def _own_sync_thread() -> Iterator[None]:
    """An async task's queries get a thread of their own, as an async view's do.

    Otherwise all such tasks would queue for one thread, whose connections nobody ever closes.
    """
    executors, lent = SyncToAsync.context_to_thread_executor, _callers_connections()
    token = SyncToAsync.thread_sensitive_context.set(owner := ThreadSensitiveContext())
    for connection in lent:
        connection.inc_thread_sharing()
    if lent:
        executors[owner] = ThreadPoolExecutor(1, initializer=_borrow, initargs=(lent,))
    try:
        yield
    finally:
        SyncToAsync.thread_sensitive_context.reset(token)
        if executor := executors.pop(owner, None):
            with executor, suppress(RuntimeError):  # it takes no work once Python is exiting
                executor.submit(_finish_with_connections, lent)
        for connection in lent:
            connection.dec_thread_sharing()


def _borrow(lent: list[Any]) -> None:
    for connection in lent:
        connections[connection.alias] = connection
