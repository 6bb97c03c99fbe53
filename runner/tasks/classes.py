"""Counts and checks the classes of any split whose labels name classes."""

from collections.abc import Mapping

import numpy as np

from runner.data.splits import Split
from runner.errors import Problem, some


class SplitWithClasses(Split):
    def summary(self) -> dict[str, dict[str, float]]:
        return {"per_class": dict(zip(self.classes, self.class_counts().tolist(), strict=True))}

    @classmethod
    def label_problems(cls, splits: Mapping[str, Split], has_own_validation: bool) -> list[Problem]:
        present = {name: split.class_counts() > 0 for name, split in splits.items()}
        if bare := [name for name in present if not present[name].any()]:
            return [Problem("error", f"The {name} split has no usable annotations.") for name in bare]
        if "train" not in splits:
            return []
        trained = present.pop("train")

        def named(marks: np.ndarray) -> str:
            return some([splits["train"].classes[index] for index in np.flatnonzero(marks)])

        if has_own_validation and "val" in present and not (trained & present["val"]).any():
            message = (
                f"No class of the val split ({named(present['val'])}) has a sample in training ({named(trained)}), so "
                "nothing that is scored can be learned. Name the classes alike in both splits."
            )
            return [Problem("error", message)]
        problems = []
        for name, scored in present.items():
            if (absent := trained & ~scored).any():
                message = f"The {name} split has no sample of {named(absent)}, so its score leaves them out."
                problems.append(Problem("info", message))
            if (unseen := scored & ~trained).any():
                message = (
                    f"The {name} split has {named(unseen)}, of which training has no sample, so they count as missed."
                )
                problems.append(Problem("info", message))
        return problems
