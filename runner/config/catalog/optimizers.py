"""The optimizers. A key that has a default here is left to torch, unless the user sets it."""

from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator

from runner.config.entries import OptimizerEntry
from runner.config.keys import Fixed, IneffectiveKeys, Section
from runner.config.model_keys import Options
from runner.config.tree import Settings
from runner.config.values import BelowOne, Number, OpenFraction, Pair, Positive, Text
from runner.errors import UserError

if TYPE_CHECKING:
    from runner.config.schema import Config


class OptimizerKeys(Section):
    lr: Number
    weight_decay: Number


class TorchKeys(OptimizerKeys):
    maximize: Any = None
    foreach: Any = None
    fused: Any = None


class SgdKeys(TorchKeys):
    momentum: BelowOne
    nesterov: bool
    dampening: Any = None

    def implied(self, config: "Config") -> Settings:
        # With no momentum the two updates are the same, and torch refuses one of them.
        return {"optimizer.nesterov": False} if self.nesterov and not self.momentum else {}

    def check(self, config: "Config") -> None:
        if self.nesterov and self.dampening:
            raise UserError("optimizer.dampening needs optimizer.nesterov=false.")

    def ineffective(self, config: "Config") -> IneffectiveKeys:
        return [(self.momentum == 0, "optimizer.nesterov", "with optimizer.momentum=0")]


class AdamWKeys(TorchKeys):
    betas: Pair[BelowOne]
    eps: Number
    amsgrad: Fixed[bool]
    capturable: Any = None


class AdamKeys(AdamWKeys):
    decoupled_weight_decay: Any = None


class RmspropKeys(OptimizerKeys):
    alpha: BelowOne
    eps: Number
    momentum: Fixed[BelowOne]
    centered: Fixed[bool]


class LionKeys(OptimizerKeys):
    betas: Pair[BelowOne]


class MuonKeys(LionKeys):
    momentum: BelowOne
    nesterov: bool


class LambKeys(LionKeys):
    eps: Number
    max_grad_norm: Positive | None


class ScheduleFreeKeys(OptimizerKeys):
    betas: Pair[OpenFraction]
    eps: Number


class TimmKeys(OptimizerKeys):
    name: Fixed[Annotated[Text, AfterValidator(str.lower)]]
    momentum: BelowOne | None
    betas: list[BelowOne] | None
    eps: Number | None
    options: Options


_TIMM = ("timm", "timm")

ENTRIES = [
    OptimizerEntry(takes_any_layout=False),
    OptimizerEntry("torch.optim.SGD", "sgd", SgdKeys),
    OptimizerEntry("torch.optim.Adam", "adam", AdamKeys),
    OptimizerEntry("torch.optim.AdamW", "adamw", AdamWKeys),
    OptimizerEntry("torch.optim.RMSprop", "rmsprop", RmspropKeys, alias="RMSprop"),
    OptimizerEntry("timm.optim.Muon", "muon", MuonKeys, alias="Muon", extra=_TIMM, uses_bf16=lambda _: True),
    OptimizerEntry("timm.optim.Lion", "lion", LionKeys, alias="Lion", extra=_TIMM),
    OptimizerEntry("timm.optim.Lamb", "lamb", LambKeys, alias="Lamb", extra=_TIMM),
    OptimizerEntry(
        "runner.training.timm_optimizer.timm_optimizer",
        "timm",
        TimmKeys,
        extra=_TIMM,
        uses_bf16=lambda optimizer: "muon" in optimizer["name"],
        takes_any_layout=False,
    ),
    OptimizerEntry(
        "schedulefree.AdamWScheduleFree",
        "schedule_free",
        ScheduleFreeKeys,
        alias="ScheduleFreeAdamW",
        extra=("schedulefree", "schedulefree"),
    ),
]
