"""`backup_sqlite`."""

from __future__ import annotations

import os
import re
import time
import zlib
from collections.abc import Callable
from contextlib import closing, suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from .._model.text import PathLike, absolute_path, check_count
from .._system.testruns import PRETENDED, is_pretending
from ._disk import is_in_use, sync_folder

if TYPE_CHECKING:
    import sqlite3
    from pathlib import Path

_LOCK_PATIENCE = 60
_ABANDONED_AFTER = 600
# Without the app's version of a function, such a column can seem to break its own constraints.
_COMPUTED_COLUMNS = """SELECT 1 FROM sqlite_master m, pragma_table_xinfo(m.name) c
    WHERE m.type = 'table' AND c.hidden = 2"""


def backup_sqlite(database: PathLike, *, to: PathLike, keep: int) -> Callable[[], Path]:
    """Copy a live SQLite database into the folder `to`, keeping the newest `keep` copies."""
    from pathlib import Path

    source, folder = Path(absolute_path("database", database)), Path(absolute_path("to", to))
    check_count("keep", keep, least=1)
    if folder == source or folder.is_file():
        raise ValueError(f"to={str(folder)!r} must be a folder for the copies")

    def backup_sqlite() -> Path:
        import tempfile

        if is_pretending(str(folder)):
            return Path(PRETENDED)
        if not source.is_file() or source.stat().st_size == 0:
            raise FileNotFoundError(f"cannot back up {str(source)!r}: it is missing or empty")
        # The checksum keeps apart two databases of one name that share the folder.
        prefix = f"{source.stem}-{zlib.crc32(bytes(source.resolve())):08x}-"
        ours = re.compile(rf"{re.escape(prefix)}\d{{8}}T\d{{6}}\.\d{{6}}Z\.sqlite3")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _remove_abandoned(folder, f".{prefix}")
        target = folder / f"{prefix}{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}.sqlite3"
        descriptor, partial = tempfile.mkstemp(prefix=f".{prefix}", suffix=".partial", dir=folder)
        os.close(descriptor)
        try:
            _copy(source, partial)
            os.replace(partial, target)
        except BaseException:
            os.unlink(partial)
            raise
        sync_folder(str(folder))  # the new copy must be on the disk before an old one goes
        older = sorted(p for p in folder.iterdir() if ours.fullmatch(p.name) and p != target)
        for path in older[: max(0, len(older) - keep + 1)]:
            _remove(path)
        return target

    return backup_sqlite


def _copy(source: Path, target: str) -> None:
    import sqlite3

    deadline = time.monotonic() + _LOCK_PATIENCE

    def give_up_in_time(status: int, remaining: int, total: int) -> None:
        if status != sqlite3.SQLITE_DONE and time.monotonic() > deadline:
            raise TimeoutError(f"{str(source)!r} stayed locked for {_LOCK_PATIENCE} s")

    # Not read-only, since SQLite must first roll back what a killed writer left half done.
    with (
        closing(sqlite3.connect(f"{source.as_uri()}?mode=rw", uri=True)) as live,
        closing(sqlite3.connect(target, isolation_level=None)) as copy,
    ):
        # In one step, since a stepwise backup starts again whenever the site writes.
        live.backup(copy, progress=give_up_in_time)
        copy.execute("PRAGMA journal_mode = DELETE")  # one file, even if the source uses WAL
        verdict = _check(copy)
    if verdict != "ok":
        raise sqlite3.DatabaseError(f"{str(source)!r} is damaged; old copies are kept: {verdict}")


def _check(copy: sqlite3.Connection) -> str:
    import sqlite3

    # They say nothing of damage, and may call the app's functions, or its version of SQLite's.
    copy.execute("PRAGMA ignore_check_constraints = ON")
    with suppress(sqlite3.OperationalError):  # it needs a function or collation of the app's
        verdict = str(copy.execute("PRAGMA quick_check(1)").fetchone()[0])
        if verdict == "ok" or not copy.execute(_COMPUTED_COLUMNS).fetchall():
            return verdict
    return _check_pages(copy)


def _check_pages(copy: sqlite3.Connection) -> str:
    """Check every page, under a passing schema that calls each tree an index of an empty table."""
    copy.execute("BEGIN")
    try:
        copy.execute("CREATE TABLE piggycron_check (x)")
        copy.execute("PRAGMA writable_schema = ON")
        copy.execute("DELETE FROM sqlite_master WHERE coalesce(rootpage, 0) = 0")
        copy.execute(
            "UPDATE sqlite_master SET type = 'index', name = 'tree' || rootpage, "
            "tbl_name = 'piggycron_check', "
            "sql = 'CREATE INDEX tree' || rootpage || ' ON piggycron_check (x) WHERE x' "
            "WHERE name != 'piggycron_check'"
        )
        # The table must come before its indexes.
        copy.execute("UPDATE sqlite_master SET rowid = 0 WHERE name = 'piggycron_check'")
        copy.execute("PRAGMA writable_schema = RESET")
        return str(copy.execute("PRAGMA quick_check(1)").fetchone()[0])
    finally:
        copy.rollback()


def _remove(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        if not is_in_use(error):  # the next backup tries again
            raise


def _remove_abandoned(folder: Path, prefix: str) -> None:
    for path in folder.iterdir():
        if path.name.startswith(prefix) and path.suffix in (".partial", ".partial-journal"):
            with suppress(FileNotFoundError):
                if time.time() - path.stat().st_mtime > _ABANDONED_AFTER:
                    _remove(path)
