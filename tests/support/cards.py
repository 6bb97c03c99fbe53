"""Stand-ins for what a GPU refuses: batches that are too large, and operators that have no deterministic form."""

import os
from pathlib import Path

import torch
from torch import nn
from torch._prims_common import alert_not_deterministic
from torch.utils._python_dispatch import TorchDispatchMode

import runner
from support.parts import own


def set_room(images, rank=None):
    """Gives the card of every rank, or of one, room to train on that many images at once."""
    Path(f"room-{rank}" if rank is not None else "room").write_text(str(images))


def take_room(images, device=None):
    own_file = Path(f"room-{os.environ.get('RANK')}")
    if images > float((own_file if own_file.exists() else Path("room")).read_text()):
        if device is not None and device.type == "cuda":
            torch.empty(2**60, dtype=torch.uint8, device=device)  # The allocator then raises its own error.
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.\nMore advice follows.")


class Hungry(nn.Module):
    """A model whose results depend on its micro-batches in every way: by BatchNorm and by dropout."""

    def __init__(self, num_classes, normed=True, weight=1.0, eval_weight=0.0):
        super().__init__()
        middle = nn.BatchNorm1d(5) if normed else nn.Identity()
        self.layers = nn.Sequential(nn.Flatten(), nn.Linear(16, 5), middle, nn.Dropout(0.2), nn.Linear(5, num_classes))
        self.weight, self.eval_weight = weight, eval_weight

    def forward(self, images):
        scores = self.layers(images)  # The statistics have moved by the time that it fails.
        take_room(len(images) * (self.weight if self.training else self.eval_weight), images.device)
        return scores


def hungry(*options):
    """Returns the arguments of a run of 8 steps of 12 images."""
    return (*own(val=13), "model._target_=support.cards.Hungry", *(f"+model.{option}" for option in options))


class Greedy(runner.Watcher):
    """Needs twice the room of a step."""

    def measure(self, step):
        take_room(2 * 12 / len(list(step.losses())))
        return {"fits": 1}


class Vast(nn.Module):
    """Really asks for 100 MB an image, and touches none of it."""

    def __init__(self, num_classes):
        super().__init__()
        self.head = nn.Linear(16, num_classes)

    def forward(self, images):
        torch.empty(len(images), 100 * 2**20, dtype=torch.uint8)
        return self.head(images.flatten(1))


def _spatial_mean(scores, labels, weight, reduction, *_):
    return reduction != 0


# These are the entries of torch's own list of what it refuses on CUDA, each with its operators. Where the arguments
# matter, a function tells. torch's list is wider than its code in one place: of NLLLoss it refuses only the mean or
# sum over a spatial input.
REFUSED = {
    "AvgPool3d": {"avg_pool3d_backward": None},
    "AdaptiveAvgPool2d": {"_adaptive_avg_pool2d_backward": None},
    "AdaptiveAvgPool3d": {"_adaptive_avg_pool3d_backward": None},
    "AdaptiveMaxPool2d": {"adaptive_max_pool2d_backward": None},
    "FractionalMaxPool2d": {"fractional_max_pool2d_backward": None},
    "FractionalMaxPool3d": {"fractional_max_pool3d_backward": None},
    "MaxUnpool1d": {"max_unpool2d": None},
    "MaxUnpool2d": {"max_unpool2d": None},
    "MaxUnpool3d": {"max_unpool3d": None},
    "interpolate": dict.fromkeys(
        [f"upsample_{mode}_backward" for mode in ("linear1d", "bilinear2d", "bicubic2d", "trilinear3d")]
        + [f"_upsample_{mode}_aa_backward" for mode in ("bilinear2d", "bicubic2d")]
    ),
    "ReflectionPad1d": {"reflection_pad1d_backward": None},
    "ReflectionPad2d": {"reflection_pad2d_backward": None},
    "ReflectionPad3d": {"reflection_pad3d_backward": None},
    "NLLLoss": {"nll_loss2d_forward": _spatial_mean},
    "CTCLoss": {"_ctc_loss_backward": None},
    "EmbeddingBag": {"_embedding_bag_backward": None},
    "put_": {"put_": None},
    "histc": {"histc": None},
    "bincount": {"bincount": lambda values, weights=None, *_: weights is not None},
    "median": {"median": lambda values, *dim: bool(dim)},
    "grid_sample": {"grid_sampler_2d_backward": None, "grid_sampler_3d_backward": None},
    "scatter_reduce": dict.fromkeys(["scatter_reduce", "scatter_reduce_"], lambda *given: "prod" in given[4:]),
    "resize_": {"resize_": lambda values, *_: values.is_quantized},
}


class RefusingAsCuda(TorchDispatchMode):
    """Raises torch's own error at the operators on its list. Without Triton, torchvision's RoIAlign is one too."""

    def __init__(self, has_triton=True):
        super().__init__()
        self._refused = {name: applies for operators in REFUSED.values() for name, applies in operators.items()}
        if not has_triton:
            self._refused["_roi_align_backward"] = None

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if name in self._refused and (self._refused[name] is None or self._refused[name](*args)):
            alert_not_deterministic(name)
        return func(*args, **kwargs or {})
