import pytest


@pytest.fixture(autouse=True)
def _no_report(monkeypatch):
    """Drawing a sweep's report takes longer than its tiny jobs, and tests/reports covers it."""
    monkeypatch.setattr("runner.reports.report.write_report", lambda *_: False)
