"""Asking a site's `keep` about a file, under each path by which the site may know it."""

from __future__ import annotations

import errno
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from .._model.spec import check_ran
from ._aliases import Aliases, Names, TooManyPathsError
from ._result import CleanupResult
from ._spellings import spellings, strange_spelling


class Keep:
    def __init__(
        self, keep: Callable[..., Any], root: str, aliases: Aliases, result: CleanupResult
    ) -> None:
        self._keep, self._root, self._result = _for_one_sweep(keep), root, result
        self._aliases = aliases

    def ask(self, names: Names) -> bool | str:
        """Whether `keep` wants the file, or else why that cannot be told."""
        try:
            if check_ran(self._keep(path := Path(self._root, *names))):
                return True
            if (other := next(filter(self._knows, self._other_paths(names)), None)) is None:
                return False
            # A keep of "all that is not under X" says yes to every path that it does not know.
            if self._knows(strange_spelling(self._root).joinpath(*names)):
                return (
                    "kept; have keep= call path.resolve() and compare with resolved paths. It "
                    f"says no to {str(path)!r} and yes to {str(other)!r}, the same file"
                )
        except TooManyPathsError as error:
            return f"kept, since keep= cannot be asked about each of its paths: {error}"
        except Exception as error:
            return f"kept, since keep= raised {error!r:.100}"
        self._result.kept_as = str(other)
        return True

    @cached_property
    def _spellings(self) -> dict[Names, list[Path]]:
        found = spellings(self._root)
        found[()] += [top.joinpath(*way) for way in self._aliases.links_to(()) for top in found[()]]
        return found

    def _other_paths(self, names: Names) -> Iterator[Path]:
        paths = (
            (start, inside[depth:])
            for inside in chain([names], self._aliases.of(names))
            for depth in range(len(inside) + 1)
            for start in self._spellings.get(inside[:depth], ())
        )
        next(paths)  # the first spelling is the given one
        return (start.joinpath(*rest) for start, rest in paths)

    def _knows(self, path: Path) -> bool:
        try:
            return bool(check_ran(self._keep(path))) and not _is_too_long(path)
        except (ValueError, LookupError):  # as from relative_to(), or a dict of paths
            return False
        except OSError:
            if _is_too_long(path):
                return False
            raise


def _is_too_long(path: Path) -> bool:
    """In links or in characters. No site can know a file by a path that it cannot open."""
    try:
        path.stat()
    except OSError as error:
        return error.errno in (errno.ELOOP, errno.ENAMETOOLONG)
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
