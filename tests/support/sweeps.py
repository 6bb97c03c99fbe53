"""Ways to run sweeps and to read what they left."""

import json
from pathlib import Path

from hydra.types import RunMode

from runner.config.compose import Composer
from runner.config.overrides import prepare
from runner.sweeping.plan import Plan
from runner.sweeping.strategies import choose_strategy
from support import TINY, SavedRun, cli

SWEEP = Path("outputs/sweep")
SHORT = (*TINY, "trainer.epochs=1", "trainer.steps_per_epoch=2", "data.eval_subset=50")


def planned(arguments, *config_dirs):
    """Returns the strategy of a sweep, which holds its plan. Nothing is trained."""
    composer = Composer(config_dirs)
    return choose_strategy(Plan(composer, composer.compose(prepare(arguments.split(), True), RunMode.MULTIRUN)))


def jobs(folder=SWEEP):
    return {path.parent.name: SavedRun(path.parent) for path in sorted(Path(folder).glob("*/summary.json"))}


def statuses():
    return [job.summary["status"] for job in jobs().values()]


def manifest(folder=SWEEP):
    return json.loads(Path(folder, "sweep.json").read_text())


def verdict(folder=SWEEP):
    return cli("compare", folder, "--json").json


def seeds_by_arm(folder=SWEEP):
    return {arm["label"]: arm["n"] for arm in verdict(folder)["arms"]}


def trained_by(*arguments, code=0):
    """Runs the command, and returns the names of the jobs in which it took a step."""

    def histories():
        files = (file for file in Path().glob("**/metrics.jsonl") if ".old-" not in str(file))
        return {(file, file.stat().st_mtime_ns) for file in files}

    before = histories()
    cli(*arguments, code=code)
    return {file.parent.name for file, _ in histories() - before}
