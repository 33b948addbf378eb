"""Take a lane's locks, unless the end of its last run is still to be recorded by a watcher."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from .._store import Lock, Store, release
from .site import task_lock


def watch_lock(name: str, number: int) -> str:
    """Held by the watcher of a run's process until it has recorded how that process ended."""
    return f"watch{number}-{name}"


def try_lane(store: Store, name: str, number: int, locks: list[str]) -> list[Lock]:
    """Like `try_locks`. A lane whose last run still has its watcher counts as taken."""
    held = store.try_locks(*locks)
    try:
        if held and store.connection.is_held(watch_lock(name, number)):
            release(held)
    except BaseException:
        release(held)
        raise
    return held


@contextmanager
def lane_if_free(store: Store, name: str, number: int) -> Iterator[bool]:
    held = try_lane(store, name, number, [task_lock(name, number)])
    try:
        yield bool(held)
    finally:
        release(held)


def is_lane_free(store: Store, name: str, number: int) -> bool:
    with lane_if_free(store, name, number) as free:
        return free
