"""Asking a site's `keep` about a file, under each path by which the site may know it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from .._model.spec import check_ran
from ._result import CleanupResult
from ._spellings import other_spellings, strange_spelling


class Keep:
    def __init__(self, keep: Callable[..., Any], root: str, result: CleanupResult) -> None:
        self._keep, self._root, self._result = _for_one_sweep(keep), root, result

    @cached_property
    def _other_roots(self) -> list[Path]:
        return other_spellings(self._root)

    def ask(self, names: Sequence[str]) -> bool | str:
        """Whether `keep` wants the file, or else why that cannot be told."""
        try:
            if check_ran(self._keep(Path(self._root, *names))):
                return True
            root = next((root for root in self._other_roots if self._knows(root, names)), None)
            if root is None:
                return False
            # A keep of "all that is not under X" says yes to every path that it does not know.
            if self._knows(strange_spelling(self._root), names):
                return (
                    "kept; have keep= call path.resolve() and compare with resolved paths. It "
                    f"says no under {self._root!r} and yes under {str(root)!r}, the same folder"
                )
        except Exception as error:
            return f"kept, since keep= raised {error!r:.100}"
        self._result.kept_under = str(root)
        return True

    def _knows(self, root: Path, names: Sequence[str]) -> bool:
        with suppress(ValueError, LookupError):  # as from relative_to(), or a dict of paths
            return bool(check_ran(self._keep(root.joinpath(*names))))
        return False


def _for_one_sweep(keep: Callable[..., Any]) -> Callable[..., Any]:
    """A class gets one instance, when the first file is about to go: so one query can serve."""
    if not (isinstance(keep, type) and "__call__" in dir(keep)):
        return keep
    made: list[Any] = []

    def ask(path: object) -> Any:
        if not made:
            try:
                made.append(keep())
            except Exception as error:
                made.append(error)
        if isinstance(made[0], Exception):
            raise made[0].with_traceback(None)
        return made[0](path)

    return ask
