"""Refuses to rank or pool runs that were made from different ingredients, unless a setting accounts for it."""

from collections.abc import Callable, Collection, Sequence
from functools import cache
from itertools import combinations, product

from runner.config.catalog import KEYS, entry_of, keys_with
from runner.config.keys import Role, Trait
from runner.config.tree import under
from runner.config.trust import trust_option
from runner.errors import UserError, some
from runner.reports.runs import RunResult
from runner.status import SCORED
from runner.storage.directory import SWEEP_FILE
from runner.storage.ingredients import Sources, differing
from runner.terminal import command, shell_path

ON_ONE_SET = "`compare --on DATA` scores trained models on the same images and classes."


class Unlike(UserError):
    """The runs were made from different data, weight files or code."""


def require_same_data(runs: Sequence[RunResult]) -> None:
    """Raises Unlike if two scored runs had different data, and no data setting explains the difference."""
    scored = [run for run in runs if run.status in SCORED and run.ingredients.data.splits]
    splitting = keys_with(Trait.SPLITS)
    # Each pair holds a fingerprint of one part of the data, and the keys that cannot change that part.
    parts: list[tuple[Callable[[RunResult], object], Collection[str]]] = [
        (lambda run: run.ingredients.data.splits, ()),
        (lambda run: run.ingredients.data.closer, ()),
        (lambda run: [*run.ingredients.earlier_data, run.ingredients.data.splits.get("train")], ["data.eval_subset"]),
        (lambda run: run.ingredients.data.splits.get("test"), splitting),
        (lambda run: run.meta.data and run.meta.data.unsplit, splitting),
        (lambda run: run.meta.data and run.meta.data.pool, splitting),
    ]
    for fingerprint_of, unrelated in parts:
        first_with: dict[str, RunResult] = {}
        for run in filter(fingerprint_of, scored):
            first = first_with.setdefault(data_settings(run, unrelated), run)
            if fingerprint_of(first) != fingerprint_of(run):
                why = "were trained or scored on different data, although their data settings are the same, so they "
                why += "cannot be compared."
                if first.meta.runner_code != run.meta.runner_code:
                    why += " Different versions of the runner read it, which may be the cause."
                raise Unlike(f"{_refusal(first, run, why)} {ON_ONE_SET}")


def require_same_sources(runs: Sequence[RunResult]) -> None:
    """Raises Unlike if two runs have different versions of one module, or of the weight file that one setting names.

    A run that has no record of its code and weights is not checked.
    """
    distinct: dict[str, RunResult] = {}
    for run in runs:
        if run.status in SCORED and (accepted := run.ingredients.accepted):
            distinct.setdefault(repr([accepted, [run.settings.get(key) for key in accepted[0].weights]]), run)
    for first, second in combinations(distinct.values(), 2):
        pairs = product(first.ingredients.accepted, second.ingredients.accepted)
        if names := min((_conflicts(first, second, *pair) for pair in pairs), key=len):
            why = f"were made with different {some(names)}, so their scores may differ for that reason alone."
            advice = "If the edit cannot change a result, add allow_changes=true instead, which records that."
            raise Unlike(f"{_refusal(first, second, why)} {advice}")


def _conflicts(first: RunResult, second: RunResult, its: Sources, theirs: Sources) -> list[str]:
    """Returns the modules that differ, and the weight files that differ although their setting is the same."""
    weights = differing(its.weights, theirs.weights)
    return [
        *(f"weights ({key})" for key in weights if first.settings.get(key) == second.settings.get(key)),
        *(f"code ({module})" for module in differing(its.code, theirs.code)),
    ]


def data_settings(run: RunResult, unrelated: Collection[str]) -> str:
    """Returns the settings that choose the images and labels. A data key that the runner does not know may do so."""
    selecting = _selecting_keys(run.settings.get("data._target_"))
    keys = [key for key in sorted(run.settings) if key in selecting or (under(key, "data") and key not in KEYS)]
    return repr([(key, run.settings[key]) for key in keys if run.settings[key] is not None and key not in unrelated])


@cache
def _selecting_keys(reader: str | None) -> set[str]:
    keys = set(keys_with(Trait.SELECTS_DATA, Role.PLACE))
    if not entry_of("data", {"_target_": reader}):  # A user's reader may take the size or the channels of the images.
        keys |= {key for key in keys_with(Role.SCORING, Role.FIXED) if under(key, "data")} - {"data.batch_size"}
    return keys


def _refusal(first: RunResult, second: RunResult, why: str) -> str:
    # A sweep's job is trained again through its sweep.
    homes = [path.parent if (path.parent / SWEEP_FILE).is_file() else path for path in (first.path, second.path)]
    trust = trust_option(first.settings, second.settings)
    commands = " and ".join(f"`{command('resume', home, 'redo_stale=true', *trust)}`" for home in dict.fromkeys(homes))
    return (
        f"{shell_path(first.path)} and {shell_path(second.path)} {why} Compare only the runs that belong together, or "
        f"train the stale ones again with {commands}."
    )
