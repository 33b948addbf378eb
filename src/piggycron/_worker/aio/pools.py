"""What the threads of a pool are working on, as their stacks show it."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

_POOLS = ("concurrent.futures.", "anyio.", "asgiref.")


def running_frames() -> Iterable[FrameType]:
    """The innermost of each thread."""
    return sys._current_frames().values()  # noqa: SLF001


def all_served() -> list[object]:
    return [future for frame in running_frames() for future in served_in(frame)]


def served_in(frame: FrameType) -> Iterator[object]:
    """The futures that a pool's thread is working on, innermost first."""
    for names in variables_of_pool(frame):
        if future := names.get("future") or getattr(names.get("self"), "future", None):
            yield future


def variables_of_pool(frame: FrameType) -> Iterator[Any]:
    for outer, _ in traceback.walk_stack(frame):
        if outer.f_globals.get("__name__", "").startswith(_POOLS):
            yield outer.f_locals
