"""Rebuilds a run's small files, which a power cut, a full disk or a broken copy can leave empty or short."""

from pathlib import Path

from runner.clock import pass_length_of
from runner.config.schema import Config
from runner.config.tree import Settings
from runner.metrics import Metrics
from runner.status import Status
from runner.storage.records import Checkpoint, Meta, Summary
from runner.storage.upgrade import REVISION


def settings(run: Path) -> Settings | None:
    checkpoint = _checkpoint(run)
    return checkpoint.config if checkpoint else None


def meta(run: Path) -> Meta:
    """The command, the versions and the W&B id are lost."""
    if checkpoint := _checkpoint(run):
        return Meta(rebuilt=True, defaults_revision=checkpoint.defaults_revision, data=checkpoint.data)
    return Meta(rebuilt=True, defaults_revision=REVISION)


def summary(run: Path, settings: Settings, rows: list[Metrics]) -> Summary:
    """The status is `running` unless the files show that the run had ended. Resuming it then loses nothing."""
    checkpoint = _checkpoint(run)
    if not checkpoint or not checkpoint.progress:
        return Summary(step=checkpoint.step if checkpoint else 0)
    progress, config = checkpoint.progress, Config.of(settings)
    batch, patience = config.data.batch_size, config.monitor.patience
    tested = {name: value for row in rows[-1:] for name, value in row.items() if name.startswith("test/")}
    progress.latest |= tested
    done = False
    if progress.latest.get("epoch"):  # The last step is always logged.
        done = progress.closed_step >= config.trainer.clock(pass_length_of(progress.latest, batch), batch).total_steps
    done = done or (patience is not None and progress.evaluations_since_best >= patience)
    finished = done and progress.best and (tested or "test" not in checkpoint.data.images)
    return progress.summary(Status.FINISHED if finished else Status.RUNNING)


def lost_rows(rows: list[Metrics], summary: Summary) -> list[Metrics]:
    """Returns what the summary knows of the steps past the history's end. It is never written ahead of the history."""
    end, latest, best = rows[-1]["step"] if rows else 0, summary.metrics, summary.best
    if latest.get("step", 0) <= end or summary.status == Status.FAILED:  # It may have failed to write that very row.
        return []
    # The summary holds each metric's last value, and only a finished run's last row is sure to have had them all.
    occasional = () if summary.status == Status.FINISHED else ("val", "train/epoch_loss")
    lost = {latest["step"]: {name: value for name, value in latest.items() if not name.startswith(occasional)}}
    if best and end < best.step <= latest["step"]:
        lost[best.step] = {"step": best.step} | lost.get(best.step, {}) | best.metrics
    return [lost[step] for step in sorted(lost)]


def _checkpoint(run: Path) -> Checkpoint | None:
    from runner.storage.checkpoints import Checkpoints  # Only a damaged run needs torch.

    return Checkpoints(run).any_good()
