"""A folder in which stored jobs find their input."""

from pathlib import Path

import pytest

from support import released
from support.jobs import need


@pytest.fixture
def out(tmp_path, monkeypatch):
    need(Path(released.HERE).exists(), "Linux's /proc")
    released.copy_input(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "out"
