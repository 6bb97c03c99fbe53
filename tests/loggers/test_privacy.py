"""Only numbers and settings leave the machine. The loopback server keeps every byte that it is sent."""

import json
import socket
import subprocess
from pathlib import Path

import pytest
import yaml

from runner.config.secrets import HIDDEN, redact
from support import TINY, TINY_DETECTOR, Process, SavedRun, cli
from support.data import PHOTOS, photo_folder, picture
from support.formats import as_format_1

RUN = Path("outputs/run")
FILLER = "aB3dE5fG7hJ9kL1mN2pQ4rS6tU8vW0xYzC5eF7gH"  # made up; the tokens are joined here so that no scanner finds them
TOKEN = "hf_" + FILLER[:34]
COMMIT = "0a1b2c3d4e5f60718293a4b5c6d7e8f901234567"


@pytest.mark.parametrize(
    "token",
    [
        *(prefix + FILLER for prefix in ("hf_", "ghp_", "github_pat_", "glpat-", "wandb_v1_", "sk-", "sk-proj-")),
        *(prefix + FILLER for prefix in ("sk-ant-api03-", "xoxb-1234-5678-", "sk_live_", "eyJhbGciOiJ9.eyJzdWIiOiJ9.")),
        "AIza" + FILLER[:35],
        "AKIA" + FILLER[:16].upper(),
        "AKIA" + FILLER[:16].upper() + ":" + FILLER,
        "local-" + COMMIT,
    ],
)
def test_a_token_is_hidden_inside_any_value(token):
    assert redact({"a": [f"use {token}, then go"]}) == {"a": [f"use {HIDDEN}, then go"]}


@pytest.mark.parametrize("text", ["WANDB_API_KEY={}", "Bearer {}", "wandb login {}", "https://me:p@{}@localhost/x"])
def test_a_credential_with_no_shape_is_hidden_by_its_place(text):
    assert COMMIT not in redact(text.format(COMMIT))


@pytest.mark.parametrize(
    "value",
    [
        COMMIT,
        f"at commit {COMMIT}",
        "hf-hub:timm/vit_base_patch16_224.augreg2_in21k_ft_in1k",
        "/data/hf_datasets_cache_of_the_second_experiment/mask-rcnnwithaverylongname2024",
        "sk-learn-baseline-with-a-long-name",
        "ASIAN_ELEPHANTS_2024",
        "token: cls",
        "model.pool_token=average_of_the_patches",
    ],
)
def test_an_ordinary_value_stays(value):
    assert redact(value) == value


def private_photos():
    for file in photo_folder("set").rglob("*.jpg"):
        file.rename(file.with_stem(f"patient{file.stem}"))
    return (*PHOTOS, "data.root=set", "trainer.max_steps=1", "lr_scale=1e-6")


def assert_only_numbers_and_settings(server):
    assert b"train/loss" in server.received and not server.artifacts
    unwanted = [b"\xff\xd8\xff", b"\x89PNG", b".jpg", b"patient", TOKEN.encode(), server.key.encode()]
    unwanted += [b"output.log", b"wandb-metadata", b"requirements", b"diff.patch", b"code/", b"private-remote"]
    unwanted += [b"Training ", b"data.root=", f'"{socket.gethostname()}"'.encode(), b'.py"', b"bin/python"]
    assert [word for word in unwanted if word in server.received] == []


@pytest.mark.parametrize("detects", [False, True])
def test_a_plain_run_sends_only_numbers_and_settings(server, monkeypatch, detects):
    subprocess.run("git init -q . && git remote add origin /private-remote.git", shell=True, check=True)
    monkeypatch.setenv("WANDB_SAVE_CODE", "true")
    monkeypatch.setenv("WANDB_JOB_TYPE", TOKEN)
    labels = [f"notes=see {TOKEN} and {server.key} at {COMMIT}", f"logger.wandb.tags=[a,{TOKEN}]", f"name=run-{TOKEN}"]
    base = TINY_DETECTOR if detects else private_photos()
    Process(*base, "logger=wandb", f"logger.wandb.group={TOKEN}", *labels).finish()
    assert_only_numbers_and_settings(server)
    (run,) = server.runs.values()
    assert (run["notes"], run["tags"]) == (f"see {HIDDEN} and {HIDDEN} at {COMMIT}", ["a", HIDDEN])
    assert run["program"] == "runner"


def test_an_older_run_continues_and_syncs_without_its_pictures(server):
    command = (*TINY_DETECTOR, "logger=wandb", "name=run", f"notes={TOKEN}", "trainer.epochs=2")
    Process(*command, "logger.wandb.images=true", "logger.wandb.mode=offline", "trainer.stop_after_steps=5").finish()
    assert list(RUN.glob("wandb/offline-run-*/files/media/**/*.jpg")) and list(RUN.glob("pictures/*.jpg"))
    as_format_1(RUN, revision=1)
    settings, meta = yaml.safe_load((RUN / "config.yaml").read_text()), SavedRun(RUN).meta
    settings["notes"] = meta["wandb"]["notes"] = TOKEN
    (RUN / "config.yaml").write_text(yaml.safe_dump(settings))
    (RUN / "meta.json").write_text(json.dumps(meta))
    Process("sync", RUN).finish()
    Process(*command).finish()
    assert SavedRun(RUN).summary["status"] == "finished" and len(SavedRun(RUN).meta["resumes"]) == 1
    Process("sync", RUN, "--force").finish()
    assert_only_numbers_and_settings(server)


def test_sync_sends_the_runs_own_pictures_alone(server):
    Process(
        *TINY_DETECTOR, "logger=wandb", "logger.wandb.images=true", "logger.wandb.mode=offline", "name=run"
    ).finish()
    drawn = [file.stem for file in sorted(RUN.glob("pictures/*.jpg"))]
    picture(RUN / "pictures/1_holiday.jpg")
    Process("sync", RUN).finish()
    (run,) = server.runs.values()
    assert drawn and run["summary"]["val/predictions"]["captions"] == drawn


@pytest.mark.parametrize("sweep", [(), ("-m", "seed=0,1")])
def test_a_token_in_a_label_is_not_saved_and_breaks_no_resume(sweep):
    labels = (f"notes=see {TOKEN}", f"logger.wandb.tags=[a,{TOKEN}]", f"logger.wandb.group={TOKEN}")
    cli(*sweep[:1], *TINY, *sweep[1:], "logger=wandb", *labels, "name=run", "trainer.stop_after_steps=2")
    cli("resume", RUN)
    cli("rerun", RUN, "name=again")
    assert {json.loads(file.read_text())["status"] for file in RUN.rglob("summary.json")} == {"finished"}
    assert [file for file in RUN.parent.rglob("*") if file.is_file() and TOKEN.encode() in file.read_bytes()] == []
