"""Seeds in rounds: beaten arms are dropped, and the sweep stops when it knows."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from runner.config import rules
from runner.config.tree import Settings, get
from runner.errors import UserError, some
from runner.reports.comparison import compare_runs, find_arm
from runner.reports.runs import load_records
from runner.status import SCORED
from runner.storage.records import Rounds
from runner.sweeping.launching import Dispatcher, Trial
from runner.sweeping.plan import Plan, Point
from runner.sweeping.strategies.base import Strategy

log = logging.getLogger(__name__)

_RULES = {
    "margin": rules.optional(rules.positive),
    "seeds": rules.list_of(rules.whole(2), 1),
    "baseline": rules.optional(rules.text),
}


class Decide(Strategy):
    is_adaptive = True
    _role, _seed_offset = "run", 0

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.refuse_axes({"seed"}, "decide.seeds")
        arms, self._rounds = self.arms, self.options("decide", _RULES)
        if len(arms) < 2 and type(self) is Decide:
            raise UserError("There is nothing to decide between. Add an axis, as in optimizer=sgd,adamw.")
        if len({(arm.config.monitor.metric, arm.config.monitor.mode) for arm in arms}) > 1:
            raise UserError("Every arm must have the same monitor.metric and monitor.mode, which decide.")
        self._rounds |= {
            "seeds": sorted(set(self._rounds["seeds"])),
            "first_seed": arms[0].config.seed + self._seed_offset,
        }
        if wanted := self._rounds["baseline"]:
            self._rounds["baseline"] = arms[find_arm([[arm.arm] for arm in arms], wanted, "decide.baseline")].arm

    @staticmethod
    def applies(plan: Plan) -> bool:
        return "decide" in plan.sections

    @property
    def most_runs(self) -> int:
        return len(self.plan.samples) * self._rounds["seeds"][-1]

    def run(self, dispatcher: Dispatcher) -> None:
        self.fix_the_rounds(dispatcher)
        self.run_rounds(dispatcher, [{} for _ in self.arms])

    def fix_the_rounds(self, dispatcher: Dispatcher) -> None:
        """Looks or a margin that are chosen after seeing the scores would void the error rates."""
        saved = asdict(dispatcher.manifest.sweep.rounds or Rounds(**self._rounds))
        changed = [key for key in ("margin", "seeds", "first_seed") if saved[key] != self._rounds[key]]
        if changed and dispatcher.manifest.has_started(self._role):
            if not self.plan.samples[0].config.allow_changes:
                before = ", ".join(f"{key}={saved[key]}" for key in changed).replace("first_seed", "the first seed")
                raise UserError(
                    f"This sweep began with {before}, and its error rates hold only for that. Choose another name, or "
                    "add allow_changes=true, which the verdict will mention. `compare --margin` tries another margin."
                )
            saved["changed"] = True
        self._rounds |= {"changed": True} if saved.get("changed") else {}
        dispatcher.manifest.sweep.rounds = Rounds(**self._rounds)

    def run_rounds(self, dispatcher: Dispatcher, tuned: Sequence[Mapping[str, Any]]) -> None:
        """`tuned` holds the values that each arm runs with."""
        arms, first, done = self.arms, self._rounds["first_seed"], 0
        alive = list(range(len(arms)))
        arm_of: dict[Path, int] = {}
        wanted = {arm.arm: dict(values) for arm, values in zip(arms, tuned, strict=True)}
        for look in self._rounds["seeds"]:
            # Seed by seed, so that a machine whose speed drifts is fair to every arm.
            seeds = range(first + done, first + look)
            places = [(index, job, seed) for seed in seeds for index in alive for job in self.folds[arms[index].arm]]
            trials = [self._trial(job, tuned[index], seed) for index, job, seed in places]
            outcomes = dispatcher.run(trials, lambda job: job.get("tuned") != wanted.get(job["arm"]))
            if any(outcome.status not in SCORED for outcome in outcomes):
                log.warning("Not every run of this round has ended, so the next round waits.")
                return
            arm_of |= {outcome.directory: index for outcome, (index, *_) in zip(outcomes, places, strict=True)}
            comparison = compare_runs(load_records(list(arm_of)))
            if not comparison.decision.is_open:
                return
            survivors = [comparison.arm(label) for label in comparison.decision.survivors]
            left = {arm_of[record.path] for arm in survivors for record in arm.records}
            dropped = [arms[index].arm for index in alive if index not in left]
            log.info(
                f"After {look} seeds it is still open.{f' Beaten and dropped: {some(dropped)}.' if dropped else ''}"
            )
            alive, done = sorted(left), look

    def _trial(self, arm: Point, tuned: Mapping[str, Any], seed: int) -> Trial:
        untuned: Settings = {key: get(arm.config.settings, key) for key in tuned}
        return Trial(
            self.plan.variant(arm, {**tuned, "seed": seed}, ["seed"]), self._role, untuned, Rounds(**self._rounds)
        )
