import sys

import pytest

import scanfuse as sf


@pytest.fixture
def uninstalled(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield
    for name in sf.compat.modules.MODULES:
        sys.modules.pop(name, None)


@pytest.fixture
def installed(uninstalled):
    sf.compat.install()
