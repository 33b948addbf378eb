"""Which asyncio task another one works for: the one whose cancel would reach it.

That is noted on the task, since a cancel or a gather's failure undoes the ties that show it.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextvars import Context
from typing import Any, NamedTuple

from .waiters import is_in_failed_gather, is_task, next_in_line


class _Claim(NamedTuple):
    owner: Any
    is_sole: bool
    """Whether nobody else can have the task, as when `as_completed` made it of a coroutine."""


def note_owner(task: Any, otherwise: object = None) -> None:
    """`otherwise` counts if its gather has failed already, as one of eager tasks can at once."""
    owner = next(filter(is_task, next_in_line(task)), None)
    if owner := owner or (otherwise if is_in_failed_gather(task) else None):
        task.piggycron_claim = _Claim(owner, is_sole=False)


def note_owner_soon(task: Any) -> None:
    """When the calling task has got to its await."""
    caller = asyncio.current_task(loop := task.get_loop())
    if caller is not None:
        loop.call_soon(note_owner, task, caller, context=Context())


def note_sole_owner(task: Any) -> None:
    task.piggycron_claim = _Claim(asyncio.current_task(task.get_loop()), is_sole=True)


def owners_of(task: Any) -> Iterator[Any]:
    """Its owner, that one's, and so on."""
    seen = {task}
    while (claim := getattr(task, "piggycron_claim", None)) and (task := claim.owner) not in seen:
        seen.add(task)
        yield task


def is_left_behind(task: Any) -> bool:
    """Whether asyncio lets it go on when its owner ends."""
    claim = getattr(task, "piggycron_claim", None)
    return claim is not None and (claim.is_sole or is_in_failed_gather(task))
