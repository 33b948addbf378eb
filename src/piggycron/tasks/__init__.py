"""Built-in tasks. Each checks its arguments at once and returns a function to schedule or call."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["backup_sqlite", "delete_old_files", "ping", "run_command"]

_MODULES = {
    "backup_sqlite": "._backup",
    "delete_old_files": "._cleanup",
    "ping": "._ping",
    "run_command": "._command",
}

if TYPE_CHECKING:
    from ._backup import backup_sqlite
    from ._cleanup import delete_old_files
    from ._command import run_command
    from ._ping import ping
else:

    def __getattr__(name: str) -> object:
        """Every worker holds what a site imports, so each built-in is loaded by itself."""
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_MODULES[name], __name__), name)

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
