"""Finds the arms whose runs ended with identical weights."""

from collections.abc import Sequence

from runner.config.catalog import keys_with
from runner.config.keys import Role
from runner.reports.arms import Arm
from runner.reports.columns import varying_keys


def twins_among(arms: Sequence[Arm]) -> list[list[Arm]]:
    """Returns each group of two or more arms whose weights are identical on every seed and fold that they share."""
    groups: list[tuple[dict[object, frozenset[str | None]], list[Arm]]] = []
    for arm in arms:
        own = _weights(arm)
        for weights, members in groups:
            if (shared := own.keys() & weights) and all(own[key] == weights[key] and all(own[key]) for key in shared):
                members.append(arm)
                break
        else:
            groups.append((own, [arm]))
    return [members for _, members in groups if len(members) > 1]


def _weights(arm: Arm) -> dict[object, frozenset[str | None]]:
    """Returns the digests by seed and fold. None stands for a run that recorded none, such as one that diverged."""
    found: dict[object, frozenset[str | None]] = {}
    for run in arm.scored:
        found[run.seed, run.fold] = found.get((run.seed, run.fold), frozenset()) | {run.summary.weights}
    return found


def differ_in_scoring(twins: Sequence[Arm]) -> bool:
    """Returns whether the twins are scored in different ways, as in another precision, which is worth comparing."""
    seeds = set.intersection(*(set(arm.sample.scores) for arm in twins))
    if any(len({arm.sample.scores[seed] for arm in twins}) > 1 for seed in seeds):
        return True
    return bool(set(keys_with(Role.SCORING)).intersection(varying_keys([run for arm in twins for run in arm.finished])))
