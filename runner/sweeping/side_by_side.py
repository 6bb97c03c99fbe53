"""Small jobs cannot keep many threads busy, so a deciding sweep runs them on one thread each, several at once."""

from hydra.types import RunMode

from runner.config.compose import overrides_in
from runner.config.overrides import key_of
from runner.config.schema import Config
from runner.config.trust import foreign_code
from runner.machine import available_cores, free_mb
from runner.sweeping.plan import Plan

_MB_A_JOB = 1500  # torch, W&B's process and the data


def suits(plan: Plan) -> bool:
    """Returns whether each job gets one thread. The cores play no part, so results do not depend on their number."""
    hydra = plan.config.hydra
    typed = map(key_of, overrides_in(plan.config, "hydra"))
    return (
        plan.sections.decide is not None
        and hydra.launcher._target_.endswith("BasicLauncher")
        and "hydra/launcher" not in typed
        and not hydra.callbacks
        and all(_is_small(point.config) for point in plan.samples)
        and all(map(_is_the_cpu, {point.config.trainer.device for point in plan.samples}))
    )


def spread_over_cores(plan: Plan, most_runs: int) -> int:
    """Gives the plan the launcher for it, and returns how many jobs run at once."""
    count = max(1, min(available_cores(), most_runs, int(free_mb() / _MB_A_JOB)))
    if count > 1:
        pooled = plan.composer.compose(["hydra/launcher=joblib", f"hydra.launcher.n_jobs={count}"], RunMode.MULTIRUN)
        plan.config.hydra.launcher = pooled.hydra.launcher
    return count


def _is_small(config: Config) -> bool:
    return (
        config.entries.model.is_small
        and config.entries.data.is_small
        and (config.trainer.threads, config.trainer.processes) == (None, 1)
        and not any(foreign_code(config.settings))  # Another process could not import a notebook's classes.
    )


def _is_the_cpu(device: str) -> bool:
    from runner.training.hardware import default_device

    return (default_device() if device == "auto" else device) == "cpu"
