"""A real two-node SLURM for the tests, inside a network namespace that has only loopback."""

import os
import shutil
import subprocess
import time
from contextlib import ExitStack, contextmanager

PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare", "nsenter")
NODES = {"n1": 17_001, "n2": 17_002}


class Unavailable(Exception):
    pass


class Cluster:
    def __init__(self, folder, namespace):
        self.folder, self._enter = folder, ["nsenter", f"--net=/proc/{namespace}/ns/net"]
        self.env = os.environ | {"SLURM_CONF": str(folder / "slurm.conf"), "GLOO_SOCKET_IFNAME": "lo"}

    def run(self, *command, check=True, env=None):
        words = [*self._enter, *map(str, command)]
        done = subprocess.run(
            words, env=self.env | (env or {}), cwd=self.folder, capture_output=True, text=True, timeout=120
        )
        assert not check or done.returncode == 0, done.stderr
        return done

    def daemon(self, stack, *command):
        log = stack.enter_context((self.folder / "daemons.log").open("a"))
        process = stack.enter_context(subprocess.Popen([*self._enter, *command], env=self.env, stdout=log, stderr=log))
        stack.callback(process.terminate)

    def job(self, job):
        time.sleep(0.2)
        words = self.run("scontrol", "--oneliner", "show", "job", job).stdout.split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def poll(self, seconds, command, expected):
        deadline = time.monotonic() + seconds
        while self.run(*command, check=False).stdout.strip() != expected and time.monotonic() < deadline:
            time.sleep(0.2)
        return time.monotonic() < deadline


def configure(folder):
    settings = {
        "ClusterName": "quorank",
        "SlurmUser": "root",
        "SlurmctldHost": "localhost(127.0.0.1)",
        "SlurmctldPort": 17_000,
        # A requeued job waits for its old credential to expire.
        "AuthInfo": f"socket={folder}/munge.socket,cred_expire=8",
        "StateSaveLocation": folder / "state",
        "SlurmctldPidFile": folder / "controller.pid",
        "SlurmdPidFile": folder / "%n.pid",
        "SlurmdSpoolDir": folder / "%n",
        "SlurmdParameters": "config_overrides",
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "SchedulerParameters": "sched_interval=1,batch_sched_delay=0",
        "MailProg": "/bin/true",
        "GresTypes": "gpu",
    }
    lines = [f"{name}={value}" for name, value in settings.items()]
    for node, port in NODES.items():
        (folder / node).mkdir()
        lines.append(f"NodeName={node} NodeHostname=localhost NodeAddr=127.0.0.1 Port={port} CPUs=8 Gres=gpu:2")
    lines.append("PartitionName=all Nodes=ALL Default=YES State=UP")
    (folder / "slurm.conf").write_text("\n".join(lines) + "\n")
    # Stand-ins for GPUs: SLURM only needs a device file for each.
    (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)


@contextmanager
def slurm_cluster(folder):
    if missing := [program for program in PROGRAMS if shutil.which(program) is None]:
        raise Unavailable(f"{missing[0]} is not installed (apt-get install slurm-wlm munge iproute2)")
    if os.geteuid() != 0:
        raise Unavailable("a private SLURM cluster needs root")
    with ExitStack() as stack:
        # Name resolution gives no IPv4 result while 127.0.0.1 is the only address.
        script = "ip link set lo up && ip address add 127.0.0.2/8 dev lo && echo ready && cat"
        holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        if stack.enter_context(holder).stdout.readline() != b"ready\n":
            raise Unavailable("this system does not allow a network namespace")
        configure(folder)
        cluster = Cluster(folder, holder.pid)
        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        cluster.daemon(
            stack, "munged", "--foreground", "--force", *(f"--{o}={folder}/munge.{s}" for o, s in files.items())
        )
        cluster.poll(10, ["ls", "munge.socket"], "munge.socket")
        cluster.daemon(stack, "slurmctld", "-D")
        for node in NODES:
            cluster.daemon(stack, "slurmd", "-D", "-N", node)
        if not cluster.poll(60, ["sinfo", "--noheader", "--states=idle", "--format=%D"], "2"):
            raise Unavailable(f"SLURM did not start: {(folder / 'daemons.log').read_text()[-2000:]}")
        try:
            yield cluster
        finally:
            cluster.run("scancel", "--me", "--full", "--signal=KILL", check=False)
            cluster.run("scancel", "--me", check=False)
            cluster.poll(45, ["squeue", "--noheader"], "")
