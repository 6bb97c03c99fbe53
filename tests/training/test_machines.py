"""Hardware that the tests' machine lacks, by pretending to have it."""

import gc
import itertools
import re
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from runner import machine
from runner.errors import UserError
from runner.models.detr import Detector
from runner.training import hardware, world
from runner.training.precision import Precision
from support import ROOT, TINY_DETECTOR, cli, python
from support.repositories import repository

WHEEL = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100", "sm_120"]


@pytest.mark.parametrize(
    ("built", "capability", "works"),
    [
        (WHEEL, (7, 0), False),
        (WHEEL, (6, 1), False),
        (WHEEL, (8, 9), True),
        (WHEEL, (12, 1), True),
        (["sm_50", "sm_90"], (12, 0), False),
        (["sm_90", "compute_90"], (12, 0), True),
        (["gfx90a"], (9, 0), True),
    ],
)
def test_a_gpu_without_kernels_is_refused(built, capability, works):
    answers = {"is_available": True, "device_count": 1, "set_device": None, "get_device_name": "a GPU"}
    answers |= {"get_arch_list": built, "get_device_capability": capability}
    with patch.multiple(torch.cuda, **{name: lambda *_, answer=answer: answer for name, answer in answers.items()}):
        if works:
            assert hardware.choose_device("auto") == torch.device("cuda:0")
        else:
            with pytest.raises(UserError, match=r"trainer\.device=cpu"):
                hardware.choose_device("auto")


def test_two_ranks_on_one_gpu_are_refused(monkeypatch):
    def join(other):
        ranks = SimpleNamespace(size=2, gather=lambda mine: [mine, (mine[0], other)])
        hardware.require_a_gpu_each(ranks, torch.device("cuda:0"))

    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid="first"))
    join("second")
    with pytest.raises(UserError, match="--gpus-per-node"):
        join("first")


@pytest.mark.parametrize(
    ("resolved", "machines", "interface", "works"),
    [
        ("127.0.1.1", 2, None, False),
        ("127.0.1.1", 1, None, True),
        ("127.0.1.1", 2, "lo", True),
        ("192.0.2.1", 2, None, True),
    ],
)
def test_nodes_with_loopback_names_are_refused(monkeypatch, resolved, machines, interface, works):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", interface) if interface else monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    monkeypatch.setattr(machine.socket, "getaddrinfo", lambda *_: [(0, 0, 0, "", (resolved, 0))])  # nothing connects
    addresses = itertools.cycle([["one"], ["two"]][:machines])
    monkeypatch.setattr(world, "network_addresses", lambda: next(addresses))
    store = torch.distributed.HashStore()
    with ThreadPoolExecutor(2) as pool:
        ranks = [pool.submit(world._require_reachable_nodes, store, world.World(rank, 2)) for rank in range(2)]
    assert [type(rank.exception()) for rank in ranks] == [type(None) if works else UserError] * 2


class FaultyPatches(TorchDispatchMode):
    """Plays a CPU whose bf16 convolution is wrong where its output is one column wide."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        narrow = func is torch.ops.aten.convolution.default and result.shape[-1] == 1
        return -result if narrow and result.dtype == torch.bfloat16 else result


@pytest.mark.parametrize("compiled", [False, True])
def test_a_patch_convolution_one_patch_wide_is_right_in_bf16(monkeypatch, compiled):
    monkeypatch.setattr("runner.training.precision.has_native_kernels", lambda dtype: True)
    torch.manual_seed(0)
    precision, layer, images = Precision("bf16", torch.device("cpu")), nn.Conv2d(3, 8, 8, 8), torch.randn(2, 3, 32, 8)
    exact = nn.functional.conv2d(images.double(), layer.weight.double(), layer.bias.double(), 8)
    if compiled:
        with precision.kernels(), precision.autocast():
            output = torch.compile(lambda batch: layer(batch), backend="eager", fullgraph=True)(images)
    else:
        with FaultyPatches(), precision.kernels(), precision.autocast():
            output = layer(images)
    assert output.dtype == torch.bfloat16 and output.requires_grad and (output - exact).norm() < 0.01 * exact.norm()


def test_the_slurm_examples_ask_for_a_gpu_and_cores_for_each_rank():
    script = dict(re.findall(r"#SBATCH --([\w-]+)=(\d+)", (ROOT / "examples/train.sbatch").read_text()))
    command = dict(re.findall(r"hydra\.launcher\.(\w+)=(\d+)", (ROOT / "docs/machines.md").read_text()))
    assert script["gpus-per-node"] == script["ntasks-per-node"] and int(script["cpus-per-task"]) > 1
    assert command["gpus_per_node"] == command["tasks_per_node"] and int(command["cpus_per_task"]) > 1


@pytest.mark.parametrize("kind", ["detr", "rt_detr"])
def test_a_sweep_frees_each_detector(monkeypatch, kind):
    weights, outlived, forward = [], [], Detector.forward

    def noted(model, *arguments):
        if model.training:
            outlived.append(sum(weight() is not None for weight in weights))
            weights.extend(map(weakref.ref, model.parameters()))
        return forward(model, *arguments)

    monkeypatch.setattr(Detector, "forward", noted)
    base = [line for line in TINY_DETECTOR if not line.startswith("model")]
    model = ("experiment=detect_detr", f"model.name={repository(kind)}", "trainer.max_steps=1")
    gc.disable()  # the command line collects so seldom that a sweep cannot count on it
    try:
        cli("-m", *base, *model, "seed=0,1", "name=sweep")
    finally:
        gc.enable()
    assert outlived == [0, 0] and not any(weight() is not None for weight in weights)


IMPORT_TWICE = """
import gc, importlib, logging, multiprocessing, os, pathlib, signal, socket, sys, threading, warnings
import runner, torch
from PIL import Image, ImageFile

def import_all():
    root = pathlib.Path(runner.__file__).parent
    for file in root.rglob("*.py"):
        importlib.import_module(".".join(file.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__"))

def state():
    return (
        Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, list(warnings.filters), dict(os.environ),
        list(sys.path), gc.get_threshold(), list(logging.root.handlers), logging.root.level, sys.excepthook,
        list(map(signal.getsignal, signal.valid_signals())), threading.active_count(), socket.getdefaulttimeout(),
        multiprocessing.get_start_method(allow_none=True), torch.get_num_threads(), torch.get_rng_state().tolist(),
    )

environment = dict(os.environ)
import_all()  # the libraries that it imports have side effects of their own, which are undone here
for name in [name for name in sys.modules if name.split(".")[0] == "runner"]:
    del sys.modules[name]
os.environ.clear()
os.environ.update(environment)
warnings.resetwarnings()
Image.MAX_IMAGE_PIXELS = 1000
before = state()
import_all()
assert state() == before
"""


def test_importing_the_runner_changes_nothing():
    python("-c", IMPORT_TWICE)
