"""Built-in tasks. Each checks its arguments at once and returns a function to schedule or call."""

from ._backup import backup_sqlite
from ._cleanup import delete_old_files
from ._command import run_command
from ._ping import ping

__all__ = ["backup_sqlite", "delete_old_files", "ping", "run_command"]
