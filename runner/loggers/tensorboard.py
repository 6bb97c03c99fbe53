"""The TensorBoard logger."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from torch.utils.tensorboard import SummaryWriter


class TensorBoardLogger:
    def __init__(self, run_dir: Path, start_step: int) -> None:
        # purge_step hides what a killed run logged after its last checkpoint.
        self._writer = SummaryWriter(str(run_dir / "tensorboard"), purge_step=start_step + 1)

    def log(self, step: int, metrics: Mapping[str, float | None]) -> None:
        for name, value in metrics.items():
            if value is not None:
                self._writer.add_scalar(name, value, step)

    def log_images(self, step: int, files: Sequence[Path]) -> None:
        for file in files:
            with Image.open(file) as picture:
                self._writer.add_image(f"predictions/{file.stem}", np.array(picture), step, dataformats="HWC")

    def close(self, status: str) -> None:
        self._writer.close()
