"""examples/slurm under a real Slurm: one node, in a network namespace that has only loopback."""

import os
import re
import shutil
import subprocess

import pytest

from harness import (
    OTHER_USER, SOURCE, USER, contents, is_mounted, need, run, sh, spawn, stagefs, wait_until,
)
from harness.mount import make_directory

pytestmark = [pytest.mark.slow, pytest.mark.once, pytest.mark.unsanitized, pytest.mark.timeout(400)]

# Only a barrier brings a file to the origin.
SITE_DEFAULTS = "flush-delay = 1h\n"

CONFIGURATION = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={top}/munge
StateSaveLocation={top}/controller
SlurmdSpoolDir={top}/spool
SlurmctldPidFile={top}/slurmctld.pid
SlurmdPidFile={top}/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
NodeName=node NodeAddr=127.0.0.1 NodeHostname={host} CPUs=8
PartitionName=all Nodes=node Default=YES
"""


class Cluster:
    def __init__(self, sandbox):
        self.top, self.logs = make_directory(sandbox.work / "slurm"), sandbox.logs
        self.examples = shutil.copytree(SOURCE / "examples/slurm", sandbox.work / "examples")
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

    def serve(self, *command):
        with open(self.logs / command[0], "w") as log:
            spawn(*command, node=self, stdout=log, stderr=log)

    def start(self, more=""):
        top, host = self.top, os.uname().nodename.split(".")[0]
        (top / "slurm.conf").write_text(CONFIGURATION.format(top=top, host=host) + more)
        run("mungekey", "--create", f"--keyfile={top}/key")
        self.serve("munged", "--foreground", "--force", f"--key-file={top}/key",
                   f"--socket={top}/munge", f"--pid-file={top}/munged.pid",
                   f"--seed-file={top}/seed")
        wait_until((top / "munge").exists, "munged")
        self.serve("slurmctld", "-D")
        self.serve("slurmd", "-D", "-N", "node")
        self.wait_idle()
        return self

    def ask(self, *command, **options):
        return run(*command, node=self, **options).stdout.strip()

    def wait_idle(self):
        wait_until(lambda: self.ask("sinfo", "-h", "-o", "%T", status=None) == "idle",
                   "an idle node")

    def submit(self, *arguments, cwd, user=USER):
        return self.ask("sbatch", "--parsable", *arguments, cwd=cwd, user=user)

    def wait(self, job):
        """The states that a job's tasks end in."""
        wait_until(lambda: not self.ask("squeue", "-h", "-j", job), f"job {job}", timeout=240)
        return self.ask("squeue", "-h", "-t", "all", "-j", job, "-o", "%T").split()


@pytest.fixture
def cluster(sandbox):
    for program, package in [("slurmctld", None), ("slurmd", None), ("sbatch", "slurm-client"),
                             ("munged", "munge"), ("ip", "iproute2")]:
        need(program, package)
    return Cluster(sandbox)


@pytest.fixture
def home(origin):
    return make_directory(origin, USER)


def results(steps):
    return {f"{step}.txt": "".join(f"{n}\n" for n in range(1, step + 1))
            for step in range(1, steps + 1)}


def test_a_batch_job_sends_the_origin_only_its_results(cluster, home, meter):
    mkdirs = meter.watch("mkdir")
    job = cluster.start().submit(cluster.examples / "job.sbatch", cluster.examples / "simulate.sh",
                                 20, cwd=meter.point)
    assert cluster.wait(job) == ["COMPLETED"]
    assert contents(home / "results") == results(20)
    assert (home / f"slurm-{job}.out").read_text().endswith("step 20 done\n")
    assert (home / f"stagefs-{job}.err").read_text() == ""
    assert mkdirs.seen == [("mkdir", "results")]


def test_the_tasks_of_an_array_share_a_node_and_a_path(cluster, home):
    job = cluster.start().submit("--array=1-12", cluster.examples / "array.sbatch",
                                 cluster.examples / "simulate.sh", 5, 0.2, cwd=home)
    assert cluster.wait(job) == ["COMPLETED"] * 12
    for task in range(1, 13):
        assert contents(home / f"task-{task}/results") == results(5)
    assert (home / f"stagefs-{job}.err").read_text() == ""


def submit_endless(cluster, home, *options):
    """Returns once the job has made a result."""
    script = f"""(until [ -e results/2.txt ]; do sleep 0.1; done; touch {home}/../going) &
                 exec {cluster.examples}/simulate.sh 100000 0.2"""
    job = cluster.submit(*options, cluster.examples / "job.sbatch", "sh", "-c", script, cwd=home)
    wait_until((home.parent / "going").exists, "the job's first results")
    return job


def assert_checkpointed(home, job):
    output = (home / f"slurm-{job}.out").read_text()
    steps = int(re.search(r"checkpoint after step (\d+) at SIGTERM", output)[1])
    assert (home / "checkpoint").read_text() == f"{steps}\n" and steps >= 1
    assert contents(home / "results").items() >= results(steps).items()
    assert "at SIGUSR1" in output


def test_a_job_that_reaches_its_time_limit_loses_no_closed_file(cluster, home):
    job = submit_endless(cluster.start(), home, "--time=1")
    assert cluster.wait(job) == ["TIMEOUT"]
    assert_checkpointed(home, job)


def test_a_cancelled_job_loses_no_closed_file(cluster, home):
    job = submit_endless(cluster.start(), home)
    cluster.ask("scancel", "--batch", "--signal=USR1", job)
    wait_until(lambda: "checkpoint\n" in stagefs("pending", status=None).stdout, "a checkpoint")
    assert not (home / "results").exists()
    cluster.ask("scancel", job)
    assert cluster.wait(job) == ["CANCELLED"]
    assert_checkpointed(home, job)


def test_a_job_that_ignores_sigterm_is_told_what_was_cut_off(cluster, home, work):
    script = f"""trap '' TERM; echo whole >closed; exec 3>unfinished; echo half >&3
                 touch {work}/going; sleep 1000"""
    job = cluster.start().submit(cluster.examples / "job.sbatch", "sh", "-c", script, cwd=home)
    wait_until((work / "going").exists, "the job")
    cluster.ask("scancel", job)
    assert cluster.wait(job) == ["CANCELLED"]
    assert (home / "closed").read_text() == "whole\n"
    assert "unfinished" in (home / f"stagefs-{job}.err").read_text()


def test_a_mount_in_one_step_is_refused_with_the_way_out(cluster, home):
    refusal = run("srun", "stagefs", "mount", home, home, node=cluster.start(), user=USER, status=1)
    assert "stagefs run" in refusal.stderr and not is_mounted(home)
    cluster.ask("srun", "--ntasks=3", "stagefs", "run", ".", ".", "--",
                "sh", "-c", "echo data >$SLURM_PROCID", cwd=home, user=USER)
    assert contents(home) == dict.fromkeys("012", "data\n")


@pytest.fixture
def scratch(origin, work):
    """A filesystem of 1 MiB. `origin` shows it without the mounts that come to lie on it."""
    sh(f"mount -t tmpfs -o size=1M tmpfs {origin}; mkdir scratch; mount --bind {origin} scratch")
    return work / "scratch"


@pytest.fixture
def site(cluster, scratch, work, build):
    """The prolog and epilog, with syslog in a file."""
    (cluster.examples / "site.sh").write_text(f"""
        PATH={build}:$PATH STAGE_PATH={scratch}/%u RECORDS={work}/records FLUSH_SECONDS=10
        export STAGEFS_CONFIG={os.environ["STAGEFS_CONFIG"]}
        logger() {{ command logger --no-act --stderr --socket-errors=off "$@" 2>>{work}/syslog; }}
    """)
    (work / "syslog").touch()
    return cluster.start(f"Prolog={cluster.examples}/prolog.sh\nPrologFlags=Alloc\n"
                         f"Epilog={cluster.examples}/epilog.sh\n")


def submit_script(site, script, user=USER):
    return site.submit(f"--output={site.logs}/job-%j", "--wrap", f"set -e; {script}", cwd="/",
                       user=user)


def test_a_users_jobs_share_one_mount_until_the_last_ends(site, scratch, origin, work):
    stage = scratch / USER
    sh("mkfifo -m 666 go")
    first = submit_script(site, f"echo 1 >{stage}/first; touch {work}/going; cat {work}/go")
    wait_until((work / "going").exists, "the first job")
    assert is_mounted(stage) and contents(origin / USER) == {}

    second = submit_script(site, f"srun cp {stage}/first {stage}/second")
    other = submit_script(site, f"echo 3 >{scratch}/{OTHER_USER}/f; ! ls {stage}", user=OTHER_USER)
    assert site.wait(second) == site.wait(other) == ["COMPLETED"]
    assert (origin / USER / "second").read_text() == "1\n" and is_mounted(stage)
    assert contents(origin / OTHER_USER) == {"f": "3\n"}
    assert not is_mounted(scratch / OTHER_USER)

    (work / "go").write_text("")
    assert site.wait(first) == ["COMPLETED"]
    assert not is_mounted(stage) and (work / "syslog").read_text() == ""


def test_a_failed_flush_is_kept_and_logged_and_drains_no_node(site, scratch, origin, work):
    stage = scratch / USER
    (origin / "ballast").write_bytes(bytes(2**20))
    assert site.wait(submit_script(site, f"echo data >{stage}/result")) == ["COMPLETED"]
    site.wait_idle()
    assert re.search("result.*No space left", (work / "syslog").read_text())
    assert is_mounted(stage) and contents(origin / USER) == {}

    (origin / "ballast").unlink()
    assert site.wait(submit_script(site, "true")) == ["COMPLETED"]
    assert contents(origin / USER) == {"result": "data\n"} and not is_mounted(stage)


def test_the_epilog_recovers_what_a_killed_daemon_held(site, scratch, origin):
    stage = scratch / USER
    job = submit_script(site, f"""echo data >{stage}/result
        kill -9 $(stagefs status {stage} | sed -n 's/.* pid \\([0-9]*\\) .*/\\1/p')""")
    assert site.wait(job) == ["COMPLETED"]
    assert contents(origin / USER) == {"result": "data\n"} and not is_mounted(stage)


def test_a_job_runs_where_the_prolog_cannot_mount(site, scratch, origin, work):
    (site.top / "stagefs.conf").write_text("cache-size = lots\n")
    job = submit_script(site, f"unset STAGEFS_CONFIG; echo data >{scratch}/{USER}/result")
    assert site.wait(job) == ["COMPLETED"]
    site.wait_idle()
    assert contents(origin / USER) == {"result": "data\n"}
    assert "stagefs.conf:1" in (work / "syslog").read_text()
