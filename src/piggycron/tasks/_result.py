"""What a sweep did, in numbers and in words."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from .._model.text import count
from ._sizes import describe_size

_SHOWN_ERRORS = 5


class CleanupResult(SimpleNamespace):
    """Not a dataclass, whose import would cost memory in every worker that sweeps."""

    dry_run: bool = False
    deleted: int = 0
    """Gone for good. With a trash, these are the files that were emptied from it."""
    bytes_freed: int = 0
    folders_removed: int = 0
    examined: int = 0
    arrived_lately: int = 0
    errors: int = 0
    first_errors: list[str]
    note: str = ""
    trashed: int = 0
    bytes_trashed: int = 0
    trash_for: str | None = None
    changed_in_trash: int = 0
    abandoned_day: str | None = None
    """The oldest day in the trash that no task seems to empty."""
    in_use: int = 0
    max_size: int | None = None
    size: int | None = None
    """What the folder holds, if it has a `max_size`."""
    taken_for_size: int = 0
    no_fit: str = ""
    """Why the folder could not be brought down to `max_size`."""
    bytes_stuck: int = 0
    """In files that should have gone, and could not be taken."""
    no_room: str = ""
    """How the trash stands in the way on a full disk, and what to do."""
    in_doubt: int = 0
    """Those of `arrived_lately` whose folder may only have been busy."""
    not_remembered: str = ""
    """Why the next sweep will be in the same doubt."""
    kept_as: str = ""
    """The path of a file that `keep` did not want under the path that it was given first."""
    is_final: bool = False

    def __init__(self, **values: Any) -> None:
        defaults = {name: getattr(self, name, None) for name in CleanupResult.__annotations__}
        super().__init__(**defaults | {"first_errors": []} | values)

    def add_error(self, path: str, cause: str | None) -> None:
        self.errors += 1
        if len(self.first_errors) < _SHOWN_ERRORS:
            self.first_errors.append(f"{path!r:.80}: {cause}")

    def __str__(self) -> str:
        parts = [self.no_room, self.no_fit, self._gist(), *self._remarks()]
        return self.note or "; ".join(filter(None, parts))

    def _deleted(self) -> str:
        verb = "would delete" if self.dry_run else "deleted"
        return f"{verb} {count(self.deleted, 'file')} ({describe_size(self.bytes_freed)})"

    def _gist(self) -> str:
        text = self._deleted()
        if self.trash_for:
            verb = "would trash" if self.dry_run else "trashed"
            text = f"{verb} {count(self.trashed, 'file')} ({describe_size(self.bytes_trashed)})"
        if self.folders_removed:
            text += f" and {count(self.folders_removed, 'empty folder')}"
        text += f", {count(self.errors, 'error')}"
        return f"{text} ({'; '.join(self.first_errors)})" if self.errors else text

    def _remarks(self) -> list[str]:
        remarks = []
        if self.trashed:
            remarks.append(f"trashed files still use quota for {self.trash_for}")
        if self.trash_for and self.deleted:
            remarks.append(f"{self._deleted()} from the trash")
        if self.changed_in_trash:
            remarks.append(
                f"left {count(self.changed_in_trash, 'file')} in the trash whose size or date "
                "has changed, for you to delete"
            )
        if self.abandoned_day:
            remarks.append(
                f"the trash's folder {self.abandoned_day} is overdue, but was filled under "
                "another task name or directory, so it is for you to delete"
            )
        if self.taken_for_size:
            remarks.append(f"{count(self.taken_for_size, 'file')} had to go for max_size")
        if self.size is not None and self.max_size is not None and not self.no_fit:
            verb = "would hold" if self.dry_run else "holds"
            remarks.append(
                f"the folder {verb} {describe_size(self.size)} of {describe_size(self.max_size)}"
            )
        if self.in_use:
            remarks.append(f"left {count(self.in_use, 'file')} in use for later")
        if self.kept_as:
            remarks.append(f"keep= kept files by other paths to them, such as {self.kept_as!r}")
        if certain := self.arrived_lately - self.in_doubt:
            remarks.append(
                f"kept {count(certain, 'file')} that arrived lately with an old "
                'date (age_from="modified" goes by that date alone)'
            )
        if self.in_doubt:
            remarks.append(
                f"kept {count(self.in_doubt, 'old file')} whose folder may have been moved in "
                "lately, until that folder has been known for older_than"
            )
        if self.not_remembered:
            remarks.append(
                f"busy folders will wait again, since {self.not_remembered}. "
                "Set XDG_STATE_HOME to a folder that can be"
            )
        return remarks
