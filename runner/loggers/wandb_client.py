"""Starts, ends and asks about W&B runs, with every wait bounded and never a prompt."""

import hashlib
import os
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from threading import Thread
from typing import Any, TypeVar
from unittest.mock import patch

from msgspec.structs import asdict

from runner.config.secrets import redact
from runner.errors import RunError, UserError
from runner.loggers.wandb_identity import config_for
from runner.status import Status
from runner.storage.records import Best, WandbRun

T = TypeVar("T")

_PROBE_SECONDS = 3
_LONGEST = {"name": 128, "group": 128, "job_type": 64}  # The service refuses more characters.
# The client itself asks this before it resumes a run.
_LINES_QUERY = """query RunResumeStatus($project: String, $entity: String, $name: String!) {
  model(name: $project, entityName: $entity) { bucket(name: $name, missingOk: true) { historyLineCount } }
}"""


class Patience:
    """Counts down the seconds that may still be spent waiting for the server."""

    def __init__(self, seconds: float) -> None:
        self.left = seconds

    def wait(self, work: Callable[[], T], most: float) -> T:
        """Abandons the work and raises TimeoutError when time is up. The client overruns its own limits by 10 s."""
        result: Future[T] = Future()

        def attempt() -> None:
            try:
                result.set_result(work())
            except Exception as error:
                result.set_exception(error)

        with self.spending():
            Thread(target=attempt, daemon=True).start()
            return result.result(max(0.1, min(most, self.left)))

    @contextmanager
    def spending(self) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self.left -= time.monotonic() - start


def client_settings() -> Any:
    # The client would send its own crash reports to a third party, also from an offline run.
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    return wandb.setup(wandb.Settings(silent=True)).settings


def logged_in() -> bool:
    import wandb

    if wandb.run is not None:  # During a run of the user's own, login() always says no.
        return bool(client_settings().api_key) or not (wandb.run.offline or wandb.run.disabled)
    try:
        return bool(wandb.login(prompt=False, verify=False))
    except (wandb.errors.Error, ValueError):  # The key is malformed.
        return False


def reachable() -> bool:
    """Asks the server directly, because W&B's own client would retry a dead one for minutes."""
    settings = client_settings()
    own = {"http": settings.http_proxy, "https": settings.https_proxy}
    proxies = urllib.request.getproxies() | (settings.x_proxies or {}) | {k: v for k, v in own.items() if v}
    request = urllib.request.Request(
        f"{settings.base_url}/graphql", b'{"query": "{__typename}"}', {"Content-Type": "application/json"}
    )
    try:
        urllib.request.build_opener(urllib.request.ProxyHandler(proxies)).open(request, timeout=_PROBE_SECONDS).close()
    except urllib.error.HTTPError as error:
        return error.code < 500
    except OSError as error:
        # A certificate that Python does not know still proves that the server answers.
        return "CERTIFICATE" in str(error)
    return True


def forbidding_variable() -> str | None:
    mode = os.environ.get("WANDB_MODE")
    return f"WANDB_MODE={mode}" if mode in ("offline", "dryrun", "disabled") else None


def require_server() -> None:
    if forbidding := forbidding_variable():
        raise UserError(f"{forbidding} forbids uploads. Unset it for this command.")
    if not reachable():
        raise RunError(f"W&B does not answer at {client_settings().base_url}. Nothing was changed; try again later.")
    if not logged_in():
        raise UserError("You are not logged in to W&B. Run `wandb login`, or set WANDB_API_KEY.")


def lines_on_server(identity: WandbRun, patience: Patience, seconds: float) -> int | None:
    """Returns the lines of history that the server holds for the run, or None if it has no such run."""
    import wandb

    def ask() -> Any:
        names = {"project": identity.project, "entity": identity.entity, "name": identity.id}
        return wandb.Api(timeout=max(1, round(seconds)))._service_api.execute_graphql(_LINES_QUERY, variables=names)

    bucket = (patience.wait(ask, seconds)["model"] or {}).get("bucket")
    return None if bucket is None else bucket["historyLineCount"] or 0


def start(
    folder: Path, identity: WandbRun, config: Mapping[str, Any], mode: str, seconds: float, finish_seconds: float
) -> Any:
    """Returns the client's run. `seconds` limits its start, and `finish_seconds` its end."""
    import wandb

    # Saved values are redacted again, because only the client knows the key of its login.
    labels, config = redact([asdict(identity), config_for(identity, config)], known=[client_settings().api_key])
    settings = wandb.Settings(
        silent=True,
        console="off",
        init_timeout=seconds,
        finish_timeout=finish_seconds,
        finish_timeout_raises=True,
        sweep_id=identity.sweep,
        sagemaker_disable=True,  # It would choose another id at each start.
        # W&B's metadata holds the raw command line and git remote, which can carry credentials.
        x_disable_meta=True,
        x_save_requirements=False,
        host="",
        program="runner",  # It would send the path of the user's script.
        save_code=False,
        disable_git=True,
        disable_code=True,
        disable_job_creation=True,
    )
    # Under an agent the client would give every run the agent's id and project, whatever it is told.
    with patch.multiple(client_settings(), sweep_id=None, sweep_param_path=None, launch=False):
        run = wandb.init(
            dir=folder,
            config=dict(config),
            mode=mode,  # type: ignore[arg-type]
            resume="allow" if mode == "online" else None,
            reinit="create_new",
            settings=settings,
            **{key: labels[key] or None for key in ("id", "project", "entity", "tags", "notes")},
            **{key: _shortened(labels[key], most) for key, most in _LONGEST.items()},  # type: ignore[arg-type]
        )
    if run.resumed:  # The server's config would otherwise win over a changed setting.
        run.config.update(dict(config), allow_val_change=True)
    # W&B's own step only counts rows. Charts use ours, which survives a resume.
    run.define_metric("step")
    run.define_metric("*", step_metric="step")
    return run


def _shortened(name: str | None, most: int) -> str | None:
    """Ends a name that is too long with a hash, so that names that differ only at their ends stay different."""
    if not name or len(name) <= most:
        return name or None
    return f"{name[: most - 9]}-{hashlib.sha256(name.encode(errors='backslashreplace')).hexdigest()[:8]}"


def upload_model(run: Any, file: Path, best: Best, seconds: float) -> None:
    """Returns once the server has the file."""
    import wandb

    metadata = {"step": best.step, "metric": best.metric, "value": best.value}
    artifact = wandb.Artifact(f"model-{run.id}", "model", metadata=metadata)
    artifact.add_file(str(file), "best.pt", skip_cache=True, policy="immutable")
    run.log_artifact(artifact, aliases=["best"]).wait(max(1, int(seconds)))


def finish(run: Any, status: str, best: Best | None) -> None:
    """Raises TimeoutError if not all was handed over. That it returns does not mean that the server took it."""
    scores = {"step": best.step} | best.metrics if best else {}
    run.summary.update({"status": str(status)} | {f"best/{name}": value for name, value in scores.items()})
    run.finish(exit_code=int(status in (Status.DIVERGED, Status.FAILED)))
