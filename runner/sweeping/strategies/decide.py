"""The strategy that adds seeds in rounds, drops the beaten arms, and stops when it has an answer."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from runner.errors import UserError, nearest, some
from runner.reports.arms import Arm, find_arm, fitting
from runner.reports.comparison import Comparison, compare_block, compare_runs
from runner.reports.runs import load_runs
from runner.stats.rounds import ALPHA, level_of_each
from runner.storage.directory import jobs_in, load_sweep
from runner.storage.records import Rounds
from runner.sweeping.blocks import blocks_of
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
        self._rounds = plan_rounds(plan, first_seed=plan.samples[0].config.seed)
        require_rivals(plan, self._rounds.across)
        self.most_runs = len(plan.samples) * self._rounds.seeds[-1]

    def run(self, dispatcher: Dispatcher) -> None:
        rounds = commit_rounds(self._rounds, self.plan, dispatcher.manifest, "run")
        trials = [Trial(point, method=describe_rounds(rounds)) for point in self.plan.samples]
        run_rounds(rounds, self.plan, dispatcher, trials, unbeaten_where_open)


def require_rivals(plan: Plan, across: Sequence[str] | None) -> None:
    if all(len(block) == 1 for block in blocks_of(plan, across)):
        why = ": data sets and the keys in decide.across are conditions, not competitors" if len(plan.arms) > 1 else ""
        raise UserError(f"There is nothing to decide between{why}. Add an axis, as in optimizer=sgd,adamw.")


def plan_rounds(plan: Plan, first_seed: int) -> Rounds:
    """Returns the rules that the sweep's `decide` section asks for."""
    if (section := plan.sections.decide) is None:
        raise UserError("This sweep needs a `decide` section. Start its file with `defaults: [decide]`.")
    axes = plan.axes.overrides.keys() - {"seed", "data.fold"}
    if unknown := [key for key in section.across if key not in axes]:
        raise UserError(
            f"decide.across names {unknown[0]}, which is not one of the axes that make this sweep's arms."
            f"{nearest(unknown[0], axes)} For example: model=mlp,small_cnn 'decide.across=[model]'"
        )
    seeds = sorted(set(section.seeds))
    rounds = Rounds(section.margin, seeds, None, first_seed, equivalence_seeds=section.equivalence_seeds)
    saved = _saved_rounds(plan)  # A sweep keeps the way of deciding that it began with.
    if not saved or saved.across is not None or section.across:
        rounds.across = section.across
    rounds.alpha = saved.alpha if saved and saved.seeds == seeds else level_of_each(seeds)

    blocks = blocks_of(plan, rounds.across)
    if any(len({(arm.config.monitor.metric, arm.config.monitor.mode) for arm in block}) > 1 for block in blocks):
        raise UserError("Arms that compete must have the same monitor.metric and monitor.mode, which decide.")
    if wanted := section.baseline:
        names = [[[point.arm] for point in block] for block in blocks]
        arms = next((own for own in names if fitting(own, wanted)), names[0])
        (rounds.baseline,) = arms[find_arm(arms, wanted, "decide.baseline")]
    return rounds


def _saved_rounds(plan: Plan) -> Rounds | None:
    """Returns the rules of the sweep that this command continues. If sweep.json is lost, its jobs know them."""
    if plan.samples[0].config.restart:
        return None
    if sweep := load_sweep(plan.directory):
        return sweep.rounds
    places = (job.meta().sweep for job in jobs_in(plan.directory))
    return next((place.rounds for place in places if place and place.rounds), None)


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
        hint = " `compare --margin` tries another margin." if "margin" in keys else ""
        raise UserError(
            f"This sweep began with {before}, and its error rates hold only for that. Choose another name, or add "
            f"allow_changes=true, which the verdict will mention.{hint}"
        )
    manifest.sweep.rounds = structs.replace(rounds, changed=is_changed or saved.changed)
    return manifest.sweep.rounds


def describe_rounds(rounds: Rounds) -> str:
    """Returns the sentences on the rounds for a paper's method. A single round needs none."""
    *first, last = rounds.seeds
    if not first:
        return ""
    shares = ALPHA / rounds.alpha if rounds.alpha else len(rounds.seeds)
    return (
        f"The arms were compared after {', '.join(map(str, first))} and {last} seeds, each time at the level "
        f"{ALPHA}/{shares:g}, which keeps all comparisons together within {ALPHA}. "
        "No seeds were added after the first answer."
    )


def unbeaten_where_open(comparison: Comparison) -> list[Arm]:
    """Returns the arms that need more seeds. Each block has its own rounds."""
    blocks = [block for block in comparison.blocks if block.decision.is_open]
    return [arm for block in blocks for arm in block.survivors if arm.label not in block.decision.resting]


def run_rounds(
    rounds: Rounds,
    plan: Plan,
    dispatcher: Dispatcher,
    trials: Sequence[Trial],
    going_on: Callable[[Comparison], list[Arm]],
) -> None:
    """Repeats the trials on more and more seeds, for as long as `going_on` names their arms.

    The trials hold each arm once for each fold.
    """
    tuned = {trial.point.arm: trial.tuned for trial in trials}
    arm_of: dict[Path, str] = {}
    done = dict.fromkeys(tuned, 0)  # each arm's number of seeds
    wanted = set(done)
    for count in rounds.seeds:
        # The jobs go seed by seed, so that a machine whose speed drifts is fair to every arm.
        batch = [
            replace(trial.on_seed(plan, rounds.first_seed + number), rounds=rounds)
            for number in range(count)
            for trial in trials
            if trial.point.arm in wanted and number >= done[trial.point.arm]
        ]
        done |= dict.fromkeys(wanted, count)
        outcomes = dispatcher.run(batch, superseding=lambda job: job.tuned != tuned.get(job.arm))
        require_ended(outcomes, "Not every run of this round has ended, so the next round waits.")
        arm_of |= {outcome.directory: trial.point.arm for outcome, trial in zip(outcomes, batch, strict=True)}
        if count == rounds.seeds[-1]:
            return
        runs = load_runs(list(arm_of))
        comparison = Comparison([compare_block(runs)], runs) if rounds.across is None else compare_runs(runs)
        if not (wanted := {arm_of[run.path] for arm in going_on(comparison) for run in arm.runs}):
            return
        among = f" for {some([arm for arm in done if arm in wanted])}" if len(wanted) < len(done) else ""
        log.info(f"After {count} seeds it is still open{among}.")
