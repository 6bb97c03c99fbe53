"""Refuses to rank or pool runs that were made from different ingredients, unless a setting accounts for it."""

from collections.abc import Callable, Collection, Sequence
from itertools import combinations, product
from pathlib import Path

from runner.config.catalog import entry_of
from runner.config.tree import get, under
from runner.errors import UserError, some
from runner.reports.runs import Record
from runner.status import SCORED
from runner.storage.directory import SWEEP_FILE
from runner.storage.ingredients import Sources, differing
from runner.terminal import command, shell_path

# These say how images are presented, so they cannot account for other images or labels.
_TRAINING_KEYS = ("batch_size", "eval_batch_size", "augment", "flip", "transforms", "crop_padding", "scale_range")
_SIZE_KEYS = ("image_size", "max_size", "eval_size", "eval_crop", "resize", "min_crop_area", "shrink", "channels")
_SPLITTING_KEYS = ("val_fraction", "split_by", "group_copies", "folds", "fold", "eval_subset")


class Unlike(UserError):
    """The runs were made from different data, weight files or code."""


def require_same_data(records: Sequence[Record]) -> None:
    """Raises Unlike if two scored runs had different data, and no data setting explains the difference."""
    scored = [record for record in records if record.status in SCORED and record.ingredients.data.splits]
    # Each pair holds a fingerprint of one part of the data, and the keys that cannot change that part.
    parts: list[tuple[Callable[[Record], object], Collection[str]]] = [
        (lambda record: record.ingredients.data.splits, ()),
        (lambda record: record.ingredients.data.closer, ()),
        (_training_data, ["eval_subset"]),
        (lambda record: record.ingredients.data.splits.get("test"), _SPLITTING_KEYS),
        (lambda record: get(record.meta, "data.unsplit"), _SPLITTING_KEYS),
        (lambda record: get(record.meta, "data.pool"), _SPLITTING_KEYS),
    ]
    for fingerprint_of, unrelated in parts:
        first_with: dict[str, Record] = {}
        for record in filter(fingerprint_of, scored):
            first = first_with.setdefault(_data_settings(record, unrelated), record)
            if fingerprint_of(first) != fingerprint_of(record):
                raise _other_data(first, record)


def require_same_sources(records: Sequence[Record]) -> None:
    """Raises Unlike if the runs of one arm were made with different code or weight files.

    A run that has no record of its code and weights is not checked.
    """
    distinct: dict[str, Record] = {}
    for record in records:
        if record.status in SCORED and (accepted := record.ingredients.accepted):
            distinct.setdefault(repr([accepted, [record.settings.get(key) for key in accepted[0].weights]]), record)
    for first, second in combinations(distinct.values(), 2):
        pairs = product(first.ingredients.accepted, second.ingredients.accepted)
        if names := min((_conflicts(first, second, *pair) for pair in pairs), key=len):
            raise Unlike(
                f"{_both(first, second)} would be pooled as one arm, but they were made with different {some(names)}. "
                f"{_how_to_redo(first, second)} If the edit cannot change a result, add allow_changes=true instead, "
                "which records that."
            )


def _conflicts(first: Record, second: Record, its: Sources, theirs: Sources) -> list[str]:
    """Returns the modules that differ, and the weight files that differ although their setting is the same."""
    weights = differing(its.weights, theirs.weights)
    return [
        *(f"weights ({key})" for key in weights if first.settings.get(key) == second.settings.get(key)),
        *(f"code ({module})" for module in differing(its.code, theirs.code)),
    ]


def _training_data(record: Record) -> list[str | None]:
    """Returns the fingerprints of all the training splits that the run has had, with the current one last."""
    return [*record.ingredients.earlier_data, record.ingredients.data.splits.get("train")]


def _data_settings(record: Record, unrelated: Collection[str]) -> str:
    """Returns the settings that choose the images and labels. A reader of the user's own may take a size."""
    is_builtin = entry_of("data", {"_target_": record.settings.get("data._target_")})
    ignored = [f"data.{name}" for name in (*_TRAINING_KEYS, *(_SIZE_KEYS if is_builtin else ()), *unrelated)]
    chosen = {
        key: value
        for key, value in record.settings.items()
        if under(key, "data", "task.iou_type") and not under(key, *ignored) and value is not None
    }
    return repr(sorted(chosen.items()))


def _other_data(first: Record, second: Record) -> Unlike:
    hint = ""
    if first.meta.get("runner_code") != second.meta.get("runner_code"):
        hint = " Different versions of the runner read it, which may be the cause."
    return Unlike(
        f"{_both(first, second)} were trained or scored on different data, although their data settings are the same, "
        f"so they cannot be compared.{hint} {_how_to_redo(first, second)}"
    )


def _both(first: Record, second: Record) -> str:
    return f"{shell_path(first.path)} and {shell_path(second.path)}"


def _how_to_redo(*records: Record) -> str:
    homes = dict.fromkeys(_home_of(record.path) for record in records)
    commands = " and ".join(f"`{command('resume', home, 'redo_stale=true')}`" for home in homes)
    return f"Compare only the runs that belong together, or train the stale ones again with {commands}."


def _home_of(run: Path) -> Path:
    """Returns the folder of the run's sweep, or the run's own folder if it is not in a sweep."""
    return run.parent if (run.parent / SWEEP_FILE).is_file() else run
