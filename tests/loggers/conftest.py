import pytest

from support.sweeps import skip_report


@pytest.fixture(autouse=True)
def _no_report(monkeypatch):
    skip_report(monkeypatch.setattr)
