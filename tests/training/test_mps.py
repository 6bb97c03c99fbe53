import pytest
import torch
import torchvision

from runner.training import mps
from support import TINY, refused, train

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("versions", "faulty"),
    [(("2.9.1", "0.24.1"), True), (("2.13.0", "0.28.0"), True), (("2.14.0+cpu", "0.29.0"), False)],
)
def test_the_faults_go_by_version_and_device(monkeypatch, versions, faulty):
    monkeypatch.setattr(torch, "__version__", versions[0])
    monkeypatch.setattr(torchvision, "__version__", versions[1])
    for breaks in (mps.breaks_channels_last, mps.breaks_roi_align):
        assert [breaks(torch.device(name)) for name in ("mps", "cuda", "cpu")] == [faulty, False, False]
    assert [mps.breaks_fused_steps(torch.device("mps"), amp) for amp in ("fp32", "bf16", "fp16")] == [
        False,
        False,
        True,
    ]


def test_the_defaults_avoid_them(monkeypatch):
    monkeypatch.setattr(mps, "breaks_channels_last", lambda device: True)
    monkeypatch.setattr(mps, "breaks_fused_steps", lambda device, amp: True)
    dense = set()

    def note(module, inputs):
        if isinstance(module, torch.nn.BatchNorm2d):
            dense.add(inputs[0].is_contiguous())

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        run = train()
    assert dense == {True} and not run.checkpoint()["optimizer"]["param_groups"][0]["fused"]
    assert "wrong gradients" in refused(*TINY, "trainer.channels_last=true")
