"""Finds the arms whose runs ended with identical weights."""

from collections.abc import Sequence

from runner.config.catalog import keys_with
from runner.config.keys import Role
from runner.reports.arms import Arm
from runner.reports.columns import varying_keys


def twins_among(arms: Sequence[Arm]) -> list[list[Arm]]:
    """Returns each group of two or more arms whose weights are identical on every seed and fold that they share."""
    groups: list[list[Arm]] = []
    group_with: dict[object, list[Arm]] = {}  # by a run's seed, fold and digest
    for arm in arms:
        own = _weights(arm)
        known = [pair for pair in own.items() if all(pair[1])]
        group = next((group_with[pair] for pair in known if pair in group_with), None)
        if group and all(pair in known for pair in _weights(group[0]).items() if pair[0] in own):
            group.append(arm)
        else:
            groups.append([arm])
            group_with |= dict.fromkeys(known, groups[-1])
    return [group for group in groups if len(group) > 1]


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
