"""A database URL, taken apart so that its password is never shown."""

from __future__ import annotations

import re
from urllib.parse import unquote

_ENGINES = {
    "postgresql": "postgresql",
    "postgres": "postgresql",
    "mysql": "mysql",
    "mariadb": "mysql",
}
# The password runs to the last "@", so one that was pasted in unescaped still works.
_SHAPE = re.compile(
    r"(?P<scheme>\w+)(?:\+\w+)?://(?:(?P<user>[^:/?]*)(?::(?P<password>.*))?@)?"
    r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<host>[^:/?]*))(?::(?P<port>\d{1,5}))?"
    r"/(?P<database>[^/?]+)(?:\?(?P<query>.*))?",
    re.DOTALL,
)


class DatabaseURL:
    def __init__(self, url: str) -> None:
        parts = _SHAPE.fullmatch(url.strip()) if len(url) < 4000 else None
        if not parts or parts["scheme"].lower() not in _ENGINES:
            raise ValueError(
                "store must be a folder, or a URL like postgresql://user:password@host:port/"
                "database or mysql://user:password@host:port/database"
            )
        self.engine = _ENGINES[parts["scheme"].lower()]
        pairs = (pair.partition("=") for pair in (parts["query"] or "").split("&") if pair)
        self.options = {unquote(key): unquote(value) for key, _, value in pairs}
        self.user = unquote(parts["user"] or "") or self.options.pop("user", "") or None
        self.password = self.options.pop("password", "") or unquote(parts["password"] or "")
        self.host = unquote(parts["ipv6"] or parts["host"]) or None
        self.port = int(parts["port"]) if parts["port"] else None
        self.database = unquote(parts["database"])
        self.prefix = self.options.pop("prefix", "piggycron_")
        if not re.fullmatch(r"[a-z_][a-z0-9_]{0,29}", self.prefix):
            raise ValueError(
                f"the store's prefix={self.prefix!r} must be 1 to 30 lower-case letters, "
                "digits and underscores, and not start with a digit"
            )

    def __repr__(self) -> str:
        port = f":{self.port}" if self.port else ""
        prefix = "" if self.prefix == "piggycron_" else f"?prefix={self.prefix}"
        return f"{self.engine}://{self.host or ''}{port}/{self.database}{prefix}"

    def scrub(self, text: str) -> str:
        return text.replace(self.password, "***") if self.password else text
