"""A real Slurm, in a network namespace that has only loopback."""

import os
import shutil
import subprocess

from harness import SOURCE, USER, Node, need, run, spawn, wait_until
from harness.mount import make_directory
from harness.people import account_files

# As `stat --file-system --format=%t` prints it.
FUSE_MAGIC = "65735546"

# Only a barrier brings a file to the origin.
SITE_DEFAULTS = "flush-delay = 1h\n"

CONFIGURATION = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={top}/munge
StateSaveLocation={top}/controller
SlurmdSpoolDir={top}/spool-%n
SlurmctldPidFile={top}/slurmctld.pid
SlurmdPidFile={top}/slurmd-%n.pid
SlurmdLogFile={logs}/slurmd-%n.log
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/{tracking}
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
PartitionName=all Nodes=ALL Default=YES
"""


class Host(Node):
    """A compute node, with its own /run as well."""

    def __init__(self, name, site):
        super().__init__(name)
        self.site = site
        run("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", "/run", node=self)

    def enter(self):
        return self.site.enter() + super().enter()


class Site:
    """Commands given `node=site` run on its login node."""

    def __init__(self, sandbox):
        for program, package in [("slurmctld", None), ("slurmd", None), ("sbatch", "slurm-client"),
                                 ("munged", "munge"), ("ip", "iproute2")]:
            need(program, package)
        self.top, self.logs = make_directory(sandbox.work / "slurm"), sandbox.logs
        self.examples = shutil.copytree(SOURCE / "examples/slurm", sandbox.work / "examples")
        for copy, original in account_files(self.top).items():
            run("mount", "--bind", copy, original)
        (self.top / "stagefs.conf").write_text(SITE_DEFAULTS)
        os.environ.update(SLURM_CONF=f"{self.top}/slurm.conf",
                          STAGEFS_CONFIG=f"{self.top}/stagefs.conf")
        # The resolver gives no IPv4 address on a host that has none but 127.0.0.1.
        self.holder = spawn(
            "unshare", "--net", "sh", "-ec",
            "ip link set lo up; ip address add 127.0.0.2/8 dev lo; echo up; exec sleep infinity",
            stdout=subprocess.PIPE)
        assert self.holder.stdout.readline() == "up\n"

    def enter(self):
        return ["nsenter", f"--target={self.holder.pid}", "--net"]

    def serve(self, *command, node=None):
        with open(self.logs / command[0], "a") as log:
            spawn(*command, node=node or self, stdout=log, stderr=log)

    def start(self, more="", hosts=(), tracking="linuxproc"):
        """Without `hosts`, the one compute node has the test's own mounts."""
        top, host = self.top, os.uname().nodename.split(".")[0]
        self.hosts = {name: Host(name, self) for name in hosts} or {host: self}
        (top / "slurm.conf").write_text(
            "".join(f"NodeName={name} NodeAddr=127.0.0.1 Port={port} CPUs=8\n"
                    for port, name in enumerate(self.hosts, 6820))
            + CONFIGURATION.format(top=top, host=host, logs=self.logs, tracking=tracking) + more)
        run("mungekey", "--create", f"--keyfile={top}/key")
        self.serve("munged", "--foreground", "--force", f"--key-file={top}/key",
                   f"--socket={top}/munge", f"--pid-file={top}/munged.pid",
                   f"--seed-file={top}/seed")
        wait_until((top / "munge").exists, "munged")
        self.serve("slurmctld", "-D")
        for name, node in self.hosts.items():
            self.serve("slurmd", "-D", "-N", name, node=node)
        self.wait_idle()
        return self

    def ask(self, *command, **options):
        return run(*command, node=self, **options).stdout.strip()

    def wait_idle(self):
        wait_until(lambda: self.ask("sinfo", "-h", "-o", "%T", status=None) == "idle",
                   "idle nodes")

    def submit(self, *arguments, cwd, user=USER):
        return self.ask("sbatch", "--parsable", *arguments, cwd=cwd, user=user)

    def field(self, job, name):
        return self.ask("squeue", "-h", "-r", "-t", "all", "-j", job, "-O", f"{name}:40").split()

    def wait(self, job):
        """The states that a job's tasks end in."""
        wait_until(lambda: not self.ask("squeue", "-h", "-j", job), f"job {job}", timeout=240)
        return self.field(job, "State")
