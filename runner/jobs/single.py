"""Composes one run from overrides and trains it."""

import copy
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import run_job as hydra_run_job
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig

from runner.config.changes import data_place, identity
from runner.config.compose import Composer, chosen_options, name_output, overrides_in, resolve
from runner.config.hydra_internals import result_of
from runner.config.overrides import key_of
from runner.config.released import validate_as_made
from runner.config.saved import foreign_code
from runner.config.validate import validate
from runner.errors import UserError, nearest
from runner.jobs import slurm
from runner.jobs.callbacks import JobCallbacks
from runner.jobs.job import Job, Outcome, is_rank
from runner.jobs.start import run_job
from runner.status import Status
from runner.storage.directory import RunDirectory
from runner.storage.occupancy import occupant, require_room
from runner.terminal import command, say, shell_path
from runner.training.display import show_result


def with_data_chosen(composer: Composer, config: DictConfig, mode: RunMode) -> DictConfig:
    """`data.root` with no recipe would leave the default digits in place, so what lies there chooses the data."""
    typed = overrides_in(config)
    roots = [line for line in typed if key_of(line) == "data.root"]
    if not roots or chosen_options(config).get("data") != "digits" or "data" in map(key_of, typed):
        return config
    first = OverridesParser.create().parse_overrides(roots[-1:])[0]
    value = next(iter(first.sweep_iterator())) if first.is_choice_sweep() else first.value()
    if value is None:
        return config
    root = Path(str(value if first.is_choice_sweep() else config.data.root)).expanduser()
    # Some stored runs and sweeps trained on the digits whatever data.root said, and must continue.
    folder = name_output(copy.deepcopy(config), "run" if mode == RunMode.RUN else "sweep")
    saved = [*folder.glob("config.yaml"), *folder.glob("*/config.yaml")] if occupant(folder) else []
    targets = [RunDirectory(file.parent).settings()["data"]["_target_"] for file in saved[:1]]
    if config.data._target_ in targets:
        return config
    if not root.exists():
        siblings = [str(one) for one in root.parent.iterdir()] if root.parent.is_dir() else []
        raise UserError(f"data.root={root} does not exist.{nearest(str(root), siblings)}")
    from runner.formats.recognition import formats_at, opened

    kinds = {entry.labels: entry.format for entry in formats_at(opened(root))}
    if len(kinds) > 1:
        raise UserError(
            f"{root} holds both {kinds['class']} and {kinds['objects']}. Add experiment=probe to classify its images, "
            "or experiment=detect to find its objects."
        )
    option = "coco" if "objects" in kinds else "image_folder"
    return composer.compose([*overrides_in(config, "hydra"), f"data={option}", *typed], mode)


def make_job(composer: Composer, config: DictConfig, arguments: Sequence[str]) -> Job:
    directory = name_output(config, "run")
    raw = composer.without_helpers(config, resolve(config, directory))
    typed, run = {key_of(line) for line in overrides_in(config)}, RunDirectory(directory)
    checked, warnings = validate(raw, typed)
    require_room(directory, "run", checked.restart)
    if run.holds_run() and not checked.restart:
        checked, warnings = validate_as_made(raw, typed, run.meta().get("new_defaults", ()), run.settings())
    return Job(
        checked,
        directory,
        chosen_options(config),
        list(arguments),
        warnings,
        config_dirs=list(map(str, composer.config_dirs)),
    )


def train_composed(composer: Composer, config: DictConfig, arguments: Sequence[str]) -> Outcome:
    with slurm.tasks_as_ranks(lambda: _work(config, arguments)):
        job = make_job(composer, config, arguments)
        if is_rank():  # Hydra would make a folder for each rank's own timestamp
            return show_outcome(run_job(job))
    # Through Hydra, so that its callbacks, env_set and chdir work as in any Hydra program.
    callbacks = JobCallbacks(config)
    callbacks.on_run_start(config=config, config_name=composer.config_name)
    context = HydraContext(composer.hydra.config_loader, callbacks)
    try:
        with suppress(FileExistsError, NotADirectoryError):
            job.directory.mkdir(parents=True, exist_ok=True)
        if not job.directory.is_dir():
            return run_job(job)  # which refuses, and says why
        result = hydra_run_job(partial(run_job, job), config, "hydra.run.dir", None, context, configure_logging=False)
    finally:
        with suppress(OSError):
            job.directory.rmdir()  # only if set-up failed and left it empty
    callbacks.on_run_end(config=config, config_name=composer.config_name, job_return=result)
    if isinstance(outcome := result_of(result), BaseException):
        raise outcome
    return show_outcome(outcome)


def _work(config: DictConfig, arguments: Sequence[str]) -> object:
    """Equal in the tasks that train one run, although each makes up its own name."""
    named = copy.deepcopy(config)
    named.name = "run"
    settings = resolve(named, Path("run"))
    return [list(arguments), identity(settings), data_place(settings)]


def _resume_command(run: RunDirectory) -> str:
    settings, ranks = run.settings(), run.meta()["ranks"]
    under_torchrun = [f"trainer.processes={ranks}"] if ranks != settings["trainer"]["processes"] else []
    return command("resume", run.path, *under_torchrun, *(["--trust"] if any(foreign_code(settings)) else []))


def show_outcome(outcome: Outcome) -> Outcome:
    if os.environ.get("RANK", "0") != "0":
        return outcome
    summary, place = outcome.summary, shell_path(outcome.directory)
    if not outcome.trained:
        say(
            f"This run has {outcome.status} already, so nothing was trained. restart=true sets it aside and starts "
            "over."
        )
        if summary.get("error"):
            say(summary["error"])
    show_result(summary)
    say(f"{outcome.status.capitalize()} at step {summary['step']}: {place}")
    if outcome.status in (Status.PAUSED, Status.INTERRUPTED):
        say(f"To continue: {_resume_command(RunDirectory(outcome.directory))}")
    return outcome
