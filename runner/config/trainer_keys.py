"""The keys of `trainer`."""

import os
import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from runner.clock import Clock
from runner.config.keys import Budget, Fixed, Hardware, Harmless, IneffectiveKeys, OneTime, Open, Scoring, Section
from runner.config.tree import Settings
from runner.config.values import Auto, BelowOne, Count, Device, Numeric, Positive, Precision, Whole, Word, described
from runner.errors import UserError

if TYPE_CHECKING:
    from runner.config.schema import Config

# The value stays `auto` in a saved run, so that folds and data sets of several sizes still share one setting.
_Epochs = Annotated[Count | Auto, described("a whole number of at least 1, or auto")]


class AutoLengthKeys(Section):
    epochs: Count
    min_steps: Count | None
    max_steps: Count | None

    def bounded(self, steps: int) -> int:
        return min(max(steps, self.min_steps or 1), self.max_steps or sys.maxsize)


def even_splits(images: int, at_least: int) -> list[int]:
    """Returns the numbers of equal micro-batches that a rank's images can be split into, from the fewest on."""
    return [count for count in range(min(at_least, images), images + 1) if images % count == 0]


class ClipKeys(Section):
    mode: Word[Literal["none", "norm", "norm_per_param", "value", "auto"]]
    threshold: Positive
    p: Numeric[Annotated[float, Field(gt=0)]]


class TrainerKeys(Section):
    epochs: Budget[_Epochs]
    auto_length: AutoLengthKeys
    max_steps: Budget[Count | None]
    steps_per_epoch: Budget[Fixed[Count | None]]
    accumulate: Annotated[Count | Auto, described("a whole number of at least 1, or auto"), Open("auto")]
    stop_after_steps: OneTime[Count | None]
    stop_after_minutes: OneTime[Positive | None]
    amp: Precision
    eval_amp: Scoring[Precision]
    initial_loss_scale: Positive
    plain_steps: bool
    clip: ClipKeys
    ema_decay: BelowOne | None
    freeze_bn: Word[Literal["auto", "none", "stats", "all"]]
    sync_bn: bool
    head_fit_images: Count | None
    probe: Fixed[bool]
    feature_cache_mb: Harmless[Whole]
    processes: Hardware[Count]
    timeout_minutes: Harmless[Positive]
    find_unused_parameters: Hardware[bool | None]
    device: Hardware[Device]
    threads: Hardware[Annotated[Count | None, Open(None)]]
    channels_last: bool | None
    compile: bool
    deterministic: bool
    tf32: bool | None
    cudnn_benchmark: bool | None
    profile: Harmless[bool]
    log_every_steps: Harmless[Count]
    eval_every_epochs: _Epochs
    eval_every_steps: Count | None
    checkpoint_every_steps: Harmless[Count | None]
    checkpoint_every_minutes: Harmless[Positive | None]
    keep: Harmless[Word[Literal["all", "last", "best", "none"]]]

    @property
    def ranks(self) -> int:
        """The number of ranks, whether the runner starts them or torchrun has."""
        return int(os.environ.get("WORLD_SIZE", 0)) or self.processes

    @property
    def has_auto_length(self) -> bool:
        return self.epochs == "auto" and self.max_steps is None

    def clock(self, pass_length: int, batch_size: int, bounded: bool = True) -> Clock:
        """Returns the run's clock. Without `bounded`, it is the one that the epochs alone would give."""
        epochs = self.auto_length.epochs if self.epochs == "auto" else self.epochs
        clock = Clock.plan(
            pass_length, batch_size, epochs=epochs, max_steps=self.max_steps, steps_per_epoch=self.steps_per_epoch
        )
        if bounded and self.has_auto_length:
            return replace(clock, total_steps=self.auto_length.bounded(clock.total_steps))
        return clock

    @property
    def micro_batches(self) -> int:
        """The number of micro-batches that a rank takes in a step. It is the fewest possible while that is open."""
        return 1 if self.accumulate == "auto" else self.accumulate

    def implied(self, config: "Config") -> Settings:
        return {"trainer.clip.mode": "none"} if self.clip.mode == "auto" else {}  # The task has not asked for clipping.

    def check(self, config: "Config") -> None:
        if config.data.batch_size % (self.ranks * self.micro_batches):
            raise UserError(
                f"data.batch_size={config.data.batch_size} is the batch of a whole step, so it must be a multiple of "
                f"{self.ranks} rank(s) times trainer.accumulate={self.accumulate}."
            )
        least, most = self.auto_length.min_steps, self.auto_length.max_steps
        if least and most and least > most:
            raise UserError(
                f"trainer.auto_length.min_steps={least} is above trainer.auto_length.max_steps={most}. Change one, or "
                "give the length itself as trainer.max_steps."
            )
        if self.ranks > 1 and self.device not in ("auto", "cpu", "cuda"):
            raise UserError(f"Several ranks cannot share trainer.device={self.device}. Use cuda or cpu.")
        if self.sync_bn and self.ranks > 1 and self.device == "cpu":
            raise UserError("trainer.sync_bn works on CUDA only. Set trainer.sync_bn=false.")
        if self.cudnn_benchmark and self.deterministic:
            raise UserError(
                "trainer.cudnn_benchmark chooses kernels by the clock, which trainer.deterministic forbids. Set only "
                "one."
            )
        if str(config.monitor.metric).startswith("val_ema/") and not self.ema_decay:
            raise UserError(f"monitor.metric={config.monitor.metric} needs trainer.ema_decay, such as 0.999.")

    def ineffective(self, config: "Config") -> IneffectiveKeys:
        auto_length = " ".join(AutoLengthKeys.marks("trainer.auto_length."))
        return [
            (self.epochs != "auto", auto_length, "without trainer.epochs=auto"),
            (self.max_steps is not None, f"trainer.epochs {auto_length}", "while trainer.max_steps is set"),
            (self.eval_every_steps is not None, "trainer.eval_every_epochs", "while trainer.eval_every_steps is set"),
            (self.clip.mode == "none", "trainer.clip.threshold trainer.clip.p", "with trainer.clip.mode=none"),
            (self.clip.mode == "value", "trainer.clip.p", "with trainer.clip.mode=value"),
            (self.amp != "fp16", "trainer.initial_loss_scale", "without trainer.amp=fp16"),
            (self.sync_bn and self.ranks == 1, "trainer.sync_bn", "in a single process"),
            (self.device in ("cpu", "mps"), "trainer.tf32 trainer.cudnn_benchmark", "without CUDA"),
            (not config.is_pretrained, "trainer.head_fit_images param_groups.freeze_blocks", "with random weights"),
            (self.probe, "trainer.head_fit_images", "with trainer.probe"),
            (not self.probe, "trainer.feature_cache_mb", "without trainer.probe"),
        ]
