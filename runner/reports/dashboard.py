"""Saves a W&B workspace that compares a sweep's arms."""

import logging
import re
import unicodedata
from collections import Counter
from pathlib import Path
from typing import Any

from runner import extras
from runner.config.secrets import redact
from runner.errors import RunError, UserError
from runner.loggers import wandb_client
from runner.reports.cautions import cautions_of
from runner.reports.claim import verdict_of
from runner.reports.columns import varying_keys
from runner.reports.comparison import compare_runs
from runner.reports.overview import overview_of
from runner.reports.printout import MOST_ARMS
from runner.reports.runs import RunResult, load_runs
from runner.reports.tables import tables_of
from runner.terminal import command
from runner.text import printable

log = logging.getLogger(__name__)


def save_dashboard(folder: Path) -> str:
    """Saves a workspace for the sweep on W&B, and returns its URL."""
    extras.ensure("wandb_workspaces", "dashboard", "`dashboard`")
    every = load_runs([folder])
    runs = [run for run in every if run.settings]
    uploaded = [run.meta.wandb for run in runs if run.meta.wandb and run.meta.wandb.uploaded]
    if not uploaded:
        raise UserError(f"No run of {folder} is on W&B yet. Upload them first: {command('sync', folder)}")
    if len(uploaded) < len(runs):
        log.warning(f"{len(runs) - len(uploaded)} run(s) are not on W&B yet. To upload them: {command('sync', folder)}")
    wandb_client.require_server()
    (entity, project), _ = Counter((copy.entity, copy.project) for copy in uploaded).most_common(1)[0]
    workspace = build_workspace(redact(folder.name), entity, project, runs, redact(_verdict(every)))
    try:
        return workspace.save().url
    except Exception as error:
        raise RunError(f"W&B did not save the workspace: {error}") from error


def _verdict(runs: list[RunResult]) -> str:
    """Returns the verdict, the main tables and the warnings as Markdown, escaped so that arms' names stay text."""
    try:
        comparison = compare_runs(runs)
    except UserError as error:
        return _escaped(str(error))
    lines = [f"**{_escaped(verdict_of(comparison))}**"]
    for table in overview_of(comparison, MOST_ARMS) or tables_of(comparison.blocks[0], MOST_ARMS)[:1]:
        head, *body = (f"| {' | '.join(map(_escaped, row))} |" for row in [table.header, *table.texts])
        lines += ["", _escaped(table.title), "", head, "|---" * len(table.header) + "|", *body]
    return "\n".join([*lines, "", *(f"- {_escaped(warning)}" for warning in cautions_of(comparison))])


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|#!$~&]", r"\\\g<0>", printable(text).replace("\n", " "))


def build_workspace(name: str, entity: Any, project: str, runs: list[RunResult], verdict: str) -> Any:
    import wandb_workspaces.reports.v2 as panels
    import wandb_workspaces.workspaces as spaces

    metric = next((run.settings["monitor.metric"] for run in runs if run.settings.get("monitor.metric")), "val/best")
    lrs = sorted({key for run in runs for key in run.summary.metrics if key.startswith("lr/")})
    # Tuning trials would be averaged into their arm's curves, so they are left out once there are finals.
    shown = [run for run in runs if not run.is_trial] or runs
    ids = [run.meta.wandb.id for run in shown if run.meta.wandb]

    def curves(*metrics: str, log_y: bool = False) -> list[Any]:
        grouped: Any = {"groupby": panels.Config("arm"), "groupby_aggfunc": "mean", "groupby_rangefunc": "minmax"}
        return [panels.LinePlot(title=one, x="step", y=[one], log_y=log_y, **grouped) for one in metrics]

    axes: list[Any] = [
        panels.Config("arm"),
        *(panels.Config(key) for key in varying_keys(shown)[:8]),
        panels.SummaryMetric("val/best"),
    ]
    comparers = [
        panels.ParallelCoordinatesPlot(columns=[panels.ParallelCoordinatesPlotColumn(metric=axis) for axis in axes]),
        panels.RunComparer(diff_only="split"),
    ]
    sections: dict[str, Any] = {
        "Verdict": [panels.MarkdownPanel(markdown=verdict)],
        "Scores": curves(metric, "train/loss"),
        "Stability": curves("train/grad_norm", "train/loss_scale", log_y=True)
        + curves("train/skipped_steps", *lrs[:3]),
        "Arms": comparers,
    }
    return spaces.Workspace(
        # wandb_workspaces takes every symbol in a name for an emoji, even a plus sign, and refuses it.
        name="".join(" " if unicodedata.category(char)[0] in "SC" else char for char in f"Sweep {name}"),
        entity=entity,
        project=project,
        sections=[spaces.Section(name=title, panels=content, is_open=True) for title, content in sections.items()],
        settings=spaces.WorkspaceSettings(x_axis="step"),
        runset_settings=spaces.RunsetSettings(filters=[spaces.Metric("ID").isin(ids)], groupby=[spaces.Config("arm")]),
    )
