"""A real Slurm with two nodes on this machine, in network and process namespaces of its own."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from support import wait_for

_CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SlurmctldParameters=preempt_send_user_signal
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
KillWait=10
ReturnToService=2
StateSaveLocation={folder}
SlurmctldPidFile={folder}/controller.pid
SlurmctldLogFile={folder}/controller.log
SlurmdSpoolDir={folder}/%n
SlurmdPidFile={folder}/%n.pid
SlurmdLogFile={folder}/%n.log
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17001 CPUs=2
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17002 CPUs=2
PartitionName=low Nodes=n1,n2 Default=YES PriorityTier=1
PartitionName=high Nodes=n1,n2 PriorityTier=2
"""
# Slurm looks addresses up only for the families that some interface has, and 127.0.0.1 does not count.
_START = """
ip link set lo up && ip address add 127.0.0.2/8 dev lo && hostname localhost || exit
slurmctld -D & slurmd -D -N n1 & slurmd -D -N n2 & wait
"""
_UNSHARE = ["unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]


def why_not():
    if not all(map(shutil.which, ["slurmctld", "slurmd", "sbatch", "ip", "unshare", "nsenter"])):
        return "Slurm is not installed"
    if os.geteuid() or subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode:
        return "Slurm needs root, and namespaces of its own"
    return None


class Cluster:
    def __init__(self, folder):
        self.folder = Path(folder)
        (self.folder / "slurm.conf").write_text(_CONFIG.format(folder=folder))
        with (self.folder / "daemons.log").open("w") as log:
            self._holder = subprocess.Popen(
                [*_UNSHARE, "sh", "-c", _START], env=self._environment(), stdout=log, stderr=log
            )
        children = Path(f"/proc/{self._holder.pid}/task/{self._holder.pid}/children")
        try:
            wait_for(children.read_text)
            self._first = children.read_text().split()[0]
            wait_for(lambda: self.run("sinfo", "-hN", "-plow", "-o%t", code=None).split() == ["idle"] * 2, timeout=60)
        except BaseException:
            self.close()
            raise

    def _environment(self):
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        return os.environ | {"SLURM_CONF": str(self.folder / "slurm.conf"), "PATH": path}

    def start(self, *command):
        inside = ["nsenter", f"--target={self._first}", "--net", "--uts", *map(str, command)]
        return subprocess.Popen(
            inside, env=self._environment(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )

    def run(self, *command, code=0):
        process = self.start(*command)
        text = process.communicate(timeout=200)[0]
        assert code in (None, process.returncode), text
        return text

    def queue(self):
        return dict(line.split() for line in self.run("squeue", "-hr", "-o%i %T").splitlines())

    def waiting(self):
        return [job for job, state in self.queue().items() if state == "PENDING"]

    def wait_for(self, condition, timeout=120):
        try:
            wait_for(condition, timeout)
        except AssertionError as error:
            files = [self.folder / "daemons.log", *Path().rglob("slurm-*.out"), *Path().rglob("*_log.*")]
            ends = [line for file in files for line in [f"--- {file}", *file.read_text().splitlines()[-20:]]]
            error.add_note("\n".join([self.run("squeue", "-o%i %T %S %r", code=None), *ends]))
            raise

    def hurry(self, until):
        """Starts requeued jobs, which Slurm holds back for two minutes, and waits for the condition.

        A node refuses a job that starts again in the second in which it was ended, hence the two seconds. It asks
        again every ten, in case Slurm has put the job back or held it.
        """
        due = 0

        def done():
            nonlocal due
            if time.monotonic() > due:
                for job in self.waiting():  # which may have started meanwhile
                    self.run("scontrol", "update", f"JobId={job}", "StartTime=now+2", code=None)
                    self.run("scontrol", "release", job, code=None)
                due = time.monotonic() + 10
            return until()

        self.wait_for(done, timeout=200)

    def close(self):
        self._holder.kill()
        self._holder.wait()
        print((self.folder / "daemons.log").read_text())  # pytest shows it if the test failed
