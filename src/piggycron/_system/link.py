"""A conversation between two of our processes, in which they take turns."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from typing import Any

from . import pipes


class Link(ABC):
    """Each method raises OSError if the other process is gone."""

    def __init__(self, reading: int, writing: int) -> None:
        self.reading, self._writing = reading, writing

    def send(self, message: object) -> None:
        pipes.write(self._writing, f"{json.dumps(message)}\n".encode())

    def receive(self) -> Any:
        data = bytearray()
        while not data.endswith(b"\n"):
            if not (chunk := pipes.read(self.reading)):
                raise BrokenPipeError
            data += chunk
        return json.loads(data)

    @abstractmethod
    def send_descriptor(self, descriptor: int) -> None:
        """Give the other process a copy."""

    @abstractmethod
    def receive_descriptor(self) -> int: ...
