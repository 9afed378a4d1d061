"""A pytest plugin with the fixture that Numba's tests expect from their repository."""

# mypy: disable-error-code="import-not-found, untyped-decorator"

from typing import Any

import pytest

pytest_plugins = ["frameworks.numba_loader"]


@pytest.fixture(scope="class")
def initialize_from_pytest_config(request: Any) -> None:
    request.cls._dump_failed_filechecks = False
