"""A real one-node Slurm in a temporary folder.

It lives in namespaces of its own: a network with nothing but loopback, as Slurm and torchrun
listen on every interface, and a process table that dies with it.
"""

import contextlib
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from tests import venvs

_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
_PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "ip", "unshare", "nsenter")
_UNSHARE = ("unshare", "--net", "--uts", "--pid", "--mount-proc", "--fork", "--kill-child")

_CONFIG = """
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket={0}/munge.socket,cred_expire=5
StateSaveLocation={0}/state
SlurmdSpoolDir={0}/spool
SlurmctldPidFile={0}/slurmctld.pid
SlurmdPidFile={0}/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
GresTypes=gpu
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2 RealMemory=1000
PartitionName=all Nodes=ALL Default=YES
"""
_START = """
ip link set lo up
ip address add 127.0.0.2/8 dev lo # glibc resolves no IPv4 name where 127.0.0.1 is the only address
hostname localhost
munged --foreground --force --key-file=munge.key --socket="$PWD/munge.socket" \\
    --pid-file=munged.pid --seed-file=munged.seed &
until [ -S munge.socket ]; do sleep 0.1; done
slurmctld -D &
slurmd -D &
touch started
wait
"""


def why_not():
    if missing := [name for name in _PROGRAMS if not shutil.which(name, path=_PATH)]:
        return f"no {missing[0]}: apt-get install slurmctld slurmd slurm-client munge iproute2"
    if os.geteuid() != 0:
        return "starting Slurm needs root"
    if subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode:
        return "this machine does not let us make a private network for Slurm"
    return None


class Cluster:
    def __init__(self, folder, pid):
        self._folder = folder
        self._enter = ("nsenter", f"--net=/proc/{pid}/ns/net", f"--uts=/proc/{pid}/ns/uts")

    def run(self, *command, env=None, **options):
        env = {k: v for k, v in (env or os.environ).items() if not k.startswith("SLURM_")}
        env["SLURM_CONF"] = str(self._folder / "slurm.conf")
        return venvs.run(*self._enter, *command, env=env, **options).stdout.strip()

    def wait_for(self, condition, seconds):
        deadline = time.monotonic() + seconds
        while not (result := condition()):
            assert time.monotonic() < deadline, (self._folder / "log").read_text()[-4000:]
            time.sleep(0.3)
        return result

    def finished(self, job):
        """What `scontrol show job` says, once the job has ended."""

        def ended():
            words = self.run("scontrol", "--oneliner", "show", "job", job).split()
            fields = dict(word.split("=", 1) for word in words if "=" in word)
            return fields["JobState"] not in ("PENDING", "RUNNING", "COMPLETING") and fields

        return self.wait_for(ended, 500)


@contextlib.contextmanager
def cluster():
    with tempfile.TemporaryDirectory(prefix="slurm-") as name:  # short: a socket's path must be
        folder = Path(name)
        (folder / "slurm.conf").write_text(_CONFIG.format(folder))
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        env = {"PATH": _PATH, "SLURM_CONF": str(folder / "slurm.conf")}
        with open(folder / "log", "w") as log:
            command = ["setpriv", "--pdeathsig", "KILL", *_UNSHARE, "sh", "-ec", _START]
            daemons = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)
        try:
            slurm = Cluster(folder, daemons.pid)
            slurm.wait_for((folder / "started").exists, 60)
            slurm.wait_for(lambda: slurm.run("sinfo", "-h", "-o", "%t", check=False) == "idle", 60)
            yield slurm
        finally:
            daemons.kill()
            daemons.wait()
