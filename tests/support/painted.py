"""Pictures of painted boxes, and a model that finds them exactly, so that a test knows every prediction."""

import os
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from support import TINY_DETECTOR, once, trained

CLASSES = ("rectangle", "ellipse", "triangle")  # They are painted red, green and blue.
THRESHOLD = 0.6
SIZE = (96, 64)  # The model takes it as it is.


def painted(boxes, size=SIZE):
    """`boxes` maps a class to its x, y, width and height, and then any score, which is its brightness."""
    pixels = np.zeros((size[1], size[0], 3), np.uint8)
    for name, (x, y, width, height, *score) in boxes.items():
        pixels[y : y + height, x : x + width, CLASSES.index(name)] = round(255 * (score or [1])[0])
    return pixels


def save_painted(path, boxes, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(painted(boxes)).save(path, "PNG", **options)
    return Path(path)


def video(path, frames, codec="libx264", times=None, turn=None, pixel_format="yuv444p", **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with av.open(os.path.abspath(path), "w", options=options) as container:
        stream = container.add_stream(codec, 10)
        stream.height, stream.width, stream.pix_fmt = *frames[0].shape[:2], pixel_format
        stream.thread_count = 1  # PyAV keeps its converter's threads, on which a forked child would wait for ever.
        if turn:
            stream.set_display_rotation(turn[0], hflip=turn[1])
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24" if pixels.ndim == 3 else pixel_format)
            frame.pts, frame.time_base = times[index] if times else index, Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


class PaintFinder(nn.Module):
    """Its keypoints are a box's centre, a corner that it does not see, and a point beyond the picture."""

    def forward(self, images):
        return [self.objects(image) for image in images]

    def objects(self, image):
        labels = [label for label in range(3) if image[label].max() > 0.2]
        masks = image[labels] > image[labels].amax((1, 2), keepdim=True) / 2
        places = [mask.nonzero().flip(1) for mask in masks]
        boxes = torch.tensor([[*one.amin(0), *(one.amax(0) + 1)] for one in places]).reshape(-1, 4).float()
        points = torch.stack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, :2], boxes[:, 2:] + 100], dim=1)
        return {
            "boxes": boxes,
            "labels": torch.tensor(labels, dtype=torch.int64) + 1,
            "scores": image[labels].amax((1, 2)),
            "masks": masks[:, None].float(),
            "keypoints": nn.functional.pad(points, (0, 1), value=1),
            "keypoints_scores": torch.tensor([15.0, -2.0, 15.0]).expand(len(labels), 3),
        }


@once
def _run_of(detector):
    small = [f"model.detector={detector}", "model.fpn_channels=16", "data.train_images=2", "data.val_images=1"]
    run = trained(*small, base=TINY_DETECTOR, name=detector)
    checkpoint = run.checkpoint("best")
    checkpoint["best"]["metrics"] |= {"val/threshold": THRESHOLD, "val/keypoint_threshold": 0.5}
    torch.save(checkpoint, run.path / "checkpoints/best.pt")


@pytest.fixture
def finder(monkeypatch):
    """Gives a function that returns the path of a run of that detector, whose model is a PaintFinder."""

    def run(detector="fasterrcnn"):
        _run_of(detector)
        monkeypatch.setattr("runner.inference.load.trained_model", lambda *_: PaintFinder())
        return Path("outputs", detector)

    return run
