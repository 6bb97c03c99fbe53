"""The optimizers."""

from runner.config.catalog.entry import Entry, IneffectiveKeys
from runner.config.keys import Key, Role
from runner.config.rules import anything, boolean, list_of, number, optional, positive
from runner.config.tree import Settings
from runner.errors import UserError


def _left_to_torch(names: str) -> dict[str, Key]:
    """Arguments that the files leave at torch's defaults."""
    return dict.fromkeys(names.split(), Key(anything))


_COMMON = {"lr": Key(number()), "weight_decay": Key(number())}
_BETAS = {"betas": Key(list_of(number(0, 1), 2, 2))}
_EPS = {"eps": Key(number())}
_TIMM = ("timm", "timm")
_SGD = _COMMON | {"momentum": Key(number(0, 1)), "nesterov": Key(boolean)}
_ADAM = {
    **_COMMON,
    **_BETAS,
    **_EPS,
    "amsgrad": Key(boolean, Role.FIXED),
    **_left_to_torch("maximize foreach fused capturable"),
}


def _settle_sgd(settings: Settings) -> None:
    optimizer = settings["optimizer"]
    if optimizer.get("nesterov") and not optimizer.get("momentum"):
        optimizer["nesterov"] = False  # with no momentum the two updates are the same, and torch refuses one
    if optimizer.get("nesterov") and optimizer.get("dampening"):
        raise UserError("optimizer.dampening needs optimizer.nesterov=false.")


def _without_momentum(settings: Settings) -> IneffectiveKeys:
    return [(settings["optimizer"].get("momentum") == 0, "optimizer.nesterov", "with optimizer.momentum=0")]


ENTRIES = [
    Entry(
        "optimizer",
        "torch.optim.SGD",
        "sgd",
        _SGD | _left_to_torch("dampening maximize foreach fused"),
        settle=_settle_sgd,
        ineffective=_without_momentum,
    ),
    Entry("optimizer", "torch.optim.Adam", "adam", _ADAM | _left_to_torch("decoupled_weight_decay")),
    Entry("optimizer", "torch.optim.AdamW", "adamw", _ADAM),
    Entry(
        "optimizer",
        "torch.optim.RMSprop",
        "rmsprop",
        _COMMON
        | _EPS
        | {"alpha": Key(number(0, 1)), "momentum": Key(number(0, 1), Role.FIXED), "centered": Key(boolean, Role.FIXED)},
        alias="RMSprop",
    ),
    Entry("optimizer", "timm.optim.Muon", "muon", _SGD | _BETAS, alias="Muon", extra=_TIMM, uses_bf16=True),
    Entry("optimizer", "timm.optim.Lion", "lion", _COMMON | _BETAS, alias="Lion", extra=_TIMM),
    Entry(
        "optimizer",
        "timm.optim.Lamb",
        "lamb",
        _COMMON | _BETAS | _EPS | {"max_grad_norm": Key(optional(positive))},
        alias="Lamb",
        extra=_TIMM,
    ),
    Entry(
        "optimizer",
        "schedulefree.AdamWScheduleFree",
        "schedule_free",
        _COMMON | _EPS | {"betas": Key(list_of(number(0, 1, "()"), 2, 2))},
        alias="ScheduleFreeAdamW",
        extra=("schedulefree", "schedulefree"),
    ),
]
