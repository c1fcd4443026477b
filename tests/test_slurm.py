"""examples/slurm under a real Slurm."""

import os
import re

import pytest

from harness import OTHER_USER, USER, contents, is_mounted, run, sh, stagefs, wait_until
from harness.mount import make_directory
from harness.people import TEAM
from slurm_site import FUSE_MAGIC, Site

pytestmark = [pytest.mark.slow, pytest.mark.once, pytest.mark.unsanitized, pytest.mark.timeout(400)]


@pytest.fixture
def cluster(sandbox):
    return Site(sandbox)


@pytest.fixture
def home(origin):
    return make_directory(origin, USER)


def results(steps):
    return {f"{step}.txt": "".join(f"{n}\n" for n in range(1, step + 1))
            for step in range(1, steps + 1)}


def test_a_batch_job_sends_the_origin_only_its_results(cluster, home, meter):
    mkdirs, renames = meter.watch("mkdir"), meter.watch("rename")
    job = cluster.start().submit(cluster.examples / "job.sbatch", cluster.examples / "simulate.sh",
                                 20, cwd=meter.point)
    assert cluster.wait(job) == ["COMPLETED"]
    assert contents(home / "results") == results(20)
    assert (home / f"slurm-{job}.out").read_text().endswith("step 20 done\n")
    assert (home / f"stagefs-{job}.err").read_text() == ""
    (_, made), = mkdirs.seen
    assert made == "results" or ("rename", made, "results") in renames.seen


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


def start_with_hooks(cluster, top, work, build, more=""):
    """The prolog and epilog, with syslog in a file."""
    (cluster.examples / "site.sh").write_text(f"""
        PATH={build}:$PATH STAGE_PATH={top}/%u RECORDS={work}/records FLUSH_SECONDS=20 {more}
        export STAGEFS_CONFIG={os.environ["STAGEFS_CONFIG"]}
        logger() {{ command logger --no-act --stderr --socket-errors=off "$@" 2>>{work}/syslog; }}
    """)
    (work / "syslog").touch()
    return cluster.start(f"Prolog={cluster.examples}/prolog.sh\nPrologFlags=Alloc\n"
                         f"Epilog={cluster.examples}/epilog.sh\nPrologEpilogTimeout=40\n")


@pytest.fixture
def site(cluster, scratch, work, build):
    return start_with_hooks(cluster, scratch, work, build, "MOUNT_SECONDS=30")


def submit_script(site, script, user=USER):
    return site.submit(f"--output={site.logs}/job-%j", "--wrap", f"set -e; {script}", cwd="/",
                       user=user)


def test_a_users_jobs_share_one_mount_until_the_last_ends(site, scratch, origin, work):
    stage = scratch / USER
    sh("mkfifo -m 666 go")
    first = submit_script(site, f"umask 77; echo 1 >{stage}/first; touch {work}/going\n"
                                f"cat {work}/go")
    wait_until((work / "going").exists, "the first job")
    assert is_mounted(stage) and contents(origin / USER) == {}

    second = submit_script(site, f"srun cp {stage}/first {stage}/second")
    other = submit_script(site, f"echo 3 >{scratch}/{OTHER_USER}/f; ! cat {stage}/first",
                          user=OTHER_USER)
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


WHERE = "pwd; stat --file-system --format=%t ."


def test_jobs_start_inside_the_mount(site, scratch, origin):
    stage = make_directory(scratch / USER, USER)
    inside = f"{stage}\n{FUSE_MAGIC}\n"
    job = site.submit("--wrap", f"{WHERE}; srun --output=step sh -c '{WHERE}'", cwd=stage)
    assert site.wait(job) == ["COMPLETED"]
    assert contents(origin / USER) == {f"slurm-{job}.out": inside, "step": inside}
    alone = run("srun", "sh", "-c", WHERE, node=site, cwd=stage, user=USER)
    assert (alone.stdout, alone.stderr) == (inside, "")


def test_a_job_with_another_primary_group_uses_the_mount(site, scratch, origin):
    stage = make_directory(scratch / "ann", "ann")
    job = site.ask("setpriv", "--reuid=ann", "--regid=team", "--init-groups", "sbatch",
                   "--parsable", "--output=out", "--wrap", f"({WHERE}) >result", cwd=stage)
    assert site.wait(job) == ["COMPLETED"]
    assert contents(origin / "ann") == {"out": "", "result": f"{stage}\n{FUSE_MAGIC}\n"}
    assert (origin / "ann/result").stat().st_gid == TEAM


def test_a_hung_origin_drains_no_node(cluster, meter, home, work, build):
    site = start_with_hooks(cluster, meter.point, work, build)
    with meter.hold("*"):
        assert site.wait(submit_script(site, "true")) == ["COMPLETED"]
        site.wait_idle()
    assert "directly" in (work / "syslog").read_text()
    assert not is_mounted(meter.point / USER)


def test_an_origin_that_hangs_under_the_mount_drains_no_node(cluster, meter, home, work, build):
    site = start_with_hooks(cluster, meter.point, work, build, "MOUNT_SECONDS=30")
    make_directory(home / USER, USER)
    sh("mkfifo -m 666 go")
    job = submit_script(site, f"echo data >{meter}/{USER}/result; cd {work}; touch going; cat go")
    wait_until((work / "going").exists, "the job")
    with meter.hold("*"):
        (work / "go").write_text("")
        assert site.wait(job) == ["COMPLETED"]
        site.wait_idle()
    assert site.wait(submit_script(site, "true")) == ["COMPLETED"]
    assert contents(home / USER) == {"result": "data\n"} and not is_mounted(meter.point / USER)
