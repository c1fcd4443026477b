"""The Slurm plugin, on two nodes of a real Slurm."""

import errno
import os
import re
import signal
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from harness import USER, contents, missing, populate, run, spawn, wait_until
from harness.mount import make_directory
from harness.sandbox import mount_table
from slurm_site import FUSE_MAGIC, Site

pytestmark = [pytest.mark.slow, pytest.mark.once, pytest.mark.unsanitized, pytest.mark.timeout(400)]

A, B = "node-a", "node-b"
# A stale name or miss would outlast the test, and only a barrier flushes.
OPTIONS = "--flush-delay=1h --ttl=1h"


class PluginSite(Site):
    """Jobs are submitted in `cwd`, which is the directory `home` behind the meter."""

    def __init__(self, sandbox, meter):
        super().__init__(sandbox)
        self.build, self.work = sandbox.build, sandbox.work
        self.home, self.cwd = make_directory(meter.directory / "home", USER), meter.point / "home"
        if not (self.build / "spank/spank_stagefs.so").exists():
            missing("needs a build with Slurm's headers (package libslurm-dev)")

    def start(self, words="", more="", **options):
        (self.top / "plugstack.conf").write_text(
            f"optional {self.build}/spank/spank_stagefs.so program={self.build}/stagefs "
            f"--log={self.logs}/daemon-%h-%p {OPTIONS} {words}\n")
        return super().start(more, hosts=(A, B), **options)

    def batch(self, script, *options, user=USER):
        """In the script, `pause NAME` waits for resume(NAME)."""
        (self.top / "job").write_text(f"""#!/bin/bash
            pause() {{ touch {self.work}/$1; until [ -e {self.work}/$1-over ]; do sleep .1; done; }}
            export -f pause
            {script}""")
        return self.submit("--stagefs", f"--output={self.logs}/job-%j", *options, self.top / "job",
                           cwd=self.cwd, user=user)

    def await_pause(self, name):
        wait_until((self.work / name).exists, name)

    def resume(self, name):
        (self.work / f"{name}-over").touch()

    def output(self, job):
        return (self.logs / f"job-{job}").read_text()

    def client(self, *command, **options):
        return run(*command, node=self, cwd=self.cwd, user=USER, **options)

    def states(self):
        return [path for host in self.hosts.values()
                for path in host.view("/dev/shm").glob("stagefs-*/*/namespace.mdb")]

    def daemons(self):
        """With the epilogs' workers. All are orphans, which the test adopts."""
        listing = run("ps", "--ppid", os.getpid(), "-o", "pid=,args=").stdout
        return [int(pid) for pid in re.findall(r"(\d+) stagefs-slurm ", listing)]

    def assert_nodes_free(self):
        self.wait_idle()
        for host in self.hosts.values():
            assert "fuse.stagefs" not in [kind for _, kind, _ in mount_table(host.pid)]
            assert list(host.view("/run/stagefs-jobs").glob("*")) == []

    def assert_nothing_left(self):
        wait_until(lambda: not self.daemons(), "the daemons to end")
        self.assert_nodes_free()
        assert self.states() == []

    def assert_holds_back(self, job, follower):
        assert self.wait(job) == ["FAILED"]
        wait_until(lambda: self.field(follower, "Reason") == ["DependencyNeverSatisfied"],
                   "the follower's refusal")

    def follow(self, job):
        return self.batch("cat result", f"--dependency=afterok:{job}")


@pytest.fixture
def site(sandbox, meter):
    return PluginSite(sandbox, meter)


def test_a_job_sends_the_origin_only_its_results(site, meter):
    mkdirs = meter.watch("mkdir", "*scratch*")
    job = site.start().batch(f"{site.examples}/simulate.sh 20 >result; stagefs status >/dev/null")
    follower = site.follow(job)
    assert site.wait(job) == site.wait(follower) == ["COMPLETED"]
    assert site.output(job) == "" and site.output(follower).endswith("step 20 done\n")
    assert len(contents(site.home / "results")) == 20 and mkdirs.seen == []
    site.assert_nothing_left()


@pytest.mark.parametrize("flags", ["", "PrologFlags=Alloc\n"], ids=["first-step", "alloc"])
def test_each_step_sees_what_came_before_it_on_any_node(site, flags):
    job = site.start(more=flags).batch(f"""set -e
        on() {{ srun --nodes=1 --ntasks=1 --nodelist=$1 /bin/sh -ec "$2"; }}
        srun /bin/sh -c 'ls; test ! -e script -a ! -e deep'
        echo 1 >script; test ! -e from-b
        on {B} 'cat script; echo 2 >from-b; echo 33 >script'
        cat from-b script; rm from-b; mkdir -p deep/logs; cd deep
        on {B} 'test ! -e ../from-b; echo 4 >b'
        on {A} 'cat b; mv b a'
        srun --output=logs/%t /bin/sh -c 'cat a; ls; stat -f -c %t .'
        cat logs/1""", "--nodes=2", "--export=NONE")
    assert site.wait(job) == ["COMPLETED"]
    log = f"4\na\nlogs\n{FUSE_MAGIC}\n"
    assert site.output(job) == f"1\n2\n33\n4\n{log}"
    assert contents(site.home) == {"script": "33\n", "deep": None, "deep/a": "4\n",
                                   "deep/logs": None, "deep/logs/0": log, "deep/logs/1": log}
    site.assert_nothing_left()


def test_the_steps_on_a_node_share_one_mount_that_no_other_job_sees(site):
    populate(site.work, {"rules": "*.tmp local\n"})
    job = site.start().batch("echo 1 >a.tmp; srun cat a.tmp; srun -n2 stat -c %d . | uniq | wc -l\n"
                             "pause first", f"--stagefs-rules={site.work}/rules", "-n2", "-w", A)
    site.await_pause("first")
    for option in ["--stagefs"], []:
        assert site.client("srun", *option, "-w", A, "ls").stdout == ""
    site.resume("first")
    assert site.wait(job) == ["COMPLETED"] and site.output(job) == "1\n1\n1\n"
    assert contents(site.home) == {}


def test_the_tasks_of_an_array_each_have_a_mount(site):
    job = site.start().batch("mkdir -p out; srun sh -c 'stat -f -c %t . >out/$SLURM_ARRAY_TASK_ID'",
                             "--array=1-12")
    assert site.wait(job) == ["COMPLETED"] * 12
    assert contents(site.home / "out") == {str(n): f"{FUSE_MAGIC}\n" for n in range(1, 13)}
    site.assert_nothing_left()


def test_srun_and_salloc_take_the_option(site):
    make_directory(site.home / "sub", USER)
    write = "stat -f -c %t . >sub/$SLURM_PROCID; stagefs sync sub; exit 3"
    site.start().client("srun", "--stagefs=sub", "--nodes=2", "sh", "-c", write, status=3)
    assert contents(site.home / "sub") == dict.fromkeys("01", f"{FUSE_MAGIC}\n")
    result = site.client("salloc", "--stagefs", "--nodes=2", "sh", "-ec", f"""
        srun -N1 -w {A} sh -c 'echo $STAGEFS_MOUNT >a'; cat a; srun -N1 -w {B} --stagefs cat a""")
    assert result.stdout == f"{site.cwd}\n" * 2
    site.assert_nothing_left()


def test_a_job_that_a_job_submits_has_only_its_own_options(site):
    job = site.start().batch("""mkdir sub; cd sub
        sbatch --wait -N2 --output=plain --wrap 'srun sh -c "! findmnt -t fuse.stagefs -T ."'
        sbatch --wait --stagefs --output=own --wrap 'echo $STAGEFS_MOUNT'
        cat plain own""")
    assert site.wait(job) == ["COMPLETED"]
    assert re.sub("Submitted.*\n", "", site.output(job)) == f"{site.cwd}/sub\n"


def test_a_job_with_another_primary_group_and_an_odd_directory(site):
    directory = make_directory(site.home / "a b,$c\n%j", "ann")
    site.start().ask("setpriv", "--reuid=ann", "--regid=team", "--init-groups", "srun", "--stagefs",
                     "sh", "-c", "stagefs sync . && id -gn >result", cwd=site.cwd / directory.name)
    assert contents(directory) == {"result": "team\n"} and (directory / "result").group() == "team"


def test_a_wrong_request_is_refused_before_it_is_queued(site):
    populate(site.home, {"file": "", "rules": "* flushed\n"})
    site.start()
    for options, cause in [("--stagefs=absent", "No such file"), ("--stagefs=file", "directory"),
                           ("--stagefs=/usr", "may write"),
                           ("--stagefs=/dev/shm", "sticky"), ("--stagefs-rules=rules", "needs"),
                           ("--stagefs --stagefs-rules=rules", "rules:1"),
                           ("--stagefs --stagefs-profile=none", "none")]:
        assert cause in site.client("sbatch", *options.split(), "--wrap=:", status=1).stderr
    assert site.ask("squeue", "-h", "-t", "all") == ""
    assert "whole job" in site.client("salloc", "srun", "--stagefs", "true", status=1).stderr
    assert "cannot have another" in site.client("salloc", "--stagefs", "srun", "--stagefs=..",
                                                "true", status=1).stderr


def test_the_node_checks_the_directory_again(site):
    directory = make_directory(site.work / "sub", USER)
    job = site.start().batch("echo ran", "--hold", f"--stagefs={directory}")
    os.chown(directory, 0, 0)
    site.ask("scontrol", "release", job)
    assert site.wait(job) == ["FAILED"]
    assert "not yours to cover" in site.output(job) and "ran" not in site.output(job)
    site.assert_nothing_left()


@pytest.mark.parametrize("words, cause", [("--cache-size=lots", "lots"), ("stall=1m", "stall=1m"),
                                          ("program=/absent", "no mount")])
def test_a_mistake_in_plugstack_fails_only_the_jobs_that_ask(site, words, cause):
    job = site.start(words).batch("touch ran")
    assert site.wait(job) == ["FAILED"] and cause in site.output(job)
    assert contents(site.home) == {}
    site.client("srun", "--nodes=2", "true")
    site.assert_nothing_left()


@pytest.mark.parametrize("tracking", ["linuxproc", "pgid"])
def test_a_task_gets_each_signal_once_and_keeps_its_status(site, tracking):
    program = site.work / "count"
    program.write_text("""import os, signal, sys, time
taken = {signal.SIGUSR1, signal.SIGUSR2}
signal.pthread_sigmask(signal.SIG_BLOCK, taken)
open(sys.argv[1], "w").close()
while True:
    print(signal.sigwait(taken).name, flush=True)
    time.sleep(1)
    if os.path.exists(sys.argv[1] + "-over"):
        os.kill(os.getpid(), signal.SIGHUP)
    print("again" if signal.sigpending() else "once", flush=True)
""")
    job = site.start(tracking=tracking).batch(f"exec /usr/bin/python3 {program} {site.work}/up")
    site.await_pause("up")
    site.ask("scancel", "--batch", "--signal=USR1", job)
    wait_until(lambda: site.output(job).count("\n") == 2, "the first signal")
    site.ask("scancel", "--full", "--signal=USR2", job)
    wait_until(lambda: site.output(job).count("\n") == 4, "the second")
    site.resume("up")
    site.ask("scancel", "--batch", "--signal=USR1", job)
    assert site.wait(job) == ["FAILED"] and site.field(job, "exit_code") == ["1"]
    assert site.output(job) == "SIGUSR1\nonce\nSIGUSR2\nonce\nSIGUSR1\n"


ENDLESS = f"""if [ -e script ]; then cat script step checkpoint; exit; fi
    trap 'echo 3 >checkpoint; exit 1' TERM
    srun -N1 -n1 -w {B} bash -c 'trap "" TERM; echo 2 >step; pause stepping' &
    echo 1 >script; pause running"""
ENDED = {"script": "1\n", "step": "2\n", "checkpoint": "3\n"}


def start_endless(site, *options):
    job = site.start(more="KillWait=10\n").batch(ENDLESS, "--nodes=2", *options)
    site.await_pause("stepping")
    site.await_pause("running")
    return job


def test_the_time_limit_loses_nothing_on_any_node(site):
    assert site.wait(start_endless(site, "--time=1")) == ["TIMEOUT"]
    assert contents(site.home) == ENDED
    site.assert_nothing_left()


def test_scancel_loses_nothing_on_any_node(site):
    job = start_endless(site)
    site.ask("scancel", job)
    assert site.wait(job) == ["CANCELLED"] and contents(site.home) == ENDED
    site.assert_nothing_left()


def test_a_requeued_job_finds_what_it_wrote(site):
    job = start_endless(site)
    site.ask("scontrol", "requeue", job)
    wait_until(lambda: site.field(job, "State") == ["PENDING"], "the requeue")
    site.ask("scontrol", "update", f"job={job}", "StartTime=now")
    assert site.wait(job) == ["COMPLETED"] and site.output(job).endswith("1\n2\n3\n")
    site.assert_nothing_left()


def test_a_backlog_survives_its_node_and_the_next_job_finds_it(site):
    site.cwd = site.home
    job = site.start("epilog-timeout=1s --max-ops=50").batch(
        "for i in {1..150}; do echo $i >r$i; done; pause written", "-w", A)
    site.await_pause("written")
    site.ask("scancel", job)
    assert site.wait(job) == ["CANCELLED"]
    site.assert_nodes_free()
    wait_until(lambda: "rescued" in site.client("stagefs", "status", ".", status=None).stdout,
               "the rescue archive")
    for pid in site.daemons():
        os.kill(pid, signal.SIGKILL)
    run("sh", "-c", "rm -rf /dev/shm/stagefs-*", node=site.hosts[A])
    assert len(list(site.home.glob("r*"))) < 150
    follower = site.batch("cat r* | sort -n", "-w", B)
    assert site.wait(follower) == ["COMPLETED"]
    assert site.output(follower).endswith("".join(f"{i}\n" for i in range(1, 151)))
    assert contents(site.home) == {f"r{i}": f"{i}\n" for i in range(1, 151)}
    site.assert_nothing_left()


def test_a_long_delivery_outlasts_slurms_limits_for_a_start(site, meter):
    """And the job that left it was safe before Slurm had killed it. The jobs are root's, as the
    meter makes all files that, and another's archives are not trusted."""
    site.start(more="BatchStartTimeout=3\nMessageTimeout=5\nPrologEpilogTimeout=5\n")
    with meter.refuse("create link rename", "home/r*", errno.ETIMEDOUT):
        job = site.batch("trap '' TERM; for i in {1..50}; do echo $i >r$i; done; pause written",
                         "-w", A, user=None)
        site.await_pause("written")
        site.ask("scancel", "--full", "--signal=TERM", job)
        wait_until(lambda: list(site.home.glob(".stagefs-rescue-*/*.rescue")), "the standby")
        for pid in site.daemons():
            os.kill(pid, signal.SIGKILL)
        for state in site.states():
            state.with_name("identity").unlink()
            state.unlink()
        site.resume("written")
        site.wait(job)
    with meter.hold("create link rename", "home/r*") as held:
        batch = site.batch("cat r* | wc -l", "-w", B, user=None)
        step = spawn("srun", "--stagefs", "-w", A, "sh", "-c", "cat r* | wc -l", node=site,
                     cwd=site.cwd, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        held.wait()
        time.sleep(20)
    output, errors = step.communicate()
    assert site.wait(batch) == ["COMPLETED"] and site.output(batch).endswith("50\n")
    assert (step.returncode, output) == (0, "50\n") and "delivering" in errors
    assert "the mount starts once the rest is delivered" in errors + site.output(batch)
    site.assert_nothing_left()


def test_the_next_job_on_the_node_delivers_what_a_failed_one_left(site, meter):
    site.start()
    with meter.refuse("create write", "*", errno.EDQUOT):
        site.client("srun", "--stagefs", "-w", B, "sh", "-c", "echo data >result", status=75)
        site.assert_nodes_free()
    assert site.client("srun", "--stagefs", "-w", B, "cat", "result").stdout == "data\n"
    site.assert_nothing_left()


WRITERS = {"script": "echo data >result", "step": f"srun -N1 -n1 -w {B} sh -c 'echo data >result'"}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_full_quota_fails_the_job_and_keeps_its_files(site, meter, writer):
    site.start()
    with meter.refuse("create write", "*", errno.EDQUOT):
        job = site.batch(f"{WRITERS[writer]}; true", "--nodes=2")
        site.assert_holds_back(job, site.follow(job))
        site.assert_nodes_free()
    assert site.field(job, "exit_code") == [str(75 << 8)]
    assert re.search("result.*Disk quota exceeded", site.output(job))
    host, state = re.findall(r"on (\S+), run: stagefs recover --state (\S+)", site.output(job))[-1]
    site.client("srun", "-w", host, "stagefs", "recover", "--state", state)
    assert contents(site.home) == {"result": "data\n"}
    site.assert_nothing_left()


def test_no_step_starts_without_the_scripts_files(site, meter):
    site.start()
    with meter.refuse("create write", "*", errno.EDQUOT):
        job = site.batch("echo data >input; srun echo early; echo $?; pause full; srun cat input")
        site.await_pause("full")
    site.resume("full")
    assert site.wait(job) == ["COMPLETED"]
    assert site.output(job).endswith("\n75\ndata\n") and "early" not in site.output(job)


def test_a_conflict_in_a_step_fails_the_job(site):
    job = site.start().batch(f"""srun -N1 -n1 -w {B} bash -c 'echo ours >result; pause written'
                                 true""", "--nodes=2")
    site.await_pause("written")
    populate(site.home, {"result": "theirs\n"})
    site.resume("written")
    site.assert_holds_back(job, site.follow(job))
    assert "conflict" in site.output(job)
    assert sorted(contents(site.home).values()) == ["ours\n", "theirs\n"]


def test_a_killed_daemon_fails_the_job_and_loses_nothing(site):
    job = site.start().batch("""echo data >result
        kill -9 $(stagefs status | sed -n 's/.* pid \\([0-9]*\\) .*/\\1/p')""")
    site.assert_holds_back(job, site.follow(job))
    assert contents(site.home) == {"result": "data\n"} and "have arrived" in site.output(job)
    site.assert_nothing_left()


def test_a_short_outage_is_waited_out(site, meter):
    job = site.start().batch("echo data >result; pause written")
    site.await_pause("written")
    with meter.refuse("*", "*", errno.EIO) as outage:
        site.resume("written")
        outage.wait(3)
    assert site.wait(job) == ["COMPLETED"] and contents(site.home) == {"result": "data\n"}


def test_a_slow_flush_is_no_stall(site):
    job = site.start("stall-timeout=8s --max-bandwidth=1M").batch("head -c 20M /dev/urandom >big")
    assert site.wait(job) == ["COMPLETED"] and (site.home / "big").stat().st_size == 20 << 20


@pytest.mark.parametrize("end", ["exit", "scancel"])
@pytest.mark.parametrize("kind", ["errors", "hang"])
def test_a_long_outage_frees_the_nodes_and_the_files_follow(site, meter, kind, end):
    stall = "4s" if end == "exit" else "1h"
    site.start(f"stall-timeout={stall} epilog-timeout=3s", "UnkillableStepTimeout=20\nKillWait=5\n")
    job = site.batch("echo data >result; pause written")
    follower = site.follow(job)
    site.await_pause("written")
    with meter.hold("*") if kind == "hang" else meter.refuse("*", "*", errno.EIO):
        if end == "exit":
            site.resume("written")
            site.assert_holds_back(job, follower)
        else:
            site.ask("scancel", job)
            assert site.wait(job) == ["CANCELLED"]
        site.assert_nodes_free()
        assert re.search("cannot flush|not all files", site.output(job))
    wait_until(lambda: "its files from node-a have arrived" in site.output(job), "the notice")
    assert contents(site.home) == {"result": "data\n"}
    site.assert_nothing_left()


def test_an_origin_that_hangs_at_the_start_costs_only_the_job(site, meter):
    site.start(more="PrologFlags=Alloc\nPrologEpilogTimeout=15\nUnkillableStepTimeout=20\n")
    job = site.batch("echo ran", "--hold", "--chdir=/")
    with meter.hold("*") as hang:
        site.ask("scontrol", "release", job)
        hang.wait()
        wait_until((site.logs / f"job-{job}").exists, "the job's start")
        site.ask("scancel", job)
        assert site.wait(job) == ["CANCELLED"] and "ran" not in site.output(job)
        site.assert_nodes_free()
    site.assert_nothing_left()


def test_a_job_container_that_is_older_than_the_mount(sandbox, meter):
    """The job has a /tmp of its own, so the site is at another path."""
    run("mount", "--rbind", sandbox.top, "/mnt")
    top = Path("/mnt")
    site = PluginSite(SimpleNamespace(work=top / "w", logs=top / "logs", build=top / "build"),
                      SimpleNamespace(directory=meter.directory, point=top / "w/meter"))
    (site.top / "job_container.conf").write_text("AutoBasePath=true\nBasePath=/run/containers\n")
    site.start(more="JobContainerType=job_container/tmpfs\nPrologFlags=Contain\n")
    for host in site.hosts.values():
        run("install", "-d", "-m", "1777", "/run/stagefs", node=host)
    job = site.batch(f"cd {site.cwd}; echo 1 >f; srun cat f; ls /tmp; stat -f -c %t .",
                     "--hold", "--chdir=/", "--nodes=2")
    with meter.hold("*"):
        site.ask("scontrol", "release", job)
        wait_until((site.logs / f"job-{job}").exists, "the job's start")
    assert site.wait(job) == ["COMPLETED"] and site.output(job) == f"1\n1\n{FUSE_MAGIC}\n"
    site.assert_nothing_left()


@pytest.mark.parametrize("command", ["salloc --stagefs --nodes=2", "srun --stagefs --pty bash"])
def test_an_interactive_shell(site, command):
    site.start(more="LaunchParameters=use_interactive_step\n")
    session = spawn("script", "-qec", command, "/dev/null", node=site, cwd=site.cwd, user=USER,
                    env={"SHELL": "/bin/bash"}, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
    session.stdin.write(f"sh -c 'touch {site.work}/up; exec sleep 1000'\n")
    session.stdin.flush()
    site.await_pause("up")
    session.stdin.write("\x03stat -f -c %t . >result; exit 7\n")
    session.stdin.flush()
    session.wait(timeout=60)
    assert session.returncode == 7 and contents(site.home) == {"result": f"{FUSE_MAGIC}\n"}
    site.assert_nothing_left()


def test_a_heterogeneous_batch_job_is_refused(site):
    job = site.start().batch("echo ran", "-n1", ":", "-n1")
    wait_until(lambda: not site.ask("squeue", "-h"), "the job")
    assert site.output(job) == "stagefs: a heterogeneous job cannot have --stagefs\n"
    site.assert_nothing_left()
