"""What a dialect provides: transactions, statements, locks and a clock."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from enum import IntEnum
from typing import Any, ClassVar, NamedTuple, Protocol


class StoreError(Exception):
    """The store cannot be used. The message names it and the cause."""


class Busy(StoreError):
    """It is only locked by someone else."""


class Full(StoreError):
    """Its disk or quota has no room."""


class NoTables(StoreError):
    pass


class Room(IntEnum):
    """How many pages of a folder store's reserve a write must leave free."""

    AMPLE = 40
    """For a check: if this much can be kept, the next job can be stored too."""
    PLENTY = 32
    TO_RUN = 16
    """What a migration leaves, so that a cleanup can start and then save its steps."""
    SOME = 8
    NONE = 0


class Access(NamedTuple):
    write: bool
    patience: float
    background: bool
    """Nobody is waiting for it, so it gives way to those who are."""
    room: Room


class Lock(Protocol):
    lost: bool
    """True once it has gone with a connection, and could not be taken again."""

    def release(self) -> None: ...


class Connection(ABC):
    """One process's way to the store. Its threads take turns, and it connects when needed."""

    types: ClassVar[dict[str, str]]
    table_options: ClassVar[str] = ""
    indexes_go_in_table: ClassVar[bool] = False
    save_item_sql: ClassVar[str] = "REPLACE INTO piggycron_progress VALUES (?, ?, ?, ?)"
    site_lock: ClassVar[str] = ""
    """Added to a write transaction's first query, so that writers take turns."""

    label: str
    exists = True
    """False while an empty store in memory stands in for one that has not been made."""

    @abstractmethod
    def transaction(self, access: Access) -> AbstractContextManager[None]: ...

    @abstractmethod
    def changing_tables(self, access: Access) -> AbstractContextManager[None]:
        """A transaction that needs no table to keep others out."""

    @abstractmethod
    def execute(self, sql: str, values: Sequence[object] = ()) -> list[Any]:
        """Run SQL that has `?` placeholders and `piggycron_` tables. Raises only StoreError."""

    @abstractmethod
    def insert_many(self, into: str, rows: Iterable[Sequence[object]]) -> None:
        """`into` is a table with its columns in brackets."""

    @abstractmethod
    def now(self) -> float:
        """The time, asked for once in each transaction."""

    @abstractmethod
    def try_lock(self, name: str) -> Lock | None:
        """Take a lock that dies with this process. Never waits, and is not for a transaction."""

    @abstractmethod
    def close(self) -> None:
        """Let go of the store until it is next needed."""

    def is_held(self, name: str) -> bool:
        """Whether anyone has this lock. Asking needs no room on the disk."""
        if lock := self.try_lock(name):
            lock.release()
        return lock is None

    def kept_open(self) -> AbstractContextManager[None]:
        """Inside, several transactions share one connection."""
        return nullcontext()

    def prepare_lock(self, name: str) -> None:  # noqa: B027
        """Make now whatever the lock needs, in case the disk is full later."""

    def keep_room(self, room: Room) -> None:  # noqa: B027
        """Have this write transaction fail, unless it leaves so much of the reserve."""

    def favour_rows(self, access: Access) -> None:  # noqa: B027
        """On a full disk, give rows the part of the reserve that only large commits need."""

    def can_shrink(self) -> bool:
        return False

    def shrink(self, access: Access) -> None:  # noqa: B027
        """Give back the space of deleted rows. Database servers reuse it by themselves."""

    def failure(self, cause: object, kind: type[StoreError] = StoreError) -> StoreError:
        return kind(f"cannot use the store {self.label}: {cause}")


def placeholders(into: str) -> str:
    return f"INSERT INTO {into} VALUES ({', '.join('?' * (into.count(',') + 1))})"
