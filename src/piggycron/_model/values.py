"""Arguments and results as text: JSON, plus a list of where the dates, UUIDs and Decimals are.

The list stands beside the data and not in it, so no plain value can be mistaken for one of them.
"""

from __future__ import annotations

import json
import math
from datetime import date, datetime
from typing import Any

LARGEST = 1_000_000
DEEPEST = 200

_TYPED = "typed "
_PLAIN = frozenset({str, int, bool, type(None)})
_dump = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

_Path = tuple[str | int, ...]


def encode(what: str, value: object) -> str:
    """Raises TypeError or ValueError, naming the part of `what` that cannot be stored."""
    if value is None:
        return "null"
    if type(value) is dict and all(type(k) is str and type(value[k]) in _PLAIN for k in value):
        text = _dump(value)
    else:
        walk = _Walk(what)
        plain = walk.simplify(value, ())
        text = _TYPED + _dump([plain, walk.typed]) if walk.typed else _dump(plain)
    if len(text) > LARGEST:
        raise _too_large(what)
    return text


def decode(text: str) -> Any:
    if not text.startswith(_TYPED):
        return json.loads(text)
    whole = json.loads(text.removeprefix(_TYPED))
    for path, kind in whole[1]:
        parent, place = whole, 0
        for step in path:
            parent, place = parent[place], step
        parent[place] = _revive(kind, parent[place])
    return whole[0]


def preview(text: str, limit: int = 300) -> str:
    """The start of an encoded value, for people to read."""
    if text.startswith(_TYPED) or "\\u" in text[:limit]:
        text = json.dumps(decode(text), ensure_ascii=False, default=str, separators=(",", ":"))
    return text if len(text) <= limit else f"{text[:limit]}..."


def _too_large(what: str) -> ValueError:
    return ValueError(
        f"{what} must fit in {LARGEST:,} bytes of JSON, in which a character outside ASCII takes "
        "6 and an emoji 12; keep the data elsewhere and pass its id or path"
    )


class _Walk:
    def __init__(self, what: str) -> None:
        self.typed: list[tuple[_Path, str]] = []
        self._what = what
        self._size = 0

    def simplify(self, value: object, path: _Path) -> object:
        self._size += len(value) if isinstance(value, str) and value else 1
        if self._size > LARGEST:
            raise _too_large(self._what)
        if value is None or isinstance(value, str | int):
            return value
        if isinstance(value, float) and math.isfinite(value):
            return value
        if not isinstance(value, dict | list | tuple):
            return self._spell(value, path)
        if len(path) >= DEEPEST:
            raise ValueError(f"{self._name(path[:1])} is nested more than {DEEPEST} deep")
        if not isinstance(value, dict):
            return [self.simplify(item, (*path, at)) for at, item in enumerate(value)]
        if odd := [key for key in value if not isinstance(key, str)]:
            raise TypeError(
                f"{self._name(path)} must be JSON: the key {odd[0]!r:.80} would come back as "
                "text; use str()"
            )
        return {key: self.simplify(item, (*path, key)) for key, item in value.items()}

    def _spell(self, value: object, path: _Path) -> object:
        from decimal import Decimal
        from uuid import UUID

        if isinstance(value, datetime):
            self.typed.append((path, "datetime"))
            return [value.isoformat(), getattr(value.tzinfo, "key", None), value.fold]
        for kind in (date, UUID, Decimal):
            if isinstance(value, kind):
                self.typed.append((path, kind.__name__))
                return str(value)
        found = repr(value) if isinstance(value, float) else type(value).__name__
        raise TypeError(
            f"{self._name(path)} must be JSON, or a datetime, date, UUID or Decimal, not {found}"
        )

    def _name(self, path: _Path) -> str:
        return self._what + "".join(f"[{step!r:.80}]" for step in path[:6])


def _revive(kind: str, spelt: Any) -> object:
    from decimal import Decimal
    from uuid import UUID
    from zoneinfo import ZoneInfo

    if kind != "datetime":
        readers: dict[str, Any] = {"date": date.fromisoformat, "UUID": UUID, "Decimal": Decimal}
        return readers[kind](spelt)
    text, zone, fold = spelt
    moment = datetime.fromisoformat(text).replace(fold=fold)
    return moment.replace(tzinfo=ZoneInfo(zone)) if zone else moment
