import csv
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from runner.analysis import statistics
from runner.analysis.comparison import compare_runs
from runner.analysis.runs import Record
from runner.config.tree import put
from support import cli, refused


def record(arm, seed, value, status="finished", metric="val/top1", mode="max", **settings):
    flat = {
        "seed": seed,
        "model.name": arm,
        "monitor.metric": metric,
        "monitor.mode": mode,
        "optimizer.lr": 0.1,
        "lr_scale": 1.0,
    } | settings
    best = {"step": 9, "metric": metric, "value": value, "metrics": {metric: value, "val/loss": 1 - value}}
    return Record(
        Path(f"{len(arm)}-{arm[0]}-{seed}"),
        status,
        flat,
        {"data": {}},
        {"status": status, "step": 9, "best": best, "metrics": {}},
    )


def records(scores, **options):
    return [record(arm, seed, value, **options) for arm, values in scores.items() for seed, value in enumerate(values)]


def save(runs):
    for run in runs:
        folder, settings = Path("runs", run.path), {}
        folder.mkdir(parents=True)
        for key, value in run.settings.items():
            put(settings, key, value)
        for name, content in [
            ("config.yaml", settings),
            ("meta.json", run.meta | {"format_version": 1}),
            ("summary.json", run.summary),
        ]:
            (folder / name).write_text(json.dumps(content))
        rows = [
            {"step": step, "train/loss": 10 / step**2 + run.seed / 99, "val/top1": step / 10, "lr/default": 0.1}
            for step in range(1, 10)
        ]
        (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "runs"


CLEAR = {"a": [0.90, 0.92, 0.91, 0.93, 0.90], "b": [0.80, 0.83, 0.80, 0.84, 0.81], "c": [0.85, 0.88, 0.85, 0.87, 0.86]}


def test_statistics_equal_scipys():
    for seed in range(20):
        first, second = np.random.RandomState(seed).randn(2, 2 + seed)
        assert statistics.paired_p(first - second) == pytest.approx(stats.ttest_rel(first, second).pvalue)
        assert statistics.unpaired_p(first, [*second, 3]) == pytest.approx(
            stats.ttest_ind(first, [*second, 3], equal_var=False).pvalue
        )
        assert statistics.interval(first) == pytest.approx(tuple(stats.ttest_1samp(first, 0).confidence_interval()))
    assert statistics.holm([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])


def test_the_seeds_that_it_asks_for_give_about_80_percent_power():
    differences = np.array([-0.5, 0.5, 1.5])
    count = statistics.seeds_needed(differences, tests=1)
    samples = np.random.RandomState(0).normal(0.5, 1, (4000, count))
    assert 0.77 < (stats.ttest_1samp(samples, 0, axis=1).pvalue < 0.05).mean() < 0.85


@pytest.mark.parametrize(("gain", "low", "high"), [(0, 0, 0.05), (4, 0.9, 1)])
def test_error_rates_in_simulation(gain, low, high):
    random, winners = np.random.RandomState(0), []
    for _ in range(1000):
        scores = 0.5 + 0.01 * (random.randn(5, 5) + np.array([gain, 0, 0, 0, 0])[:, None])
        winners.append(compare_runs(records(dict(zip("abcde", scores.tolist(), strict=True)))).winner)
    assert low <= np.mean([winner == "model.name=a" if gain else winner is not None for winner in winners]) <= high


def test_a_clear_winner_in_either_direction():
    assert (
        compare_runs(records(CLEAR)).winner == compare_runs(records(CLEAR), metric="val/loss").winner == "model.name=a"
    )
    assert compare_runs(records(CLEAR, metric="val/gap", mode="min")).winner == "model.name=b"


def test_pairing_sees_through_the_seeds_own_noise():
    assert compare_runs(records({"a": [0.51, 0.712, 0.909], "b": [0.5, 0.7, 0.9]})).winner == "model.name=a"


def test_no_winner_from_one_seed_noise_or_a_lucky_tie():
    assert "one seed" in (lone := compare_runs(records({"a": [0.99], "b": [0.1]}))).verdict and lone.winner is None
    close = compare_runs(records({"a": [0.9, 0.8, 0.85], "b": [0.86, 0.82, 0.8]}))
    assert close.winner is None and re.search(r"not distinguishable.*About \d+ seeds", close.verdict)
    one_image = records({"a": [0.91, 0.93, 0.92], "b": [0.90, 0.92, 0.91]})
    for run in one_image:
        run.meta["data"] = {"images": {"val": 100}}
    assert compare_runs(one_image).winner is None


def test_equal_accuracies_do_not_claim_certainty():
    runs = records({"a": [0.9] * 3})
    for run in runs:
        run.meta["data"] = {"images": {"val": 100}}
    rounding = stats.uniform(scale=0.01).std()
    assert compare_runs(runs).arms[0].interval == pytest.approx(stats.t.interval(0.95, 2, 0.9, rounding / 3**0.5))


def test_divergence_counts_against_an_arm_and_stays_in_sight():
    runs = records(CLEAR)
    runs[0] = record("a", 0, 0.99, "diverged")
    runs[6] = record("b", 1, 0.99, "failed")
    document = cli("compare", save(runs), "--json", "--csv", "arms.csv").json
    assert [(arm["label"][-1], arm["n"], arm["diverged"]) for arm in document["arms"]] == [
        ("c", 5, 0),
        ("b", 4, 0),
        ("a", 5, 1),
    ]
    assert document["winner"] is None and [Path(path).name for path in document["failed"]] == ["1-a-0", "1-b-1"]
    assert float(next(csv.DictReader(Path("arms.csv").read_text().splitlines()))["mean"]) == pytest.approx(
        np.mean(CLEAR["c"])
    )
    assert compare_runs(runs, metric="val/loss").arms[0].label == "model.name=c"  # a led before it diverged


def test_a_copied_run_is_no_further_seed():
    twins = compare_runs(records({"a": [0.9], "b": [0.8]}) * 5)
    assert twins.winner is None and twins.arms[0].scores == {0: 0.9}


def test_unequal_conditions_are_warned_of():
    runs = records({"a": CLEAR["a"]}, **{"trainer.epochs": 9}) + records({"b": CLEAR["b"]}, **{"trainer.epochs": 3})
    for run in runs:
        run.meta.update(code=run.settings["model.name"], data={"fingerprint": run.settings["model.name"]})
    text = cli("compare", save(runs)).text
    assert all(f"The {what} differs" in text for what in ("data", "code", "training budget"))
    assert [arm["label"] for arm in cli("compare", "runs", "--by", "trainer.epochs", "--json").json["arms"]] == [
        "trainer.epochs=9",
        "trainer.epochs=3",
    ]
    assert "no such setting" in refused("compare", "runs", "--by", "colour") and "No run has" in refused(
        "compare", "runs", "--metric", "x"
    )


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_report_in_a_browser():
    name = "<img src=x onerror=document.title='broken'>$a^$"
    cli("compare", save(records({name: CLEAR["b"], "a": CLEAR["a"], "c": CLEAR["c"]})), "--html", "report.html")
    probe = """<script>
      const names = () => [...document.querySelectorAll("#arms td:first-child")].map(cell => cell.textContent);
      const seen = {before: names(), images: document.images.length,
        charts: document.querySelectorAll("figure svg").length};
      document.querySelectorAll("#arms th button")[2].click();
      addEventListener("load", () => console.log("PROBE" + JSON.stringify(
        {...seen, after: names(), title: document.title, requests: performance.getEntriesByType("resource").length})));
    </script>"""
    page = Path("report.html").read_text()
    assert not re.search(r"https?:|@import|<(script|iframe) src", page)
    Path("probe.html").write_text(page.replace("</body>", probe + "</body>"))
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync"
    flags += " --disable-background-networking --disable-component-update"
    command = [
        "chromium",
        *flags.split(),
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={Path('profile').absolute()}",
    ]
    command += ["--no-sandbox"] * (os.geteuid() == 0) + [
        "--enable-logging=stderr",
        "--dump-dom",
        Path("probe.html").absolute().as_uri(),
    ]
    log = subprocess.run(command, capture_output=True, text=True, timeout=120).stderr
    (line,) = [line for line in log.splitlines() if "CONSOLE" in line]  # an error or a blocked request would be another
    seen = json.loads(re.search(r"PROBE(\{.*\})", line).group(1))
    assert seen["before"] == ["model.name=a", "model.name=c", f"model.name={name}"] == seen["after"][::-1]
    assert (seen["images"], seen["requests"], seen["title"], seen["charts"]) == (0, 0, "runs", 4)


@pytest.mark.parametrize("count", range(1, 6))
@pytest.mark.parametrize("metric", ["val/top1", "val/loss"])
def test_diverging_never_saves_a_losing_arm(count, metric):
    runs = records({"a": CLEAR["a"], "b": CLEAR["b"]})
    runs[5 : 5 + count] = [record("b", seed, 0.5, "diverged") for seed in range(count)]
    assert compare_runs(runs, metric=metric).winner == "model.name=a"
