"""Where schedules, jobs and runs are kept: the SQL, the format, locks, and a dialect to a file."""

from .connection import Busy, Full, Lock, Room, StoreError
from .folder import DATABASE_FILE
from .store import Store, is_url, release
from .tables import KEPT_RUNS, Tables, TaskView

__all__ = [
    "DATABASE_FILE",
    "KEPT_RUNS",
    "Busy",
    "Full",
    "Lock",
    "Room",
    "Store",
    "StoreError",
    "Tables",
    "TaskView",
    "is_url",
    "release",
]
