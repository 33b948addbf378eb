"""Two plain WSGI apps: a page for people, and a URL for uptime monitors."""

from ._health import HealthApp
from ._page import AdminApp

__all__ = ["AdminApp", "HealthApp"]
