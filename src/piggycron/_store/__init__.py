"""Where the schedule is kept. A session lasts for one operation or one turn of a task."""

from __future__ import annotations

import importlib
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from .._text import PathLike, absolute_path
from .connection import Busy, Connection, StoreError
from .session import Session

if TYPE_CHECKING:
    from .url import DatabaseURL

__all__ = ["DATABASE_FILE", "Busy", "Session", "Store", "StoreError"]

DATABASE_FILE = "piggycron.sqlite3"
PATIENCE = 10.0
"""Seconds to wait for a store that is locked or slow."""

log = logging.getLogger("piggycron")


class Store:
    def __init__(self, location: PathLike, scratch_clock: Callable[[], float] | None = None):
        self.folder: str | None = None
        self._url: DatabaseURL | None = None
        if isinstance(location, str) and "://" in location:
            from .url import DatabaseURL

            self._url = DatabaseURL(location)
            _check_driver(self._url.engine)
        else:
            self.folder = absolute_path("store", location)
        self.orders = 0
        """Counts this process's pauses and cancellations, which checkpoints see at once."""
        self._scratch_clock = scratch_clock
        self._secret: str | None = None

    def __str__(self) -> str:
        return self.folder or str(self._url)

    @contextmanager
    def session(
        self, *, create: bool = True, patience: float | None = None, reuse: bool = False
    ) -> Iterator[Session]:
        """Connect. Without `create`, a folder that has no store yet reads as an empty one."""
        connection = self._connect(create, PATIENCE if patience is None else patience, reuse)
        try:
            db = Session(connection, self._scratch_clock)
            db.open()
            if create:
                if self._secret not in (None, db.site.secret):
                    log.error("the store %s was deleted or replaced; schedules start anew", self)
                self._secret = db.site.secret
            yield db
        except BaseException:
            connection.close()
            raise
        (connection.put_aside if reuse else connection.close)()

    @contextmanager
    def reading(self) -> Iterator[Session]:
        with self.session(create=False) as db, db.transaction(write=False):
            yield db

    @contextmanager
    def writing(self) -> Iterator[Session]:
        with self.session() as db, db.transaction(write=True):
            yield db
        self.orders += 1

    def _connect(self, create: bool, patience: float, reuse: bool) -> Connection:
        if self._url is None:
            from .sqlite import SQLite, take_spare

            if reuse and (spare := take_spare(str(self))):
                return spare
            durable = self._scratch_clock is None
            return SQLite(str(self), create=create, patience=patience, durable=durable)
        try:
            dialect = importlib.import_module(f"{__name__}.{self._url.engine}").Dialect
        except ImportError as error:
            raise StoreError(f"{error}. {_install_hint(self._url.engine)}") from None
        connection: Connection = dialect(self._url, patience)
        return connection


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
