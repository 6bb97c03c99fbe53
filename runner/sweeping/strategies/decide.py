"""The strategy that adds seeds in rounds, drops the beaten arms, and stops when it has an answer."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from runner.errors import UserError, some
from runner.reports.arms import find_arm
from runner.reports.comparison import compare_block
from runner.reports.runs import load_runs
from runner.stats.rounds import ALPHA
from runner.storage.records import Rounds
from runner.sweeping.dispatcher import Dispatcher, Trial
from runner.sweeping.manifest import Manifest
from runner.sweeping.plan import Plan
from runner.sweeping.strategies.base import Strategy, require_ended

log = logging.getLogger(__name__)


class Decide(Strategy):
    name = "decide"
    sections = frozenset({"decide"})
    may_stop_early = True

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.refuse_axes(["seed"], "decide.seeds")
        if len(plan.arms) < 2:
            raise UserError("There is nothing to decide between. Add an axis, as in optimizer=sgd,adamw.")
        self._rounds = plan_rounds(plan, first_seed=plan.samples[0].config.seed)
        self.most_runs = len(plan.samples) * self._rounds.seeds[-1]

    def run(self, dispatcher: Dispatcher) -> None:
        rounds = commit_rounds(self._rounds, self.plan, dispatcher.manifest, "run")
        trials = [Trial(point, method=describe_rounds(rounds)) for point in self.plan.samples]
        run_rounds(rounds, self.plan, dispatcher, trials)


def plan_rounds(plan: Plan, first_seed: int) -> Rounds:
    """Returns the rules that the sweep's `decide` section asks for."""
    if (section := plan.sections.decide) is None:
        raise UserError("This sweep needs a `decide` section. Start its file with `defaults: [decide]`.")
    if len({(point.config.monitor.metric, point.config.monitor.mode) for point in plan.arms.values()}) > 1:
        raise UserError("Every arm must have the same monitor.metric and monitor.mode, which decide.")
    baseline, arms = None, list(plan.arms)
    if section.baseline:
        baseline = arms[find_arm([[arm] for arm in arms], section.baseline, "decide.baseline")]
    seeds = sorted(set(section.seeds))
    return Rounds(section.margin, seeds, baseline, first_seed, equivalence_seeds=section.equivalence_seeds)


def commit_rounds(rounds: Rounds, plan: Plan, manifest: Manifest, role: str) -> Rounds:
    """Records the rules, and returns them as recorded. `role` is that of the jobs that they judge.

    Rules that are chosen after seeing the scores would void the error rates, so a change is refused or marked.
    """
    saved = manifest.sweep.rounds or rounds
    fixed = ("margin", "seeds", "first_seed", "equivalence_seeds")
    keys = [key for key in fixed if getattr(saved, key) != getattr(rounds, key)]
    is_changed = bool(keys) and manifest.has_started(role)
    if is_changed and not plan.samples[0].config.allow_changes:
        before = ", ".join(f"{key}={getattr(saved, key)}" for key in keys).replace("first_seed", "the first seed")
        raise UserError(
            f"This sweep began with {before}, and its error rates hold only for that. Choose another name, or add "
            "allow_changes=true, which the verdict will mention. `compare --margin` tries another margin."
        )
    manifest.sweep.rounds = structs.replace(rounds, changed=is_changed or saved.changed)
    return manifest.sweep.rounds


def describe_rounds(rounds: Rounds) -> str:
    """Returns the sentences on the rounds for a paper's method. A single round needs none."""
    *first, last = rounds.seeds
    if not first:
        return ""
    return (
        f"The arms were compared after {', '.join(map(str, first))} and {last} seeds, each time at the level "
        f"{ALPHA}/{len(rounds.seeds)}. Beaten arms were dropped, and the sweep stopped at its first answer."
    )


def run_rounds(rounds: Rounds, plan: Plan, dispatcher: Dispatcher, trials: Sequence[Trial]) -> None:
    """Repeats the trials on more and more seeds until there is an answer. They hold each arm once for each fold."""
    tuned = {trial.point.arm: trial.tuned for trial in trials}
    arm_of: dict[Path, str] = {}
    done = 0
    for count in rounds.seeds:
        # The jobs go seed by seed, so that a machine whose speed drifts is fair to every arm.
        seeds = range(rounds.first_seed + done, rounds.first_seed + count)
        batch = [replace(trial.on_seed(plan, seed), rounds=rounds) for seed in seeds for trial in trials]
        outcomes = dispatcher.run(batch, superseding=lambda job: job.tuned != tuned.get(job.arm))
        require_ended(outcomes, "Not every run of this round has ended, so the next round waits.")
        arm_of |= {outcome.directory: trial.point.arm for outcome, trial in zip(outcomes, batch, strict=True)}
        comparison = compare_block(load_runs(list(arm_of)))
        if not comparison.decision.is_open:
            return
        survivors = {arm_of[run.path] for arm in comparison.survivors for run in arm.runs}
        dropped = list(dict.fromkeys(trial.point.arm for trial in trials if trial.point.arm not in survivors))
        beaten = f" Beaten and dropped: {some(dropped)}." if dropped else ""
        log.info(f"After {count} seeds it is still open.{beaten}")
        trials, done = [trial for trial in trials if trial.point.arm in survivors], count
