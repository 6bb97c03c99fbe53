"""What the keys of every built-in task build on."""

import re
from typing import TYPE_CHECKING

from runner.config.keys import Section
from runner.errors import UserError

if TYPE_CHECKING:
    from runner.config.schema import Config


class TaskKeys(Section):
    def check_monitor(self, config: "Config", metrics: str, examples: str) -> None:
        """Refuses a monitored metric that the pattern `metrics` does not match. A subclass may score other things."""
        metric = config.monitor.metric
        if metric and config.entries.task.is_builtin and not re.fullmatch(rf"val(_ema)?/({metrics})", metric):
            raise UserError(f"monitor.metric={metric} is not a metric of this task. It has {examples}.")
