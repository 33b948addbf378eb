"""Async tasks: running one on an event loop, and telling its asyncio tasks from the app's."""
