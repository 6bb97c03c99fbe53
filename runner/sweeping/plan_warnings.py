"""Warns, before a sweep starts, of arms that make its comparison pointless or unfair."""

from collections.abc import Iterator

from runner.config.changes import significant
from runner.config.tree import Settings
from runner.sweeping.plan import Plan, Point

_ADAM, _ADAMW = "torch.optim.Adam", "torch.optim.AdamW"
_DECAYS = ("optimizer.weight_decay", "param_groups.norm_weight_decay", "param_groups.bias_weight_decay")


def warnings_about_arms(plan: Plan) -> Iterator[str]:
    yield from _equivalent_arms(plan.samples)
    if "init_from" in plan.varied and any(p.config.node("data").get("split_by", "") is None for p in plan.samples):
        yield (
            "Where validation images are held out, each job holds them out as its init_from did. If those runs differ "
            "in data.split_by, set it, so that all arms are scored on the same images."
        )
    if not plan.sections.tune and "lr_scale" not in plan.varied and _optimizers_share_an_lr(plan.samples):
        yield (
            "These optimizers share one lr, which cannot suit them all, so this sweep ranks the lr, not the optimizer. "
            "Leave optimizer.lr unset, or use sweeps=study."
        )


def _equivalent_arms(points: list[Point]) -> Iterator[str]:
    """Yields a warning for each arm that computes the same as another, although it is spelled differently."""
    first_with: dict[str, str] = {}
    for point in points:
        settings, why = _effective_settings(point), "they have the same settings in effect"
        if settings["optimizer._target_"] in (_ADAM, _ADAMW) and not any(map(settings.get, _DECAYS)):
            settings["optimizer._target_"], why = _ADAM, "with no weight decay, AdamW is Adam"
        twin = first_with.setdefault(repr(sorted(settings.items())), point.arm)
        if twin != point.arm:
            yield f"The arms {twin} and {point.arm} are equivalent: {why}, so they are the same experiment."


def _effective_settings(point: Point) -> Settings:
    """Returns the flat settings without those that have no effect, and with lr_scale multiplied into the lr."""
    ineffective = {warning.partition(" ")[0] for warning in point.warnings if "has no effect" in warning}
    settings = significant(point.config.settings)
    if isinstance(settings.get("optimizer.lr"), float):
        settings["optimizer.lr"] = float(f"{settings['optimizer.lr'] * settings.pop('lr_scale'):.10g}")
    return {key: value for key, value in settings.items() if key not in ineffective}


def _optimizers_share_an_lr(points: list[Point]) -> bool:
    """Returns whether different optimizers all have one lr. Adam and AdamW count as one, since one lr suits both."""
    optimizers = [point.config.node("optimizer") for point in points]
    kinds = {optimizer["_target_"].replace("AdamW", "Adam") for optimizer in optimizers}
    return len(kinds) > 1 and len({optimizer.get("lr") for optimizer in optimizers}) == 1
