from typing import Any  # TRANSITION

from runner.tasks.multilabel import split

TagSplit: Any = split.TagSplit
