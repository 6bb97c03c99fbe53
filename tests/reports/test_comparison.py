import csv
import re
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from runner.errors import UserError
from runner.reports.comparison import compare_runs
from runner.reports.document import as_document
from runner.reports.question import Question
from runner.storage.ingredients import Ingredients, Sources
from runner.storage.records import SweepPlace
from support import cli, refused
from support.records import CLEAR, record, records, save, with_images

pytestmark = [pytest.mark.quick, pytest.mark.charts]

NOISE = np.tile([0.001, -0.002, 0.0005, 0.0015, -0.001], 4)


def compared(runs, **question):
    return as_document(compare_runs(runs, Question(**question)))


def test_a_clear_winner_in_either_direction():
    assert compared(records(CLEAR))["winner"] == compared(records(CLEAR), metric="val/loss")["winner"] == "model.name=a"
    assert compared(records(CLEAR, metric="val/gap", mode="min"))["winner"] == "model.name=b"


def test_the_document_holds_what_scipy_gives():
    document = compared(records(CLEAR), baseline="b")
    a, _, b = document["arms"]
    assert a["difference_interval"] == pytest.approx(stats.ttest_rel(CLEAR["a"], CLEAR["b"]).confidence_interval())
    assert (a["difference"], b["difference"], a["sd"]) == pytest.approx((0.096, 0, np.std(CLEAR["a"], ddof=1)))
    assert b["p"] == pytest.approx(stats.ttest_rel(CLEAR["a"], CLEAR["b"]).pvalue)
    assert [document[key] for key in ("outcome", "margin", "bound", "counts_images")] == ["winner", 0.01, 0, False]
    assert document["verdict"].startswith(
        "model.name=a wins: it beats model.name=c by 5.0 points (95% interval 3.8 to 6.2)"
    )
    assert "seeds alone" in document["verdict"]


def test_pairing_sees_through_the_seeds_own_noise_and_a_small_lead_is_said_to_be_small():
    document = compared(records({"a": [0.505, 0.706, 0.9055], "b": [0.5, 0.7, 0.9]}))
    assert document["winner"] == "model.name=a" and "less than the margin of 1.0 points" in document["verdict"]


def test_equivalence_is_two_one_sided_tests():
    runs = records({"a": 0.8 + NOISE, "b": 0.7998 + NOISE[::-1]})
    within = stats.ttest_rel(0.8 + NOISE, 0.7998 + NOISE[::-1]).confidence_interval(0.9)
    assert [compared(runs, margin=within.high * factor)["outcome"] for factor in (0.99, 1.01)] == [
        "undecided",
        "equivalent",
    ]
    assert compared(runs)["bound"] == pytest.approx(-within.low)
    assert compared(runs, metric="val/loss")["margin"] is None


@pytest.mark.parametrize(("seeds", "outcome"), [(5, "undecided"), (19, "undecided"), (20, "equivalent")])
def test_equivalence_needs_enough_seeds_to_have_met_a_rare_bad_run(seeds, outcome):
    runs = records({"a": 0.8 + NOISE, "b": (0.7998 + NOISE[::-1])[:seeds]})
    document = compared(runs)
    assert (document["outcome"], "decide" in document["verdict"]) == (outcome, outcome == "undecided")
    assert outcome == "equivalent" or "about 20 seeds" in document["verdict"]
    for run in runs:  # Stored runs keep their verdict.
        run.meta.defaults_revision = 2
    assert compared(runs)["outcome"] == "equivalent"


def test_an_equivalence_near_a_perfect_score_gives_the_scale_and_no_warning():
    near, far = (compared(records({"a": top + NOISE, "b": top + NOISE[::-1]})) for top in (0.998, 0.8))
    assert (near["outcome"], near["warnings"]) == ("equivalent", [])
    assert "0.2 points short" in near["verdict"] and "short" not in far["verdict"]


def test_equivalence_is_quoted_with_the_speed():
    runs = [record("slow", seed, 0.8 + noise, seconds=13 + seed % 5 / 10) for seed, noise in enumerate(NOISE)]
    runs += [record("fast", seed, 0.7998 + noise, seconds=10 + seed % 5 / 10) for seed, noise in enumerate(NOISE[::-1])]
    quote = "model.name=fast is within 0.2 points of model.name=slow, and 1.3 times as fast"
    assert f"{quote}." in compared(runs)["verdict"]
    runs[-1].meta.emulated = True
    assert f"{quote} on this CPU, which emulates" in compared(runs)["verdict"]
    assert re.search(r"fast +10\.2\* .*\n.*\n\* This CPU emulates", cli("compare", save(runs)).out)
    runs[0].meta.threads = 8
    assert "times as" not in compared(runs)["verdict"]


def test_time_to_reach_the_baselines_score():
    # Each made-up history gains 0.05 a step, for nine steps.
    runs = records({"a": [0.9] * 3}, seconds=18) + records({"b": [0.79] * 3, "c": [0.5] * 3}, seconds=9)
    arms = cli("compare", save(runs), "--baseline", "model.name=b", "--json").json["arms"]
    assert [arm["reach"] for arm in arms] == [
        {"runs": 3, "seconds": pytest.approx(14)},
        {"runs": 3, "seconds": pytest.approx(9)},
        {"runs": 0, "seconds": None},
    ]


def test_the_luck_of_the_images_names_no_winner_and_asks_for_more_of_them():
    random = np.random.RandomState(3)
    own = random.rand(2, 1, 200) < 0.7  # each arm has its own lucky images
    right = own ^ (random.rand(2, 10, 200) < 0.01)
    runs = with_images("a", right[0]) + with_images("b", right[1])
    document = compared(runs)
    assert (document["outcome"], document["counts_images"]) == ("undecided", True)
    assert re.search(r"More seeds would not tell.* about [\d,]+ validation images in place of 200", document["verdict"])
    low, high = document["arms"][0]["interval"]
    assert high - low == pytest.approx(2 * 2 * (0.7 * 0.3 / 200) ** 0.5, rel=0.25)
    vars(runs[0])["jackknife"] = {}
    assert [compared(runs)[key] for key in ("outcome", "counts_images")] == ["winner", False]


def test_the_last_step_decides_unless_asked_or_stopping_early():
    def arms(**settings):
        often = [
            record("a", s, 0.8 + n, best=0.83 + n, **{"trainer.eval_every_epochs": 1}, **settings)
            for s, n in enumerate(NOISE)
        ]
        return often + records({"b": 0.8 + NOISE}, **{"trainer.eval_every_epochs": 9}, **settings)

    assert compared(arms())["outcome"] == "equivalent"
    asked = compared(arms(), at="best")
    assert asked["outcome"] == "winner" and "evaluated from 1 to 9 times" in asked["warnings"][0]
    stopping = compared(arms(**{"monitor.patience": 3}))
    assert (stopping["outcome"], stopping["arms"][0]["mean"]) == ("none", pytest.approx(0.83))
    assert "best of 9 evaluations" in stopping["verdict"] and "--at last" in stopping["verdict"]


def test_arms_that_stop_early_by_one_rule_are_ranked_however_long_they_train():
    runs = records(CLEAR, **{"monitor.patience": 3})
    for run in runs[:5]:
        run.summary.metrics["epoch"] = 30
    assert [compared(runs)[key] for key in ("winner", "warnings")] == ["model.name=a", []]


def test_a_loss_that_is_not_finite_counts_against_its_arm():
    runs = records(CLEAR)
    runs[0].summary.metrics["val/loss"] = None
    scores = {arm["label"]: arm["scores"] for arm in compared(runs, metric="val/loss")["arms"]}
    assert scores["model.name=a"][0] > max(scores["model.name=b"].values())


def test_an_arm_is_scored_by_the_weights_that_suit_it_not_run_by_run():
    runs = records({"a": [0.8, 0.9, 0.8]})
    for run, value in zip(runs, [0.9, 0.8, 0.9], strict=True):
        run.summary.metrics["val_ema/top1"] = value
    assert compared(runs)["arms"][0]["scores"] == {0: 0.9, 1: 0.8, 2: 0.9}


def test_the_test_split_stands_beside_the_verdict():
    runs = [record(arm, s, v, test=1.7 - v) for arm in "ab" for s, v in enumerate(CLEAR[arm])]
    document = compared(runs)
    assert (
        document["winner"] == "model.name=a"
        and "test split disagrees: there model.name=b is ahead by 9.6" in document["verdict"]
    )
    assert document["arms"][1]["test"]["difference"] == pytest.approx(0.096)


def test_no_winner_from_one_seed_noise_or_a_lucky_tie():
    assert "one seed" in (lone := compared(records({"a": [0.99], "b": [0.1]})))["verdict"] and lone["winner"] is None
    one_image = records({"a": [0.91, 0.93, 0.92], "b": [0.90, 0.92, 0.91]})
    for run in one_image:
        run.images["val"] = 100
    assert compared(one_image)["winner"] is None


def test_the_seeds_that_it_asks_for_give_about_80_percent_power():
    verdict = compared(records({"a": [0.49, 0.51, 0.53], "b": [0.5] * 3}), margin=0.001)["verdict"]
    seeds = int(re.search(r"not distinguishable.*about (\d+) seeds", verdict).group(1))
    samples = np.random.RandomState(0).normal(0.5, 1, (4000, seeds))
    assert 0.77 < (stats.ttest_1samp(samples, 0, axis=1).pvalue < 0.05).mean() < 0.87


def test_the_verdicts_bound_is_the_end_of_the_tables_interval():
    document = compared(records({"a": [0.455, 0.535], "b": [0.24, 0.27]}))
    high = stats.ttest_rel([0.24, 0.27], [0.455, 0.535]).confidence_interval().high
    assert f"by more than {100 * high:.1f} points" in document["verdict"]


def test_losses_have_the_same_decimals_and_one_evaluation_gives_no_time_to_reach():
    folder = save(records({"a": [0.9, 0.91], "b": [0.72, 0.72]}))
    text = cli("compare", folder, "--metric", "val/loss").out
    assert re.search(r"\na +2 +0\.0950 +0\.0071 .*\nb +2 +0\.2800 +0\.0000 +\+0\.1850 ", text)
    assert "to reach" in cli("compare", folder).out
    for history in Path(folder).glob("*/metrics.jsonl"):
        history.write_text(history.read_text().splitlines(keepends=True)[-1])
    assert "to reach" not in cli("compare", folder).out


def test_tuned_runs_are_not_pooled_with_plain_ones():
    runs = records({"a": CLEAR["a"]}, lr_scale=30.0) + records({"a": CLEAR["b"]})
    for run in runs[:5]:
        run.meta.sweep = SweepPlace("s", "", "final", {"lr_scale": 1.0})
    assert [arm["label"] for arm in compared(runs)["arms"]] == ["tuned=true", "tuned=false"]


def test_two_seeds_give_no_count_of_seeds_or_images():
    assert "would take about" not in compared(records({"a": [0.455, 0.535], "b": [0.44, 0.47]}))["verdict"]


def test_edges_of_the_verdict():
    diverged = compared(records({"a": [0.5] * 2, "b": [0.5] * 2}, status="diverged"))
    assert (diverged["outcome"], diverged["verdict"][:30]) == ("none", "No verdict: every run diverged")
    level = compared(records({"a": [0.5, 1.0], "b": [1.0, 0.5]}))
    assert "is level with" in level["verdict"] and level["arms"][0]["interval"] == (0, 1)
    assert compared(records({"a": [0.5, 0.6]}))["outcome"] == "none"


def test_equal_accuracies_do_not_claim_certainty():
    runs = records({"a": [0.9] * 3})
    for run in runs:
        run.images["val"] = 100
    rounding = stats.uniform(scale=0.01).std()
    assert compared(runs)["arms"][0]["interval"] == pytest.approx(stats.t.interval(0.95, 2, 0.9, rounding / 3**0.5))


def test_divergence_counts_against_an_arm_and_stays_in_sight():
    runs = records(CLEAR)
    runs[0], runs[6] = record("a", 0, 0.99, "diverged"), record("b", 1, 0.99, "failed")
    document = cli("compare", save(runs), "--json", "--csv", "arms.csv").json
    assert {arm["label"][-1]: (arm["n"], arm["diverged"]) for arm in document["arms"]} == {
        "c": (5, 0),
        "b": (4, 0),
        "a": (5, 1),
    }
    assert document["winner"] is None and [Path(path).name for path in document["failed"]] == ["1-a-0", "1-b-1"]
    first = next(csv.DictReader(Path("arms.csv").read_text().splitlines()))
    assert float(first["mean"]) == pytest.approx(np.mean(CLEAR["c"]))
    assert compared(runs, metric="val/loss")["arms"][0]["label"] == "model.name=c"  # a led before it diverged


@pytest.mark.parametrize("count", range(1, 6))
@pytest.mark.parametrize("metric", ["val/top1", "val/loss"])
def test_diverging_never_saves_a_losing_arm(count, metric):
    runs = records({"a": CLEAR["a"], "b": CLEAR["b"]})
    runs[5 : 5 + count] = [record("b", seed, 0.5, "diverged") for seed in range(count)]
    assert compared(runs, metric=metric)["winner"] == "model.name=a"


def test_a_copied_run_is_no_further_seed():
    twins = compared(records({"a": [0.9], "b": [0.8]}) * 5)
    assert twins["winner"] is None and twins["arms"][0]["scores"] == {0: 0.9}


def test_how_a_split_was_chosen_makes_no_arm_where_it_changed_nothing():
    runs = []
    for root in ("one", "two"):
        for seed, how in enumerate(["path", "content"]):
            runs.append(record("a", seed, 0.5, **{"data.root": root, "data.split_by": how}))
            runs[-1].fingerprints["val"] = root
    assert {arm["label"]: arm["n"] for arm in compared(runs)["arms"]} == {"data.root=one": 2, "data.root=two": 2}


def test_plain_steps_names_an_arm_only_if_one_optimizer_ran_both_ways():
    def labels(*arms):
        runs = [
            run
            for target, plain in arms
            for run in records({"a": CLEAR["a"]}, **{"optimizer._target_": target, "trainer.plain_steps": plain})
        ]
        return {arm["label"] for arm in compared(runs)["arms"]}

    assert labels(("mine", True), ("adamw", False)) == {"optimizer._target_=mine", "optimizer._target_=adamw"}
    assert labels(("mine", True), ("mine", False)) == {"trainer.plain_steps=true", "trainer.plain_steps=false"}


@pytest.mark.parametrize("cross_fitted", [True, False])
def test_a_validation_f1_is_warned_of_unless_its_thresholds_were_cross_fitted(cross_fitted):
    runs = records(CLEAR, metric="val/macro_f1", **{"task.cross_fit_thresholds": cross_fitted})
    for run in runs:
        run.summary.metrics["val/mAP"] = 0.5
    assert len(compared(runs)["warnings"]) == (0 if cross_fitted else 1)


def test_by_says_what_else_differs_between_its_arms():
    runs = records({"a": CLEAR["a"]}, **{"trainer.epochs": 9}) + records({"b": CLEAR["b"]}, **{"trainer.epochs": 3})
    document = cli("compare", save(runs), "--by", "trainer.epochs", "--json").json
    assert [arm["label"] for arm in document["arms"]] == ["trainer.epochs=9", "trainer.epochs=3"]
    assert ["model.name" in warning for warning in document["warnings"]] == [True]


def test_arms_that_ran_two_versions_of_one_module_are_refused_unless_that_was_allowed():
    runs = records({"a": CLEAR["a"], "b": CLEAR["b"]})
    old, new = (Sources(code={"mine": digest}) for digest in "01")
    for run in runs:
        vars(run)["ingredients"] = Ingredients(made_with=old if run.settings["model.name"] == "a" else new)
    with pytest.raises(UserError, match=r"code \(mine\).*allow_changes"):
        compared(runs)
    for run in runs[:5]:
        vars(run)["ingredients"] = Ingredients(made_with=old, allowed=[new])
    assert [compared(runs)[key] for key in ("winner", "warnings")] == ["model.name=a", []]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--by colour", "no such setting"),
        ("--metric x", "No run has"),
        ("--baseline z", "fits 0 arms"),
        ("--margin 0", "above 0"),
        ("--margin 2", "2 points is 0.02"),
        ("--html paper.pdf", "writes a .html file"),
    ],
)
def test_bad_options_are_refused(options, message):
    assert message in refused("compare", save(records(CLEAR)), *options.split()) and not Path("paper.pdf").exists()


def grid(interaction):
    noise = np.random.RandomState(0).normal(0, 0.002, (2, 2, 5))
    scores = 0.7 + noise + np.array([[0, 0.02], [0.05, 0.07 + interaction]])[..., None]
    places = [(a, b, seed) for a in (0, 1) for b in (0, 1) for seed in range(5)]
    return scores, [record("pq"[a], seed, scores[a, b, seed], **{"task.x": b}) for a, b, seed in places]


def test_main_effects_are_paired_contrasts_and_an_interaction_is_noted():
    scores, runs = grid(0)
    document = compared(runs, baseline="p 0")
    for effect, by_level in zip(document["effects"], (scores.mean(axis=1), scores.mean(axis=0)), strict=True):
        assert effect["difference_interval"] == pytest.approx(stats.ttest_rel(*by_level[::-1]).confidence_interval())
    assert [(effect["key"], effect["value"]) for effect in document["effects"]] == [
        ("model.name", "q"),
        ("task.x", "1"),
    ]
    assert document["warnings"] == [] and "model.name and task.x interact" in compared(grid(0.03)[1])["warnings"][0]
    assert compared(runs[5:])["effects"] == []
    text = cli("compare", save(runs), "--baseline", "p,0").out
    assert re.search(rf"\nq +{100 * scores[1, 0].mean():.2f} +{100 * scores[1, 1].mean():.2f}\n", text)
