import os
import signal
import tempfile
from pathlib import Path

import pytest

from runner.launch.slurm import first_node
from support import ROOT, TINY, Process, SavedRun, assert_same_run, cli, refused, rows_logged, slurm, train
from support.parts import own

RUN = Path("outputs/run")
LONG = ("trainer.epochs=12", "trainer.log_every_steps=1", "trainer.threads=1")
SUBMITIT = ("-m", "hydra/launcher=submitit_slurm", "name=run")


@pytest.fixture
def cluster():
    if reason := slurm.why_not():
        pytest.skip(reason)
    with tempfile.TemporaryDirectory() as folder:  # a short path, for its sockets
        running = slurm.Cluster(folder)
        yield running
        running.close()


def test_the_first_node_of_a_list():
    lists = ["a", "gpu[07-09,12],big3", "big3,gpu[1-2]", "r[1-2]n[03,05]-ib"]
    assert list(map(first_node, lists)) == ["a", "gpu07", "big3", "r1n03-ib"]


def test_a_batch_script_and_a_shell_are_one_process(monkeypatch):
    for name, value in {"JOB_ID": "7", "NTASKS": "2", "PROCID": "0"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert train(name="batch").meta["ranks"] == 1
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    monkeypatch.setenv("SLURM_PTY_PORT", "1")
    assert train(name="shell").meta["ranks"] == 1


@pytest.mark.parametrize(
    "more", [(), ("name=run", "restart=true"), ("-m", "seed=0,1"), ("-m", "name=run", "restart=true")]
)
def test_a_requeued_job_goes_on_where_it_was(monkeypatch, more):
    def steps():
        return [SavedRun(file.parent).summary["step"] for file in Path("outputs").rglob("meta.json")]

    arguments = (*TINY, "trainer.stop_after_steps=1", *more)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    cli(*arguments)
    jobs = len(steps())
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    cli(*arguments)
    assert steps() == [2] * jobs
    monkeypatch.setenv("SLURM_JOB_ID", "8")
    cli(*arguments)
    assert sorted(steps()) == [1] * jobs + [2] * jobs


def as_task(monkeypatch, rank, **more):
    variables = {"JOB_ID": 7, "STEP_NUM_TASKS": 2, "STEP_NUM_NODES": 1, "PROCID": rank} | more
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.setenv("RUNNER_TASK_APART", "")  # so that it is put back
    monkeypatch.delenv("RUNNER_TASK_APART")


def test_a_task_that_no_other_joins_trains_alone_and_waits_once(monkeypatch):
    monkeypatch.setattr("runner.launch.slurm._MEETING_SECONDS", 1)
    as_task(monkeypatch, 0)
    first, second = train(name="first"), train(name="second")
    assert "so it trains alone" in first.text and "Waiting" not in second.text
    assert first.meta["ranks"] == second.meta["ranks"] == 1


def test_requeued_tasks_that_train_apart_each_find_their_own_run(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "1")
    for restarts, rank in [(0, 0), (1, 1), (1, 0), (2, 1)]:
        as_task(monkeypatch, rank, RESTART_COUNT=restarts)
        cli(*TINY, "seed=${oc.env:SLURM_PROCID}", "trainer.stop_after_steps=3")
    assert [SavedRun(path).summary["step"] for path in Path("outputs").iterdir()] == [6, 6]


def test_a_batch_that_the_tasks_cannot_share_is_refused_before_any_job():
    assert "3 rank(s)" in refused(*TINY, *SUBMITIT, "hydra.launcher.nodes=3")


def test_tasks_with_their_own_settings_stay_apart(cluster):
    cluster.run("srun", "-n2", "runner", *own(), "seed=${oc.env:SLURM_PROCID}", "name=seed${seed}")
    assert [SavedRun(Path(f"outputs/seed{seed}")).meta["ranks"] for seed in (0, 1)] == [1, 1]
    assert "as one process" in cluster.run("srun", "-n2", "runner", "-m", *own(), code=2)


def test_the_example_script_survives_its_time_limit_and_pre_emption(cluster, monkeypatch):
    def rows():
        return sum(map(rows_logged, Path("outputs").glob("*")))

    Path("slow").touch()
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")  # the nodes' names are made up
    arguments = (*own(noisy=True), *LONG)
    lines = (ROOT / "examples/train.sbatch").read_text().splitlines(keepends=True)
    Path("train.sbatch").write_text("".join(line for line in lines if "--gpus" not in line and "--mem" not in line))
    small = ("-N2", "--ntasks-per-node=1", "--cpus-per-task=1")  # these nodes have two cores and no GPU
    job = cluster.run("sbatch", "--parsable", *small, "train.sbatch", *arguments).strip()
    cluster.wait_for(rows)
    cluster.run("scancel", "--signal=USR1", job)
    cluster.wait_for(cluster.waiting)
    before = rows()
    cluster.hurry(until=lambda: rows() > before)
    cluster.run("srun", "-phigh", "-N2", "--exclusive", "true")
    Path("slow").unlink()
    cluster.hurry(until=lambda: not cluster.queue())
    (path,) = Path("outputs").iterdir()
    assert len(SavedRun(path).meta["resumes"]) == 2 and SavedRun(path).meta["ranks"] == 2
    assert_same_run(SavedRun(path), train("trainer.processes=2", base=arguments, name="whole"))


def test_a_pre_empted_job_of_a_sweep_is_requeued_with_its_tasks_as_ranks(cluster):
    Path("slow").touch()
    sweep = cluster.start("runner", *SUBMITIT, *own(noisy=True), *LONG, "hydra.launcher.tasks_per_node=2")
    try:
        cluster.wait_for(lambda: rows_logged(RUN / "run") or sweep.poll() is not None)
        cluster.run("srun", "-phigh", "-N2", "--exclusive", "true")
        Path("slow").unlink()
        cluster.hurry(until=lambda: sweep.poll() is not None)
        assert sweep.returncode == 0, sweep.stdout.read()
    finally:
        sweep.kill()
    job = SavedRun(RUN / "run")
    assert job.meta["ranks"] == 2 and job.meta["resumes"]
    assert_same_run(job, train(*LONG, "trainer.processes=2", base=own(noisy=True), name="whole"))


def test_ctrl_c_cancels_a_sweep_and_its_jobs_save(cluster):
    Path("slow").touch()
    arguments = (*own(), "trainer.epochs=500", "seed=0,1", "hydra.launcher.array_parallelism=1")
    sweep = cluster.start("runner", *SUBMITIT, *arguments)
    try:
        cluster.wait_for(lambda: rows_logged(RUN / "seed=0") or sweep.poll() is not None)
        sweep.send_signal(signal.SIGINT)
        assert sweep.wait(100) == 130, sweep.stdout.read()
    finally:
        sweep.kill()
    job = SavedRun(RUN / "seed=0")
    assert job.summary["status"] == "interrupted" and job.checkpoint()["step"] == job.summary["step"]
    cluster.wait_for(lambda: not cluster.queue(), timeout=30)
    assert not (RUN / "seed=1").exists()


@pytest.mark.parametrize("signals", [[signal.SIGUSR2], [signal.SIGTERM, signal.SIGUSR2]])
def test_a_local_submitit_job_is_requeued_also_if_the_warning_comes_after_it_has_saved(signals):
    Path("slow").touch()
    process = Process("-m", *own(), "trainer.epochs=8", "hydra/launcher=submitit_local", "name=run")
    job = SavedRun(RUN / "run")
    process.until(lambda: rows_logged(job.path))
    (task,) = [
        pid for pid in process.descendants() if b"submitit.core._submit" in Path(f"/proc/{pid}/cmdline").read_bytes()
    ]
    for number in signals:
        os.kill(task, number)
        process.until(lambda: job.summary["status"] == "interrupted")
    Path("slow").unlink()
    process.finish()
    assert job.meta["resumes"][0]["step"] >= 4
    assert_same_run(job, train("trainer.epochs=8", base=own(), name="whole"))
