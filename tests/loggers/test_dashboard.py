"""A sweep's workspace, as wandb-workspaces reads it back from the loopback server."""

import json
import os
import shutil
import statistics
import time
from pathlib import Path

import pytest

from runner.reports import dashboard
from runner.sweeping.strategies import tuners
from support import ROOT, Process, assert_same_run, cli, once
from support.sweeps import SHORT, SWEEP, jobs, verdict
from support.workspaces import Saved, link_in

ONLINE = (*SHORT, "logger=wandb", "name=sweep")
TOKEN = "hf_" + "aB3dE5fG7hJ9kL1mN2pQ4rS6tU8vW0xYzC"  # made up


def run(*arguments, before=None, code=0):
    return Process(*arguments, before=before).finish(code)


def never_widen():
    tuners._WIDENINGS = 0


def ids(folder=SWEEP, *words):
    return {job.meta["wandb"]["id"] for name, job in jobs(folder).items() if all(word in name for word in words)}


def assert_bars_are_the_verdicts(saved, section, arms):
    bars = saved.sections[section][0]
    means = [statistics.mean(saved.value(one, bars.metrics[0]) for one in runs) for runs in saved.means(bars).values()]
    assert sorted(means) == pytest.approx(sorted(arm["mean"] for arm in arms)) and bars.groupby_rangefunc == "stderr"


def test_a_plain_sweep_keeps_one_workspace_as_it_grows_and_is_copied(server):
    group = "it's a=b <c>\\"
    command = ("-m", *ONLINE, "optimizer=sgd,adamw", "trainer.ema_decay=0.5")
    with pytest.MonkeyPatch.context() as shell:
        shell.setenv("WANDB_RUN_GROUP", group)
        text = run(*command)
        url, first = link_in(text), json.loads(server.saves[0])
        assert text.index(url) < text.index("[1/2]") and "Warning" not in text
        saved = Saved(server, url)
        assert saved.runs == ids() and "one seed says nothing" in saved.verdict
        assert first["section"]["runSets"] == json.loads(saved.view["spec"])["section"]["runSets"]
        assert group in saved.workspace.runset_settings.filters and not any(one in saved.view["spec"] for one in ids())
        for one, stored in server.runs.items():
            config = server.config(one)
            assert config["arm"] == stored["displayName"] == f"optimizer={config['choices']['optimizer']}"
        titles = {panel.title for name in ("Scores", "Training", "Norms") for panel in saved.sections[name]}
        assert {"val/top1", "train/loss", "train/grad_norm", "train/loss_scale", "train/skipped_steps"} < titles
        assert {title.partition("/")[0] for title in titles} > {"grad_norm", "weight_norm", "update_ratio"}

        spec = json.loads(saved.view["spec"])
        sections = spec["section"]["panelBankConfig"]["sections"]
        loss, _ = sections[2]["panels"][0], sections[2]["panels"].pop(1)
        loss["config"]["unknownToTheLibrary"] = True
        sections.append({"name": "Mine", "panels": [{"viewType": "Markdown Panel", "config": {"value": "mine"}}]})
        saved.view |= {"spec": json.dumps(spec), "displayName": "Renamed"}
        assert link_in(run(*command, "seed=0,1")) == url and len(server.views) == 1
        saved = Saved(server, url)
        assert saved.runs == ids() and len(ids()) == 4 and "one seed" not in saved.verdict
        assert saved.workspace.name == "Renamed" and "Mine" in saved.sections and "unknownTo" in saved.view["spec"]
        assert "train/grad_norm" not in [panel.title for panel in saved.sections["Training"]]
        saved.assert_no_panel_is_empty()
        assert_bars_are_the_verdicts(saved, "Scores", verdict()["arms"])

        # The copy has the same name and group, and one job of it is redone.
        copy = Path(shutil.copytree(SWEEP, "elsewhere/sweep"))
        shutil.rmtree(copy / min(jobs()))
        other = Saved(server, link_in(run("resume", copy)))
    assert other.runs == ids(copy) and len(ids(copy) - ids()) == 1 and Saved(server, url).runs == ids()


def test_a_study_tunes_apart_and_rewrites_its_verdict_after_each_round(server):
    options = ("sweeps=study", "tune.trials=3", "decide.seeds=[2,3]", "decide.margin=1e-6", "hydra/launcher=basic")
    arms = ("optimizer=sgd,adamw", "scheduler=constant", "trainer.steps_per_epoch=3")
    text = run(*ONLINE, *options, *arms, before=never_widen)
    saved, trials = Saved(server, link_in(text)), ids(SWEEP, "trial")
    assert {stored["groupName"] for stored in server.runs.values()} == {"sweep"}
    assert len(server.views) == 1 and saved.runs == ids() and next(iter(saved.sections)) == "Verdict"
    saved.assert_no_panel_is_empty()
    assert_bars_are_the_verdicts(saved, "Scores", verdict()["arms"])
    assert all(saved.drawn(panel) == ids() - trials for panel in saved.sections["Scores"] + saved.sections["Training"])
    scatter, *others = saved.sections["Tuning"]
    assert saved.drawn(others[0]) == trials and all(saved.drawn(panel) <= trials for panel in others)
    points = {(saved.value(one, scatter.x), saved.value(one, scatter.y)) for one in saved.drawn(scatter)}
    ended = [job for name, job in jobs().items() if "trial" in name and job.summary["status"] == "finished"]
    assert points == {(float(f"{job.column('lr/default')[-1]:.10g}"), job.column("val/top1")[-1]) for job in ended}
    assert {server.runs[one]["summary"]["status"] for one in trials} == {"finished", "pruned"}
    assert any("| sgd | 2 |" in spec for spec in server.saves) and "| sgd | 3 |" in saved.verdict


def test_sync_gives_each_block_its_own_charts_and_keeps_text_as_text(server):
    name = f"a+b [x](y) {TOKEN}"
    Path("conf/optimizer").mkdir(parents=True)
    Path("conf/optimizer/_a_.yaml").write_text("defaults: [sgd]\nlr: 0.01")
    axes = ("optimizer=_a_,adamw", "data.eval_subset=30,50", "--config-dir=conf")
    cli("-m", *SHORT[:-1], "name=sweep", *axes)
    folder = SWEEP.rename(SWEEP.with_name(name))
    assert "Upload them first" in cli("dashboard", folder, code=2).text
    saved = Saved(server, link_in(run("sync", folder)))
    saved.assert_no_panel_is_empty()
    assert saved.runs == ids(folder) and r"\_a\_" in saved.verdict and TOKEN.encode() not in server.received
    for block in verdict(folder)["blocks"]:
        assert_bars_are_the_verdicts(saved, f"Scores: {block['label']}", block["arms"])
        for section in ("Scores", "Training", "Norms"):
            for panel in saved.sections[f"{section}: {block['label']}"]:
                assert saved.drawn(panel) == ids(folder, block["label"])

    # A folder that is no sweep gets labels of its own, and a run that is no job has no steps of its block's.
    run(*ONLINE, "name=alone", "lr_scale=3")
    whole, alone = Saved(server, link_in(run("dashboard", "outputs"))), ids("outputs")
    whole.assert_no_panel_is_empty()
    bars = [own[0] for title, own in whole.sections.items() if title.startswith("Scores")]
    assert list(map(whole.drawn, bars)) == [ids(folder, "subset=30"), ids(folder, "subset=50") | alone]
    assert all(len(runs) == 1 for panel in bars for runs in whole.means(panel).values())
    assert whole.drawn(whole.sections["Curves of all blocks"][0]) > alone and not saved.runs & alone

    server.views.clear()
    shutil.rmtree(folder / min(jobs(folder)))
    assert Saved(server, link_in(run("dashboard", folder))).runs == ids(folder) != set(server.runs) - alone


def test_a_sweep_that_the_last_release_uploaded_is_labelled_anew(server):
    folder = Path(shutil.copytree(ROOT / "tests/fixtures/project-1af8034/outputs/study", "study"))
    server.projects.add(("team", "p"))
    for number, job in enumerate(jobs(folder).values()):
        place = {"id": f"old{number}", "project": "p", "entity": "team", "name": "n", "group": "study"}
        receipt = {"clean": True, "rows": len(job.rows), "digest": "d", "status": job.summary["status"]}
        (job.path / "meta.json").write_text(json.dumps(job.meta | {"wandb": place | {"uploaded": receipt}}))
        config = json.dumps({"seed": {"value": 0}})
        stored = {"history": job.rows, "summary": {"kept": 1}, "config": config, "groupName": "study"}
        server.runs[place["id"]] = place | stored | {"displayName": job.path.name}
    saved = Saved(server, link_in(run("dashboard", folder)))
    assert saved.runs == set(server.runs) and all(one["summary"]["kept"] for one in server.runs.values())
    scatter = saved.sections["Tuning"][0]
    assert len({saved.value(one, scatter.x) for one in saved.drawn(scatter)}) > 1


@once
def without_wandb():
    cli("-m", *SHORT, "optimizer=sgd,adamw", "name=plain")


def hurry():
    """Shortens the wait that the docs give, and writes down how long each update takes."""
    assert f"at most {dashboard._SECONDS_AN_UPDATE} s" in (ROOT / "docs/wandb.md").read_text()
    attempt, dashboard._SECONDS_AN_UPDATE, dashboard._SECONDS_BETWEEN_UPDATES = dashboard._attempt, 2, 0

    def timed(folder):
        start = time.monotonic()
        url = attempt(folder)
        assert "WANDB_SERVICE" not in os.environ  # A job on another machine would inherit it, and fail to connect.
        with open("waits", "a") as file:
            print(time.monotonic() - start, file=file)
        return url

    dashboard._attempt = timed


@pytest.mark.parametrize("fault", ["refuses", "hangs", "dies"])
def test_a_failing_server_changes_no_result(server, fault):
    server.refuses_views = fault == "refuses"
    server.hangs_on = "allViews" if fault == "hangs" else None
    server.dies_on = "upsertView" if fault == "dies" else None
    text = run("-m", *ONLINE, "optimizer=sgd,adamw", before=hurry)
    assert "did not save the dashboard" in text and "dashboard outputs/sweep" in text and "Verdict" in text
    assert ("The dashboard is out of date" in text) == (fault == "dies")
    waits = list(map(float, Path("waits").read_text().split()))
    assert len(waits) <= 2 and max(waits) < 2 + 3
    without_wandb()
    for name, job in jobs("outputs/plain").items():
        assert_same_run(job, jobs()[name])
