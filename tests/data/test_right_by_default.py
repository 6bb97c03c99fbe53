"""Trains on data that a former default got wrong, with no key set and with the key that brings that default back."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from support import train

BASE = (
    *["logger=none", "trainer.device=cpu", "data.root=set", "data.image_size=8", "data.val_fraction=0.4"],
    *["model=mlp", "model.widths=[32]", "optimizer=adamw", "lr_scale=5", "trainer.eval_every_epochs=12"],
    "trainer.epochs=12",
)


def bright_side(random, number):
    pixels = random.randint(0, 120, (8, 8, 3))
    pixels[:, :4] += 120
    return pixels[:, ::-1] if number % 2 else pixels


def defect_at_an_end(random, number):
    pixels = random.randint(0, 120, (8, 32, 3))
    start = random.choice([0, 26])
    pixels[:, start : start + 6] += 130 * (number % 2)
    return pixels


def look_of_a_patient(random, number):
    """Shows who the patient is, and nothing of the label."""
    return np.random.RandomState(number % 40).randint(0, 150, (8, 8, 3)) + random.randint(0, 100, (8, 8, 3))


@pytest.mark.parametrize(
    ("draw", "former", "right"),
    [
        (bright_side, ["data.flip=true"], 1),
        (defect_at_an_end, ["data.resize=crop"], 1),
        (look_of_a_patient, ["data.group_column=none", "data.near_copies=false"], 0.5),
    ],
)
def test_the_plain_command_reaches_the_right_score(draw, former, right):
    random, rows = np.random.RandomState(0), ["file,label,patient_id"]
    Path("set").mkdir()
    for number in range(160):
        Image.fromarray(draw(random, number).astype(np.uint8)).save(f"set/{number}.png")
        rows.append(f"{number}.png,{'ab'[number % 2]},{number % 40}")
    Path("set/labels.csv").write_text("\n".join(rows))
    base = (*BASE, "data.augment=none") if draw is look_of_a_patient else BASE
    plain = train(base=base)
    assert plain.column("val/top1") == [pytest.approx(right, abs=0.2)] and "Warning" not in plain.text
    losses = [run.column("val/loss")[0] for run in (plain, train(*former, base=base, name="former"))]
    assert [loss < 0.4 for loss in losses] == [right == 1, right < 1]  # Chance has a loss of 0.69.
