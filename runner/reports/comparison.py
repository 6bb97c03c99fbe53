"""Compares runs block by block, and says what holds in all the blocks together."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from runner.errors import UserError, nearest, some
from runner.reports.alike import require_same_data, require_same_sources
from runner.reports.arms import Arm, find_arm, fitting, label_of
from runner.reports.block import Block, Standing, judge_block, shared_rounds
from runner.reports.conditions import Workload, sort_runs
from runner.reports.question import Question
from runner.reports.runs import RunResult
from runner.reports.scores import choose_measure
from runner.stats.rounds import Finding
from runner.status import ENDED, Status


@dataclass(eq=False)
class Comparison:
    """The answer to one question about one set of runs. Every table, chart and sentence is a function of it."""

    blocks: list[Block]  # workload by workload, each with its shortest budget first
    runs: list[RunResult]
    baseline: str | None = None  # the label of the arm that differences and speed-ups are taken from

    @cached_property
    def workloads(self) -> dict[str, list[Block]]:
        """The blocks of each workload. If there is only one workload, its label is empty."""
        found: dict[str, list[Block]] = {}
        for block in self.blocks:
            found.setdefault(block.workload, []).append(block)
        return found

    @property
    def longest(self) -> list[Block]:
        """Each workload's block with the largest budget."""
        return [blocks[-1] for blocks in self.workloads.values()]

    @cached_property
    def arms(self) -> dict[str, list[Arm]]:
        """What each arm ran in the blocks that have it. Those with the most wins, and then ties, come first."""
        found: dict[str, list[Arm]] = {}
        for block in self.blocks:
            for arm in block.arms:
                found.setdefault(arm.label, []).append(arm)
        ranks = {label: [-len(self.where(label, one)) for one in (Standing.WINS, Standing.TIES)] for label in found}
        return dict(sorted(found.items(), key=lambda item: ranks[item[0]]))

    @property
    def has_rivals(self) -> bool:
        """Whether two arms meet in any block."""
        return any(len(block.arms) > 1 for block in self.blocks)

    def where(self, label: str, standing: Standing) -> list[Block]:
        return [block for block in self.blocks if block.standing(label) is standing]

    def gathered(self, sentences_of: Callable[[Block], Iterable[str]]) -> list[str]:
        """Returns each of the blocks' sentences once. One that does not hold for them all starts with where it does."""
        places: dict[str, list[str]] = {}
        for block in self.blocks:
            for sentence in dict.fromkeys(sentences_of(block)):
                places.setdefault(sentence, []).append(block.title)
        return [
            sentence if len(labels) == len(self.blocks) else f"On {some(labels, 3)}: {sentence}"
            for sentence, labels in places.items()
        ]

    @cached_property
    def finding(self) -> Finding:
        """An arm wins, or arms are equivalent, only if that holds in each block and against every arm.

        That needs no correction for the number of blocks, because every test must pass.
        """
        findings = {block.decision.finding for block in self.blocks}
        if len(findings) > 1 or (findings != {Finding.NONE} and any(block.absent for block in self.blocks)):
            return Finding.UNDECIDED
        (finding,) = findings
        needed = {Finding.WINNER: 1, Finding.EQUIVALENT: 2}.get(finding, 0)
        return finding if len(self.unbeaten) >= needed else Finding.UNDECIDED

    @property
    def unbeaten(self) -> list[str]:
        """The arms that win or tie in every block."""
        kept = (Standing.WINS, Standing.TIES)
        return [label for label in self.arms if all(block.standing(label) in kept for block in self.blocks)]

    @property
    def winner(self) -> str | None:
        return self.unbeaten[0] if self.finding is Finding.WINNER else None

    @property
    def unscored(self) -> list[RunResult]:
        """The runs, apart from tuning trials, that have failed or have yet to end."""
        return [run for run in self.runs if run.status not in ENDED and not run.is_trial]

    @property
    def troubled(self) -> list[RunResult]:
        """The runs that have not finished, apart from diverged and pruned trials, which are normal in tuning."""
        return [run for run in self.runs if run.status not in (ENDED if run.is_trial else (Status.FINISHED,))]


def compare_runs(runs: Sequence[RunResult], question: Question | None = None) -> Comparison:
    question = question or Question()
    return _compare(runs, question, _workloads(runs, question))


def compare_block(runs: Sequence[RunResult]) -> Block:
    """Compares all the runs with each other, whatever their conditions. A sweep with no `across` in its rules does."""
    started = [run for run in runs if run.settings]
    return _compare(runs, Question(), sort_runs(started, split=None, crossing=False)).blocks[0]


def _workloads(runs: Sequence[RunResult], question: Question) -> list[Workload]:
    started = [run for run in runs if run.settings]
    plans = [run.sweep.rounds for run in started if run.sweep.rounds]
    planned = [key for rounds in plans for key in rounds.across or () if key not in question.arm_keys]
    return sort_runs(
        started,
        question.arm_keys,
        list(dict.fromkeys([*planned, *question.block_keys])),
        split=None if any(run.rescoring for run in runs) else question.split,
        crossing=not plans or any(rounds.across is not None for rounds in plans),
    )


def _compare(runs: Sequence[RunResult], question: Question, workloads: list[Workload]) -> Comparison:
    arms = [arm for workload in workloads for arm in workload.arms]
    is_rescored = any(run.rescoring for run in runs)  # What is then compared is the models, however they were made.
    if not is_rescored:
        require_same_data(_runs_of(arms))
    _rename(workloads, question.labels)
    baseline = _baseline(workloads, question.baseline, runs)
    labels = dict.fromkeys(arm.label for arm in arms)
    placed = {run.path for run in _runs_of(arms)}
    loose = [run for run in runs if run.path not in placed]

    blocks = []
    for workload in workloads:
        members = _runs_of(workload.arms)
        for alike in [arm.runs for arm in workload.arms] if is_rescored else [members]:
            require_same_sources(alike)
        measure = choose_measure(members or [run for run in runs if run.settings], question)
        for budget, own in workload.budgets:
            block = judge_block(own, [*_runs_of(own), *_likely_in(own, arms, loose)], measure, question)
            block.workload, block.budget = workload.label, budget
            block.baseline = block.arm(baseline) if baseline else None
            blocks.append(block)
    comparison = Comparison(blocks, list(runs), baseline)
    if comparison.has_rivals:
        for block in blocks:
            block.absent = [label for label in labels if not block.arm(label)]
            block.is_short = block is not comparison.workloads[block.workload][-1]
    for colour, same in enumerate(comparison.arms.values()):
        for arm in same:
            arm.colour = colour
    if len(blocks) > 1:
        _give_suffixes(blocks)
    return comparison


def _runs_of(arms: Sequence[Arm]) -> list[RunResult]:
    return [run for arm in arms for run in arm.runs + arm.trials]


def _likely_in(own: Sequence[Arm], every: Sequence[Arm], loose: Sequence[RunResult]) -> list[RunResult]:
    """Returns those of the runs in no arm that may belong to the block with the arms `own`.

    Of a job that has yet to start, only its sweep's name for its arm is known. If that name is new, it may be in any.
    """
    here, known = ({(run.path.parent, run.sweep.arm) for run in _runs_of(arms)} for arms in (own, every))
    elsewhere = known - here
    return [run for run in loose if (run.path.parent, run.sweep.arm) not in elsewhere]


def _rename(workloads: Sequence[Workload], labels: Mapping[str, str] | Sequence[str]) -> None:
    """Gives arms and workloads the user's names. In OLD=NEW both may hold `=`, and the longest OLD that fits counts."""
    groups: dict[str, list[Arm]] = {}
    for arm in (arm for workload in workloads for arm in workload.arms):
        groups.setdefault(arm.label, []).append(arm)
    named = [workload for workload in workloads if workload.label]
    arm_names = [[label, label_of(same[0].parts)] for label, same in groups.items()]
    workload_names = [[workload.label] for workload in named]
    for given in labels:
        if isinstance(labels, Mapping):
            readings = [(given, labels[given])]
        else:
            readings = [(given[: sign.start()], given[sign.end() :]) for sign in re.finditer("=", given)][::-1]
        if not (readings := [(old, new) for old, new in readings if old.strip() and new.strip()]):
            raise UserError(f"--label {given!r} needs the old name and the new one, as in --label adamw=AdamW.")
        old, new = next((pair for pair in readings if fitting(arm_names + workload_names, pair[0])), ("", ""))
        if not old:
            known = [names[0] for names in arm_names + workload_names]
            hint = nearest(readings[0][0], known)
            raise UserError(f"--label {given!r} fits no arm or workload.{hint} Choose from: {some(known, 20)}.")
        if fitting(workload_names, old):
            named[find_arm(workload_names, old, "--label")].name = new
        if fitting(arm_names, old):
            for arm in list(groups.values())[find_arm(arm_names, old, "--label")]:
                arm.name = new
    for names in ([same[0].label for same in groups.values()], [workload.label for workload in named]):
        if twice := [name for name, count in Counter(names).items() if count > 1]:
            raise UserError(f"--label gives two things the name {twice[0]!r}. To pool arms, use --by.")


def _baseline(workloads: Sequence[Workload], wanted: str | None, runs: Sequence[RunResult]) -> str | None:
    """Returns the label of the arm that the user or the sweep chose. A speed-up needs one, and takes the first arm."""
    arms = [arm for workload in workloads for arm in workload.arms]
    names: dict[str, list[str]] = {}
    for arm in arms:
        names.setdefault(arm.label, []).extend(arm.names)
    labels = list(names)
    if wanted:
        return labels[find_arm(list(names.values()), wanted, "--baseline")]
    planned = shared_rounds([run for arm in arms for run in arm.runs]).baseline
    if planned and len(found := fitting(list(names.values()), planned)) == 1:
        return labels[found[0]]
    if any(len(workload.budgets) > 1 for workload in workloads):
        label_at = {run.path: arm.label for arm in arms for run in arm.runs}
        return next((label_at[run.path] for run in runs if run.path in label_at), None)
    return None


def _give_suffixes(blocks: Sequence[Block]) -> None:
    """Gives each block what tells its tables and figures from the others', in letters that any file system takes."""
    stems = ["-".join(re.findall("[a-z0-9]+", block.label.lower()))[:60] for block in blocks]
    for number, (block, stem) in enumerate(zip(blocks, stems, strict=True), 1):
        block.suffix = f"-{stem}" if all(stems) and len(set(stems)) == len(stems) else f"-{number}"
