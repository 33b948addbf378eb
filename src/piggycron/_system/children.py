"""Child processes, where POSIX and Windows have little in common. Both files have these names."""

import sys

if sys.platform == "win32":
    from .children_windows import Command, Detached, Twin, close, fork
else:
    from .children_posix import Command, Detached, Twin, close, fork

__all__ = ["Command", "Detached", "Twin", "close", "fork"]
