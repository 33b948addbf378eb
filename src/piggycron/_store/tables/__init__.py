"""The SQL, in the subset that SQLite, PostgreSQL and MySQL share.

Write transactions take turns on every engine, so a row can be read, changed and written back.
"""

from .runs import KEPT_RUNS
from .tasks import Tables, TaskView

__all__ = ["KEPT_RUNS", "Tables", "TaskView"]
