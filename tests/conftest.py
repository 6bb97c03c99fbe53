import compileall
import gc
import os
import signal
import sys
import tempfile
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
_HOME = tempfile.TemporaryDirectory(prefix="runner-tests-")
_NOWHERE = "http://127.0.0.1:9"

# Before anything imports torch or W&B, which read these once.
for name in [name for name in os.environ if name.startswith("WANDB_") or name.lower().endswith("_proxy")]:
    del os.environ[name]
os.environ |= {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "HF_HUB_OFFLINE": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_BASE_URL": _NOWHERE,
    "WANDB__STATS_COREWEAVE_METADATA_BASE_URL": _NOWHERE,
    "PYTHONPATH": os.pathsep.join(map(str, [TESTS / "guard", TESTS.parent, TESTS])),
    **{
        name: f"{_HOME.name}/{name}"
        for name in (
            "HF_HOME",
            "TORCH_HOME",
            "NETRC",
            "XDG_STATE_HOME",
            "WANDB_CONFIG_DIR",
            "WANDB_CACHE_DIR",
            "WANDB_DATA_DIR",
        )
    },
}
# A shell's background job ignores Ctrl-C, and so would our children.
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.path.append(str(TESTS / "guard"))
__import__("loopback_only").install()
__import__("quick_starts").install()
pytest.register_assert_rewrite("support")

if "PYTEST_XDIST_WORKER" not in os.environ:
    os.environ["RUNNER_TEST_SESSION"] = _HOME.name  # `support.once` keeps there what all the workers share.
    os.environ["MPLCONFIGDIR"] = _HOME.name  # Otherwise matplotlib would list the fonts anew in each test's cache.
    # Under PYTHONDONTWRITEBYTECODE each process that the tests start would compile these anew.
    for folder in (TESTS.parent / "runner", TESTS / "support"):
        compileall.compile_dir(folder, quiet=2)


def pytest_collection_modifyitems(items):
    """Starts with the tests that mostly wait for a server, while the other workers still have work for the cores."""
    items.sort(key=lambda item: {"server", "cluster"}.isdisjoint(item.fixturenames))


def pytest_collection_finish():
    gc.freeze()  # The libraries' million objects live on, and searching them for cycles takes long.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """Does the same after a test that was the first to import a large library, such as transformers."""
    before = len(sys.modules)
    result = yield
    if len(sys.modules) > before + 50:
        gc.collect()
        gc.freeze()
    return result


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture(autouse=True)
def _charts_only_on_request(request, monkeypatch):
    from support.charts import DRAWN, spare_charts

    if request.node.get_closest_marker("charts"):
        monkeypatch.setenv(DRAWN, "1")
    spare_charts(monkeypatch.setattr)


@pytest.fixture
def cold_starts(monkeypatch):
    """Has ranks and joblib's workers start as they do for a user, and Hydra read its files for every config."""
    monkeypatch.setenv("RUNNER_TEST_COLD_STARTS", "1")


@pytest.fixture
def shallow_resnets(monkeypatch):
    """Gives torchvision's and timm's ResNets one block a stage, for a test that needs no published weights."""
    import timm.models.resnet
    import torchvision.models.resnet

    plain, timms = torchvision.models.resnet._resnet, timm.models.resnet._create_resnet
    monkeypatch.setattr(
        torchvision.models.resnet, "_resnet", lambda block, layers, *rest, **keys: plain(block, [1] * 4, *rest, **keys)
    )
    monkeypatch.setattr(
        timm.models.resnet, "_create_resnet", lambda *given, **keys: timms(*given, **keys | {"layers": [1] * 4})
    )


@pytest.fixture
def real_data():
    folder = os.environ.get("RUNNER_TEST_DATA")
    if not folder:
        pytest.skip("RUNNER_TEST_DATA does not name a folder of real data")
    return Path(folder)


@pytest.fixture
def server(monkeypatch):
    """A loopback W&B server, and a login for the processes that the test starts."""
    from support.wandb_server import WandbServer

    with WandbServer() as running:
        monkeypatch.setenv("WANDB_BASE_URL", running.url)
        monkeypatch.setenv("WANDB_API_KEY", running.key)
        yield running
