"""The speed-up in every form of the report."""

import csv
import json
import math
import re
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from runner.reports.claim_charts import overview_charts
from runner.reports.comparison import compare_runs
from runner.reports.document import as_document
from runner.reports.latex import as_latex
from runner.reports.question import Question
from runner.reports.runs import RunResult
from runner.status import Status
from runner.storage.records import Summary, SweepPlace
from support import cli
from support.records import record, save

pytestmark = [pytest.mark.quick, pytest.mark.charts]

BUDGETS = (100, 200, 400, 800)


def curves(root, **ratios):
    """Returns runs whose score grows with the logarithm of the steps. An arm needs `ratio` times fewer than `base`."""
    random, runs = np.random.RandomState(0), []
    for arm, ratio in {"base": 1, **ratios}.items():
        for steps in BUDGETS:
            for seed in range(4):
                score = 0.1 + 0.05 * math.log2(steps * ratio) + random.normal(0, 0.001)
                seconds = steps * (0.002 if arm == "base" else 0.003)
                run = record(arm, seed, score, seconds=seconds, **{"data.root": root, "trainer.max_steps": steps})
                run.summary.step, run.fingerprints["val"] = steps, root
                runs.append(run)
    return runs


def compared(runs, **question):
    return as_document(compare_runs(runs, Question(**question)))


def speedup_in(document, arm):
    return next(one["speedup"] for one in document["arms"] if one["label"] == f"model.name={arm}")


@pytest.mark.parametrize("metric", ["val/top1", "val/loss"])
def test_the_speedup_on_each_workload_and_by_geometric_mean(metric):
    document = compared(curves("x", new=1.5) + curves("y", new=3), metric=metric)
    found = speedup_in(document, "new")
    for one, truth in zip([found, *found["workloads"]], [4.5**0.5, 1.5, 3], strict=True):
        low, high = one["interval"]
        assert low < truth < high < 1.15 * low and one["ratio"] == pytest.approx(truth, rel=0.03)
    assert [(one["label"], one["step_cost"]) for one in found["workloads"]] == [
        ("data.root=x", pytest.approx(1.5)),
        ("data.root=y", pytest.approx(1.5)),
    ]
    assert speedup_in(document, "base")["ratio"] == 1 and len(document["blocks"]) == 8 and not document["warnings"]
    claim = document["claim"]
    assert (
        document["verdict"].split("\n")[-1] == claim and ". " not in claim and "step takes 1.5 times as long" in claim
    )
    # The baseline's score after 800 steps is the one that both reach.
    assert re.search(r"\(at 58\.\d%; " if metric == "val/top1" else r"\(at 0\.41\d; ", claim)
    assert re.search(r"needs 1\.\d\d times fewer steps on data.root=x .* and [23]\.\d\d times fewer steps on", claim)


def test_a_slower_arm_an_equal_one_and_one_beyond_the_budgets():
    document = compared(curves("x", slow=0.5, same=1, rapid=20))
    claim = document["claim"]
    assert re.search(r"slow needs (1\.9|2\.0)\d times more steps", claim) and "same needs neither" in claim
    beyond = speedup_in(document, "rapid")
    assert (beyond["ratio"], beyond["interval"]) == (None, [pytest.approx(8), None])
    assert "rapid needs at least 8.00 times fewer steps" in claim


def test_only_the_largest_budget_advises_on_more_seeds():
    blocks = compared(curves("x", same=1))["blocks"]
    assert [block["outcome"] for block in blocks] == ["undecided"] * 4
    assert ["It would take" in block["verdict"] for block in blocks] == [False, False, False, True]


def test_another_baseline_turns_the_ratio_over():
    assert speedup_in(compared(curves("x", new=2), baseline="new"), "base")["ratio"] == pytest.approx(0.5, rel=0.03)


def test_budgets_of_another_recipe_do_not_join_the_curve():
    def with_pilot(change):
        runs = curves("x", new=2)
        for run in runs:
            run.settings["scheduler.name"] = "wsd"
            if run.summary.step == 100:
                change(run)
        return compared(runs)

    def tuned(run):
        run.meta.sweep = SweepPlace("s", "", "final", {"lr_scale": 1.0})

    other = with_pilot(lambda run: run.settings.update({"scheduler.name": "cosine"}))
    assert [block["workload"] for block in other["blocks"]] == ["scheduler.name=cosine", *["scheduler.name=wsd"] * 3]
    assert [block["workload"] for block in with_pilot(tuned)["blocks"]] == [*["tuned=false"] * 3, "tuned=true"]
    warmed = with_pilot(lambda run: run.settings.update({"scheduler.warmup_steps": 5}))
    assert speedup_in(warmed, "new") == speedup_in(compared(curves("x", new=2)), "new")


def test_one_sweeps_budgets_stay_one_curve_when_a_setting_follows_the_length():
    runs = curves("x", new=2)
    for run in runs:
        run.settings["scheduler.period"], run.meta.sweep = run.summary.step, SweepPlace("s", "", "run")
    assert speedup_in(compared(runs), "new")["ratio"] == pytest.approx(2, rel=0.03)


def test_an_arm_with_another_lr_at_each_budget_is_said_to_have_it():
    runs = curves("x", new=2)
    for run in runs[16:]:
        run.settings["optimizer.lr"] = 1 / run.summary.step
    assert "budgets of model.name=new also differ in optimizer.lr" in compared(runs, by="model.name")["verdict"]


@pytest.mark.parametrize(("seeds", "why"), [(1, "one seed"), (4, "on 4 seeds, noise")])
def test_a_missing_speedup_has_its_true_reason(seeds, why):
    runs = [run for run in curves("x", new=2) if run.seed < seeds]
    for run in runs:
        run.summary.metrics["val/top1"] = 0.5 + run.seed / 100
    assert why in compared(runs)["claim"]


def test_one_sentence_keeps_one_direction():
    claim = compared(curves("x", new=2) + curves("y", new=2), baseline="new")["claim"]
    assert len(re.findall(r"(1\.9|2\.0)\d times more steps", claim)) == 3


def test_latex_holds_no_advice_and_no_key_for_the_budget():
    runs = curves("x", same=1)
    source = as_latex(compare_runs(runs))
    assert "It would take" in compared(runs)["blocks"][-1]["verdict"] and "It would take" not in source
    assert "Undecided" in source and r"max\_steps" not in source


def test_the_budget_may_be_named_as_a_condition():
    runs = curves("x", new=2)
    assert compared(runs, across="trainer.max_steps") == compared(runs)
    alone = compared(curves("x"), across="trainer.max_steps")
    assert (alone["outcome"], alone["claim"], len(alone["blocks"])) == ("none", None, 4)


def test_a_workload_that_an_arm_lacks_leaves_no_mean():
    document = compared(curves("x", new=2) + curves("y"))
    assert (speedup_in(document, "new")["ratio"], speedup_in(document, "new")["interval"]) == (None, [None, None])
    assert "unknown number of steps on data.root=y" in document["claim"] and "geometric" not in document["claim"]


def test_the_whole_verdict_says_what_is_still_missing_and_what_limits_it():
    runs = curves("x", new=2)
    assert "seeds alone" in compared(runs)["verdict"]
    verdict = compared([*runs, RunResult(Path("later"), Summary(Status.PENDING))])["verdict"]
    assert "\nSo far" in verdict and "No overall winner yet" in verdict and "1 pending" in verdict


def test_runs_that_stop_early_have_no_budget_to_compare():
    runs = curves("x", new=2)
    for run in runs:
        run.settings["monitor.patience"] = 2
    assert "no speed-up" in compared(runs)["claim"]


def saved(runs):
    folder = save(runs)
    for run in runs:  # The made-up histories end too early.
        with Path(folder, run.path, "metrics.jsonl").open("a") as history:
            print(json.dumps({"step": run.summary.step} | run.summary.metrics), file=history)
    return folder


def test_the_terminal_latex_csv_and_the_figure_agree():
    runs = curves("x", new=1.5) + curves("y", new=3)
    runs[-1].summary.status = Status.DIVERGED
    options = "--baseline base --latex t.tex --csv t.csv"
    result, document = cli("compare", saved(runs), *options.split()), compared(runs)
    found = speedup_in(document, "new")
    cells = [rf"{one['ratio']:.2f} \(\S+ to \S+\)" for one in [*found["workloads"], found]]
    assert re.search(rf"\nnew +{cells[0]} +3.0 +{cells[1]} +3.0 +{cells[2]}\n", result.out)
    assert "a run diverged: model.name=new on data.root=y at 800 steps" in result.out
    source = Path("t.tex").read_text()
    assert re.search(rf"new & {cells[0]} & 3.0 & {cells[1]} & 3.0 & {cells[2]} ", source)
    assert result.out.count("In this block") == 2 and "to reach" not in result.out
    assert re.search(
        r"\nmodel.name +100 steps +200 steps +400 steps +800 steps\n.*\nnew( +\S+ ± \S+ \(wins\)){4}\n", result.out
    )
    assert document["claim"] in result.out.splitlines() and document["claim"].replace("%", r"\%") in source
    row = next(row for row in csv.DictReader(Path("t.csv").read_text().splitlines()) if row["label"].endswith("new"))
    figures = [float(row[name]) for name in ("speedup", "speedup_low", "speedup_high", "mean_speedup", "step_seconds")]
    first = found["workloads"][0]
    assert figures == pytest.approx([first["ratio"], *first["interval"], found["ratio"], 0.003])


def drawn(comparison, name):
    from matplotlib.figure import Figure

    figure = Figure()
    next(chart for chart in overview_charts(comparison) if chart.name == name).draw(figure.subplots())
    return figure


@pytest.mark.parametrize(("metric", "level"), [("val/top1", 58.22), ("val/loss", 0.4178)])
def test_the_arrow_runs_from_the_baselines_steps_to_the_arms(metric, level):
    (axes,) = drawn(compare_runs(curves("x", new=2), Question(metric=metric)), "speedup").axes
    (arrow,) = [text for text in axes.texts if getattr(text, "arrow_patch", None)]
    assert [*arrow.xyann, *arrow.xy] == pytest.approx([800, level, 400, level], rel=0.03)


def test_the_tuning_figure_has_each_workloads_real_lrs():
    runs = []
    for root in "xy":
        for arm, lr in [("a", 0.1), ("b", 0.002)]:
            for scale, seed, score in [(0.1, 0, 0.5), (1, 0, 0.6), (3, 0, 0.8), (10, 0, 0.7), (3, 1, 0.79)]:
                run = record(arm, seed, score, **{"data.root": root, "optimizer.lr": lr, "lr_scale": scale})
                role = "final" if seed else "trial"
                run.meta.sweep, run.fingerprints["val"] = SweepPlace("s", arm, role, {"lr_scale": 1}), root
                runs.append(replace(run, role=role))
    panels = drawn(compare_runs(runs, Question(by="model.name")), "tuning").axes
    assert [axes.get_title() for axes in panels] == ["data.root=x", "data.root=y"]
    curve, ring = panels[1].lines[2:]
    assert curve.get_xydata().ravel() == pytest.approx([0.0002, 50, 0.002, 60, 0.006, 80, 0.02, 70])
    assert ring.get_xydata().ravel() == pytest.approx([0.006, 80])


def test_users_names_stay_text_in_the_figure_and_the_page():
    from runner.reports.charts import rendered
    from runner.reports.report import tables_as_html

    names = {"new": r"_$x^<b>&", "y": r"$\y$<i>"}
    comparison = compare_runs(curves("x", new=2) + curves("y", new=2), Question(label=names))
    figure = ElementTree.fromstring(rendered(overview_charts(comparison)[0], "svg"))
    page = ElementTree.fromstring(f"<div>{tables_as_html(comparison)}</div>")
    assert set(names.values()) <= set(figure.itertext()) & set(page.itertext())
