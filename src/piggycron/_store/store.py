"""Opening a store, and its transactions and locks."""

from __future__ import annotations

import importlib
import os
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import TYPE_CHECKING, TypeVar

from .._model.rows import SiteRow
from .._model.text import PathLike, absolute_path
from .._system.log import logger
from .connection import Access, Connection, Full, Lock, NoTables, Room, StoreError
from .schema import VERSION, create_tables
from .tables import Tables

if TYPE_CHECKING:
    from .url import DatabaseURL

T = TypeVar("T")

PATIENCE = 10.0
"""Seconds to wait for a store that is locked or slow."""


def is_url(location: object) -> bool:
    """Also if it is mistyped, so that no message about a path shows its password."""
    text = os.fsdecode(location) if isinstance(location, str | os.PathLike) else ""
    mistyped = not os.path.isabs(text) and re.search(r":.*@|(?i:password|passwd|pwd) *=", text)
    return bool("://" in text or mistyped)


class _OldFormat(NoTables):
    pass


class Store:
    """Making one checks the location and touches nothing."""

    def __init__(
        self, location: PathLike, *, scratch: bool = False, clock: Callable[[], float] | None = None
    ) -> None:
        self.folder: str | None = None
        self._url: DatabaseURL | None = None
        if is_url(location):
            from .url import DatabaseURL

            self._url = DatabaseURL(os.fsdecode(location))
            _check_driver(self._url.engine)
        else:
            self.folder = absolute_path("store", location)
        self.location = self.folder or os.fsdecode(location)
        """With its password, so never for showing."""
        self.is_scratch = scratch
        self.clock = clock
        self.orders = 0
        """Counts this process's pauses and cancellations, which checkpoints see at once."""
        self._connections: dict[None, Connection] = {}
        self._secret: str | None = None

    def __str__(self) -> str:
        return self.folder or str(self._url)

    @property
    def connection(self) -> Connection:
        # setdefault is atomic, so threads that come together still share one.
        return self._connections.get(None) or self._connections.setdefault(None, self._dialect())

    def _dialect(self) -> Connection:
        if self._url is None:
            from .sqlite import SQLite

            return SQLite(str(self), durable=not self.is_scratch)
        try:
            dialect = importlib.import_module(f"{__package__}.{self._url.engine}").Dialect
        except ImportError as error:
            raise StoreError(f"{error}. {_install_hint(self._url.engine)}") from None
        connection: Connection = dialect(self._url)
        return connection

    def close(self) -> None:
        for connection in self._connections.values():
            connection.close()

    def read(
        self, *, background: bool = False, patience: float | None = None
    ) -> AbstractContextManager[Tables]:
        """A folder that has no store yet reads as an empty one."""
        return self._transaction(Access(False, patience or PATIENCE, background, Room.NONE))

    def write(
        self, *, background: bool = False, patience: float | None = None, room: Room = Room.PLENTY
    ) -> AbstractContextManager[Tables]:
        return self._transaction(Access(True, patience or PATIENCE, background, room))

    def update(self, change: Callable[[Tables], T], *, background: bool = True) -> T:
        """Make a change that must go through on a full disk too, if need be from the reserve."""
        with suppress(Full), self.write(background=background) as db:
            return change(db)
        with self.write(background=background, room=Room.NONE) as db:
            db.short_of_room = True
            return change(db)

    @contextmanager
    def _transaction(self, access: Access) -> Iterator[Tables]:
        connection, migrating = self.connection, False
        with connection.kept_open():
            for _ in range(4):
                db = None
                try:
                    with connection.transaction(access):
                        db = self._open(access, migrating)
                        if migrating:
                            from .migration import meanwhile

                            with meanwhile(connection, db, access):
                                yield db
                        else:
                            yield db
                        return
                except _OldFormat:
                    migrating = not self._migrate(access._replace(write=True, room=Room.NONE))
                    access = access._replace(write=access.write or migrating)
                except NoTables:
                    if db is not None:
                        raise
                    self._create(access._replace(write=access.write or connection.exists))
            raise connection.failure("its tables are incomplete")

    def _open(self, access: Access, migrating: bool) -> Tables:
        connection = self.connection
        lock = connection.site_lock if access.write else ""
        versions = connection.execute(f"SELECT version FROM piggycron_site {lock}")
        if not versions:
            raise NoTables
        [(version,)] = versions
        if version > VERSION:
            raise connection.failure(
                f"its format is {version}, from a newer piggycron; "
                f"this one reads format {VERSION}. Upgrade piggycron"
            )
        if version < VERSION and not migrating:
            raise _OldFormat
        rows = connection.execute("SELECT * FROM piggycron_v2_site")
        if not rows:
            raise connection.failure("its site row is missing")
        db = Tables(connection, SiteRow(*rows[0]), self._now())
        if connection.exists:
            if self._secret not in (None, db.site.secret):
                logger().error("the store %s was deleted or replaced; schedules start anew", self)
            self._secret = db.site.secret
        return db

    def _now(self) -> float:
        return self.clock() if self.clock else self.connection.now()

    def _create(self, access: Access) -> None:
        connection = self.connection
        with connection.changing_tables(access):
            create_tables(connection)
            if connection.execute("SELECT 1 FROM piggycron_site"):
                return
            site = SiteRow(os.urandom(24).hex(), now := self._now(), tidied_at=now)
            connection.execute("DELETE FROM piggycron_v2_site")
            Tables(connection, site, now).insert(site)
            # Last, because MySQL commits each statement here: this row says that the rest exists.
            connection.execute("INSERT INTO piggycron_site (version) VALUES (?)", (VERSION,))
            is_news = connection.exists and not self.is_scratch and self._secret is None
        if is_news:
            logger().warning(
                "made a new store at %s. If this site has run before, its waiting jobs and its "
                "history are in the old one: keep the store where a deploy does not replace it",
                self,
            )

    def _has_begun_migrating(self, access: Access) -> bool:
        with suppress(NoTables), self.connection.transaction(access):
            return bool(self.connection.execute("SELECT 1 FROM piggycron_v2_site"))
        return False

    def _migrate(self, access: Access) -> bool:
        """Says whether the migration is complete."""
        from .migration import advance, no_room

        try:
            if not self._has_begun_migrating(access):
                self._create(access)
            return advance(self.connection, access)
        except Full:
            raise no_room(self.connection) from None

    def shrink(self) -> None:
        self.connection.shrink(Access(True, PATIENCE, True, Room.NONE))

    @contextmanager
    def locks(self, *names: str) -> Iterator[list[Lock]]:
        """Try for all these locks without waiting. Gives them, or an empty list."""
        held = self.try_locks(*names)
        try:
            yield held
        finally:
            release(held)

    def try_locks(self, *names: str) -> list[Lock]:
        held: list[Lock] = []
        try:
            for name in names:
                if (lock := self.connection.try_lock(name)) is None:
                    release(held)
                    break
                held.append(lock)
        except BaseException:
            release(held)
            raise
        return held


def release(locks: list[Lock]) -> None:
    while locks:
        locks.pop().release()


def _check_driver(engine: str) -> None:
    from importlib.util import find_spec

    driver = {"postgresql": "psycopg", "mysql": "pymysql"}[engine]
    if find_spec(driver) is None:
        raise ImportError(f"a {engine}:// store needs {driver}. {_install_hint(engine)}")


def _install_hint(engine: str) -> str:
    return (
        f'In a clone of piggycron run: pip install ".[{engine}]" '
        f'(or from anywhere: pip install "piggycron[{engine}] @ git+URL")'
    )
