import pytest

from support.sweeps import skip_report


@pytest.fixture(autouse=True)
def _report_only_on_request(request, monkeypatch):
    if "with_report" not in request.fixturenames:
        skip_report(monkeypatch.setattr)


@pytest.fixture
def with_report():
    """Lets the test's sweeps draw report.html."""
