"""What `exclude` keeps by a path through symlinks: with `current -> v2`, excluding it keeps v2.

Links can give a file endless paths. But all that matters of a path is how far it has got in each
glob, and so each folder has just one set of such places, for all of its paths together.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain

from ._aliases import Aliases, Names
from ._globs import MATCHED, Matcher, Places, step
from ._table import Table


class LinkedExcludes:
    def __init__(self, excluded: Matcher, aliases: Aliases) -> None:
        self._excluded, self._aliases = excluded, aliases
        self._settled = Table("I")
        """By the hash of a folder's names, where its places are in the list of all such sets."""
        self._sets: list[Places] = []
        self._numbers: dict[Places, int] = {}

    def cover(self, names: Names) -> bool:
        """Whether a glob matches any path of this file or folder, or of a folder above it."""
        if not self._aliases:
            return False
        places = (_below(self._places_of(way[:-1]), way[-1]) for way in self._ways_to(names))
        return any(MATCHED in reached for reached in places)

    def _places_of(self, folder: Names) -> Places:
        if hash(folder) not in self._settled:
            self._settle(folder)
        return self._recall(folder)

    def _settle(self, last: Names) -> None:
        """Along with every folder from which a path leads to it."""
        onward: dict[Names, list[tuple[str, Names]]] = defaultdict(list)
        unsettled = [last]
        places = {last: self._recall(last)}
        while unsettled:
            for way in self._ways_to(folder := unsettled.pop()):
                onward[above := way[:-1]].append((way[-1], folder))
                if above not in places:
                    places[above] = self._recall(above)
                    unsettled += [] if hash(above) in self._settled else [above]
        changed = [folder for folder in places if places[folder]]
        while changed:
            for name, folder in onward[above := changed.pop()]:
                reached = _below(places[above], name)
                if not folder:  # or a link to the top, in any excluded folder, would keep all
                    reached -= {MATCHED}
                if not reached <= places[folder]:
                    places[folder] |= reached
                    changed.append(folder)
        for folder, found in places.items():
            self._remember(folder, found)

    def _ways_to(self, names: Names) -> Iterator[Names]:
        """The entries that lead there: its own, and the links to it."""
        return chain([names] if names else [], self._aliases.links_to(names))

    def _recall(self, folder: Names) -> Places:
        """Its places, or those that it starts with if it is not settled."""
        if row := self._settled.get(hash(folder)):
            return self._sets[int(row[0])]
        return frozenset() if folder else self._excluded.start

    def _remember(self, folder: Names, places: Places) -> None:
        if places not in self._numbers:
            self._numbers[places] = len(self._sets)
            self._sets.append(places)
        self._settled.put(hash(folder), self._numbers[places])


def _below(places: Places, name: str) -> Places:
    """All that lies in an excluded folder is excluded."""
    return step(places, name) | (places & {MATCHED})
