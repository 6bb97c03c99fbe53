import pytest

from runner.training import loop


@pytest.fixture
def steps(monkeypatch):
    """Notes the number of each step that is taken in this process."""
    taken, take_step = [], loop.take_step

    def noting(state, *arguments):
        taken.append(state.progress.step + 1)
        return take_step(state, *arguments)

    monkeypatch.setattr(loop, "take_step", noting)
    return taken
