"""Makes a site's tests harmless: nothing starts by itself, and each test has a scratch store."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import pytest

from ._system.testruns import test_run


# The earliest hook, since pytest-django and conftest files import the site in it.
@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: Any) -> None:
    def leave() -> None:
        test_run.pytest_sessions -= 1
        test_run.begin_test(None)

    test_run.pytest_sessions += 1
    early_config.add_cleanup(leave)


def pytest_configure(config: Any) -> None:
    test_run.pytest_basetemp = config.getoption("basetemp", None)


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_protocol(item: object) -> Iterator[None]:
    test_run.begin_test(item)
    yield
