"""Makes Hydra's callbacks behave as they do in any Hydra program."""

import copy

from hydra.core.utils import JobReturn, JobStatus
from omegaconf import DictConfig

from runner.config import targets
from runner.config.hydra_internals import Callbacks, result_of
from runner.errors import RunError
from runner.jobs.job import Outcome


class JobCallbacks(Callbacks):
    def __init__(self, composed: DictConfig) -> None:
        for name, node in (composed.hydra.get("callbacks") or {}).items():
            targets.locate(node, f"hydra.callbacks.{name}")
        super().__init__(composed)

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **more: object) -> None:
        super().on_job_end(config, _as_raised(job_return), **more)

    def on_run_end(self, config: DictConfig, **more: object) -> None:
        job_return = more["job_return"]
        assert isinstance(job_return, JobReturn)
        super().on_run_end(config, **more | {"job_return": _as_raised(job_return)})


def _as_raised(job: JobReturn) -> JobReturn:
    """A job returns its failure, so that a sweep can go on. To a callback it has failed all the same."""
    outcome = result_of(job)
    if isinstance(outcome, Outcome) and outcome.exit_code:
        job = copy.copy(job)
        job.status, job.return_value = JobStatus.FAILED, RunError(outcome.summary.error or outcome.status)
    return job
