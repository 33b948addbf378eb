"""What a check gives. Its fix must make sense to an owner who has only a file manager."""

from __future__ import annotations

from typing import Literal, NamedTuple

USE_A_SERVER = "Move the store to a local disk, or use a postgresql:// or mysql:// store."


class Finding(NamedTuple):
    level: Literal["ok", "warning", "error"]
    check: str
    message: str
    fix: str = ""
