"""Starts, ends and asks about W&B runs, with every wait bounded and never a prompt."""

import hashlib
import json
import os
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from threading import Thread
from typing import Any, TypeVar
from unittest.mock import patch

from msgspec.structs import asdict

from runner.config.secrets import redact
from runner.errors import RunError, UserError
from runner.loggers.wandb_identity import config_for
from runner.status import Status
from runner.storage.records import WandbRun

T = TypeVar("T")

_PROBE_SECONDS = 3
_LONGEST = {"name": 128, "group": 128, "job_type": 64}  # The service refuses more characters.
# The client itself asks this before it resumes a run.
_RUN_QUERY = """query RunResumeStatus($project: String, $entity: String, $name: String!) {
  model(name: $project, entityName: $entity) {
    bucket(name: $name, missingOk: true) { id historyLineCount config summaryMetrics }
  }
}"""
_RELABEL = """mutation UpsertBucket($id: String, $config: JSONString, $summaryMetrics: JSONString) {
  upsertBucket(input: {id: $id, config: $config, summaryMetrics: $summaryMetrics}) { bucket { id } }
}"""


def in_background(work: Callable[[], T]) -> Future[T]:
    """Starts the work in a thread that does not keep the process from ending."""
    result: Future[T] = Future()

    def attempt() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    Thread(target=attempt, daemon=True).start()
    return result


class Patience:
    """Counts down the seconds that may still be spent waiting for the server."""

    def __init__(self, seconds: float) -> None:
        self.left = seconds

    def wait(self, work: Callable[[], T], most: float) -> T:
        """Abandons the work and raises TimeoutError when time is up. The client overruns its own limits by 10 s."""
        with self.spending():
            return in_background(work).result(max(0.1, min(most, self.left)))

    @contextmanager
    def spending(self) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self.left -= time.monotonic() - start


@dataclass(frozen=True)
class Held:
    """What the server holds of a run."""

    key: str  # the server's own id
    lines: int  # of history
    config: dict[str, Any]  # each value lies under "value"
    summary: dict[str, Any]

    def label(self, name: str) -> Any:
        return self.config.get(name, {}).get("value")


class Server:
    """Asks the server questions through the client's own connection. Each may take `seconds`, while patience lasts."""

    def __init__(self, patience: Patience, seconds: float) -> None:
        self.patience, self._seconds = patience, seconds

    @cached_property
    def _api(self) -> Any:
        import wandb

        return wandb.Api(timeout=max(1, round(self._seconds)))

    @property
    def app_url(self) -> str:
        return self._api._service_api.app_url.rstrip("/")

    def call(self, work: Callable[[Any], T]) -> T:
        """Gives the client's Api to `work`."""
        return self.patience.wait(lambda: work(self._api), self._seconds)

    def ask(self, query: str, **variables: Any) -> Any:
        return self.call(lambda api: api._service_api.execute_graphql(query, variables=variables))

    def held(self, identity: WandbRun) -> Held | None:
        project = self.ask(_RUN_QUERY, project=identity.project, entity=identity.entity, name=identity.id)["model"]
        if not (run := (project or {}).get("bucket")):
            return None
        config, summary = (json.loads(run.get(key) or "{}") for key in ("config", "summaryMetrics"))
        return Held(run["id"], run["historyLineCount"] or 0, config, summary)

    def relabel(self, run: Held, config: Mapping[str, Any], summary: Mapping[str, Any]) -> None:
        """Changes these values of a run that has ended. The server replaces a config or a summary whole."""
        config = run.config | {key: {"value": value} for key, value in hidden(dict(config)).items()}
        self.ask(_RELABEL, id=run.key, config=json.dumps(config), summaryMetrics=json.dumps({**run.summary, **summary}))


def client_settings() -> Any:
    # The client would send its own crash reports to a third party, also from an offline run.
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    is_inherited = "WANDB_SERVICE" in os.environ
    settings = wandb.setup(wandb.Settings(silent=True)).settings
    if not is_inherited:  # A sweep's jobs would look for this process's service, even on a cluster's other machines.
        os.environ.pop("WANDB_SERVICE", None)
    return settings


def hidden(value: T) -> T:
    """Saved values are redacted again before they are sent, because only the client knows the key of its login."""
    return redact(value, known=[client_settings().api_key])


def chosen_mode(option: str) -> str:
    """Returns online, offline or disabled for logger.wandb.mode. WANDB_MODE and `wandb offline` decide for auto."""
    configured = client_settings().mode if option == "auto" else option
    return {"dryrun": "offline", "offline": "offline", "disabled": "disabled"}.get(configured, "online")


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


def start(
    folder: Path, identity: WandbRun, config: Mapping[str, Any], mode: str, seconds: float, finish_seconds: float
) -> Any:
    """Returns the client's run. `seconds` limits its start, and `finish_seconds` its end."""
    import wandb

    labels, config = hidden(asdict(identity)), hidden(config_for(identity, config))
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
    for condition in identity.axes:
        run.define_metric(f"step/{condition}", hidden=True)
    run.define_metric("*", step_metric="step")
    return run


def group_of(identity: WandbRun) -> str | None:
    """Returns the run's group as the server knows it."""
    return _shortened(hidden(identity.group), _LONGEST["group"])


def _shortened(name: str | None, most: int) -> str | None:
    """Ends a name that is too long with a hash, so that names that differ only at their ends stay different."""
    if not name or len(name) <= most:
        return name or None
    return f"{name[: most - 9]}-{hashlib.sha256(name.encode(errors='backslashreplace')).hexdigest()[:8]}"


def finish(run: Any, status: str, summary: Mapping[str, Any], lr: float | None) -> None:
    """Raises TimeoutError if not all was handed over. That it returns does not mean that the server took it."""
    run.config.update({"lr": lr}, allow_val_change=True)
    run.summary.update(dict(summary))
    if status == Status.INTERRUPTED:  # With an exit code other than 0, this has a sweep of W&B's queue it again.
        run.mark_preempting()
    # A run that `sync` finds running was killed.
    run.finish(exit_code=int(status in (Status.DIVERGED, Status.FAILED, Status.INTERRUPTED, Status.RUNNING)))
