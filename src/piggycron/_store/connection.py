"""What a dialect provides: statements, transactions, locks and a clock."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar


class StoreError(Exception):
    """The store cannot be used. The message names it and the cause."""


class Busy(StoreError):
    """It is only locked by someone else."""


class NoTables(StoreError):
    pass


class Connection(ABC):
    types: ClassVar[dict[str, str]]
    table_options: ClassVar[str] = ""
    site_lock: ClassVar[str] = ""
    """Added to a write transaction's first query, so that writers take turns."""

    label: str

    @abstractmethod
    def execute(self, sql: str, values: Sequence[object] = ()) -> list[Any]:
        """Run SQL that has `?` placeholders and `piggycron_` tables. Raises only StoreError."""

    @abstractmethod
    def transaction(self, *, write: bool) -> AbstractContextManager[None]: ...

    @abstractmethod
    def creating(self) -> AbstractContextManager[None]:
        """A write transaction that needs no table to keep others out."""

    @abstractmethod
    def try_lock(self, name: str) -> Callable[[], None] | None:
        """Take a lock that dies with this process, and return its release. Never waits."""

    @abstractmethod
    def close(self) -> None: ...

    def put_aside(self) -> None:
        """Like `close`, when the same work may well follow."""
        self.close()

    def now(self) -> float:
        return time.time()

    def prepare_lock(self, name: str) -> None:  # noqa: B027
        """Make now whatever the lock needs, in case the disk is full later."""

    def make_room(self, *, urgent: bool = False) -> None:  # noqa: B027
        """Call before adding rows. Raises StoreError if they would eat too far into the reserve."""

    def failure(self, cause: object, kind: type[StoreError] = StoreError) -> StoreError:
        return kind(f"cannot use the store {self.label}: {cause}")
