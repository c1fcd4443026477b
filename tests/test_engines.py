"""The examples for Parsl, Snakemake, Nextflow and make, run as their comments say."""

import errno
import os
import re
import subprocess
import sys

import pytest

from cluster import Cluster, assert_outputs, run_offline, set_up_example
from harness import SOURCE, Node, contents, need, populate, run, spawn, stagefs, wait_until

pytestmark = [pytest.mark.once, pytest.mark.unsanitized]


def test_make_in_one_mount(meter):
    set_up_example("make", meter.directory)
    changes = meter.watch("create link rename unlink", "out/[!.]*.tmp")
    run("stagefs", "run", "--rules", "make.rules", ".", ".", "--", need("make"), "-j8",
        cwd=meter.point)
    assert_outputs(meter.directory, 10)
    assert changes.seen == []
    run("make", "--question", cwd=meter.directory)


def test_make_with_recipes_on_two_nodes(work, origin):
    set_up_example("make", origin)
    cluster = Cluster(work, origin)
    run(need("make"), "-j4", "WIDTH=4", "SHELL=stagefs-bash", cwd=origin,
        env={**cluster.env, "STAGEFS_ORIGIN": origin, "STAGEFS_RULES": origin / "make.rules"})
    assert cluster.mounted() == [True, True]
    assert_outputs(origin, 4)
    run("make", "--question", "WIDTH=4", cwd=origin)


def snakemake(*arguments):
    return [need("snakemake"), "--config", "width=3", "--latency-wait", "0", *arguments]


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("flush_delay", ["1h", "0"], ids=["short jobs", "long jobs"])
def test_snakemake_with_jobs_on_two_nodes(work, meter, flush_delay):
    (work / "stagefs.conf").write_text(f"flush-delay = {flush_delay}\n")
    set_up_example("snakemake", meter.directory)
    cluster = Cluster(work, meter.point)
    scratch = meter.watch("mkdir create symlink", ".snakemake/shadow/*")
    (work / "submit").write_text(f'#!/bin/sh\n"$1" >>{work}/jobs.log 2>&1 &\necho $!\n')
    (work / "submit").chmod(0o755)
    run_offline(*snakemake("--jobs", 4, "--cluster", work / "submit", "--jobscript", "jobscript"),
                cwd=meter.point, env={**cluster.env, "STAGEFS_ORIGIN": meter.point,
                                      "STAGEFS_PROFILE": "snakemake",
                                      "STAGEFS_CONFIG": work / "stagefs.conf"})
    assert cluster.mounted() == [True, True]
    assert_outputs(meter.directory, 3)
    assert scratch.seen == []
    assert "stagefs:" not in (work / "jobs.log").read_text()
    assert not [name for name in contents(meter.directory) if ".conflict-" in name]
    assert "Nothing to be done" in run_offline(*snakemake("-c1"), cwd=meter.directory).stderr


@pytest.mark.slow
def test_snakemake_in_one_mount(origin):
    set_up_example("snakemake", origin)
    run_offline("stagefs", "run", "--profile", "snakemake", ".", ".", "--", *snakemake("-c2"),
                cwd=origin)
    assert_outputs(origin, 3)
    assert os.listdir(origin / ".snakemake/locks") == []
    assert "7 of 7 steps" in next(origin.glob(".snakemake/log/*")).read_text()
    assert "Nothing to be done" in run_offline(*snakemake("-c1"), cwd=origin).stderr


def requests_of(meter, example, width, ways):
    """Runs each command of `ways` in a copy of the example."""
    cost = {}
    for number, (way, command) in enumerate(ways.items()):
        set_up_example(example, meter.directory / str(number))
        before = meter.counts()
        run_offline(*command, cwd=meter.point / str(number), stdout=subprocess.DEVNULL, stderr=None)
        cost[way] = meter.counts(before)["total"]
        assert_outputs(meter.directory / str(number), width)
    print(example, cost)
    return cost


@pytest.mark.slow
@pytest.mark.parametrize("meter", ["1s"], indirect=True)
def test_what_snakemake_costs_the_origin(meter):
    command = need("snakemake"), "--config", "width=10", "--cores", 8
    cost = requests_of(meter, "snakemake", 10, {
        "direct": command,
        "mounted": ("stagefs", "run", "--profile", "snakemake", ".", ".", "--", *command)})
    assert cost["mounted"] < cost["direct"]


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("script_in_mount", [False, True])
def test_parsl_with_worker_pools_on_two_nodes(work, origin, mount, script_in_mount):
    pool = need("process_worker_pool.py", "parsl")
    set_up_example("parsl", origin)
    cluster = Cluster(work, origin, dispatched=["stagefs"])
    # The pool's launcher asks this before it is dispatched, and the nodes have no mount yet.
    (work / "bin/findmnt").symlink_to("/bin/true")
    login = Node("login")
    if script_in_mount:
        mount(at=origin, node=login, profile="parsl")
    run_offline(os.path.join(os.path.dirname(pool), "python"), "pairs.py", 20, cwd=origin,
                node=login, env=cluster.env, stdout=None, stderr=None)
    assert cluster.dispatched() == ["stagefs"] * 2
    assert_outputs(origin, 20)
    streams = [path.read_text() for path in origin.glob("runinfo/000/task_logs/*/*.stderr")]
    assert len(streams) == 20
    assert all(text.endswith("--> end executable <--\n") for text in streams)
    wait_until(lambda: len(list(origin.glob("runinfo/000/staged/*/*/manager.log"))) == 2,
               "the pools' logs")


PARSL_UNSTAGED = """
exec(open("pairs.py").read().partition("if __name__")[0])
staged_config = lambda _: parsl.Config(usage_tracking=0, executors=[
    HighThroughputExecutor(address="127.0.0.1", max_workers_per_node=2,
                           provider=LocalProvider(init_blocks=2, max_blocks=2))])
main(50)
"""


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("meter", ["1s"], indirect=True)
def test_what_parsl_costs_the_origin(meter):
    python = os.path.join(os.path.dirname(need("process_worker_pool.py", "parsl")), "python")
    cost = requests_of(meter, "parsl", 50, {
        "direct": (python, "-c", PARSL_UNSTAGED),
        "pools mounted": (python, "pairs.py", 50),
        "all mounted": ("stagefs", "run", "--profile", "parsl", ".", ".", "--",
                        python, "pairs.py", 50)})
    assert cost["all mounted"] < min(cost["direct"], cost["pools mounted"])


ATTACHED = """
import subprocess, sys
open("before", "w").close()
task = subprocess.Popen(["stagefs", "exec", "--attach"], stdin=-1, stdout=-1)
assert task.stdout.readline() == b"ready\\n"
with open("out", "w") as out:
    out.write(open("in").read())
task.communicate()
sys.exit(task.returncode)
"""


def test_a_running_process_becomes_a_task(mount, meter, origin):
    fs = mount(origin=meter, flush_delay="1h", ttl="1h")
    populate(origin, {"in": "old"})
    assert (fs / "in").read_text() == "old"
    populate(origin, {"in": "newer"})
    run(sys.executable, "-c", ATTACHED, cwd=fs.point)
    assert contents(origin) == {"in": "newer", "out": "newer"}
    with meter.refuse("create", "*", errno.EDQUOT):
        assert "out: Disk quota" in run(sys.executable, "-c", ATTACHED, cwd=fs.point,
                                        status=75).stderr
    assert "takes no command" in stagefs("exec", "--attach", "--", "true", status=2).stderr
    assert stagefs("exec", "--attach", cwd=origin).stdout == "ready\n"


# What matters of Nextflow's .command.run, in its order.
NEXTFLOW_WRAPPER = """set -eu
trap 'printf $? >{task}/.exitcode' EXIT
cd {task}
touch {task}/.command.begin
{before_script}
ln -s ../../../input input
(set -o pipefail; (bash -ue .command.sh | tee .command.out) 3>&1 1>&2 2>&3 | tee .command.err) &
wait $!
"""


@pytest.mark.parametrize("status", [0, 3])
def test_nextflows_exit_file_comes_after_the_outputs(meter, origin, status):
    config = (SOURCE / "examples/nextflow/nextflow.config").read_text()
    task = "work/ab/cdef"
    populate(origin, {
        "input": "data\n",
        f"{task}/.command.sh": f"cp input tmp; cp tmp result; rm tmp; echo done; exit {status}",
        f"{task}/.command.run": NEXTFLOW_WRAPPER.format(
            task=meter.point / task, before_script=re.search("beforeScript = '(.*)'", config)[1])})
    scratch, announced = meter.watch("create", "*/tmp"), meter.watch("link rename", "*/.exitcode")
    with meter.hold("link rename", "*/result") as result:
        wrapper = spawn("bash", origin / task / ".command.run", stderr=subprocess.DEVNULL)
        wait_until(lambda: result.seen, "the output's flush")
        assert announced.seen == [] and not (origin / task / ".exitcode").exists()
    assert wrapper.wait() == status
    left = contents(origin / task)
    assert [left[name] for name in (".exitcode", "result", ".command.out")] == [
        str(status), "data\n", "done\n"]
    assert scratch.seen == [] and announced.seen
