"""The batch profile, and several profiles at once."""

import json
import subprocess

import pytest

from harness import contents, populate, run, spawn, stagefs, wait_for_contents

pytestmark = pytest.mark.once

PYTHON = {"PYTHONDONTWRITEBYTECODE": None, "PYTHONPYCACHEPREFIX": None}


def kinds(*arguments, **options):
    rows = json.loads(stagefs("rules", "--json", *arguments, **options).stdout)
    return [(row["words"][0]["word"], row["words"][0].get("source")) for row in rows]


@pytest.mark.parametrize("options", [["--profile", "batch", "--profile", "snakemake"],
                                     ["--profile", "Batch, snakemake"]])
def test_profiles_add_up_and_the_later_one_wins(options):
    found = kinds(*options, "job.lock", ".snakemake/shadow/x.log", "a.out")
    assert [word for word, _ in found] == ["through", "hold", "flush"]
    assert found[1][1] == "profile snakemake"
    assert "no profile 'nope'" in stagefs("rules", *options, "--profile=nope", status=1).stderr


def test_the_command_line_replaces_the_configured_profiles(work, mount):
    (work / "conf").write_text("profile = batch\nprofile = swift\n")
    env = {"STAGEFS_CONFIG": work / "conf"}
    configured, given = mount(env=env), mount(env=env, profile="swift")
    for fs, first in (configured, "through"), (given, "flush"):
        assert [word for word, _ in kinds(fs / "x.lock", fs / "r/jobs/x")] == [first, "hold"]


def test_a_recovery_follows_all_profiles(mount, origin):
    fs = mount(profile="batch,swift", flush_delay="1h")
    fs.sh("mkdir __pycache__ r; touch __pycache__/m.pyc r/_wrapper.log r/kept")
    fs.kill()
    stagefs("recover", "--state", fs.state)
    assert contents(origin) == {"r": None, "r/kept": ""}


def test_output_arrives_while_it_is_open(mount, origin):
    fs = mount(profile="batch", flush_delay="50ms")
    job = fs.spawn("exec >slurm-1.out 2>job.err; echo one; echo oops >&2; read; echo two; read",
                   stdin=subprocess.PIPE)
    wait_for_contents(origin, {"slurm-1.out": "one\n", "job.err": "oops\n"})
    print(file=job.stdin, flush=True)
    wait_for_contents(origin, {"slurm-1.out": "one\ntwo\n", "job.err": "oops\n"})
    job.communicate("\n")


@pytest.mark.parametrize("options, cached", [([], 1), (["--profile", "batch"], 0)])
def test_an_array_imports_one_module(origin, options, cached):
    populate(origin, {"util.py": "x = 1\n"})
    tasks = [spawn("stagefs", "run", *options, "--flush-delay=1h", ".", ".", "--",
                   "/usr/bin/python3", "-c", "import util; print(flush=True); input()", cwd=origin,
                   env=PYTHON, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(3)]
    assert [task.stdout.readline() for task in tasks] == ["\n"] * 3
    for task in tasks:
        print(file=task.stdin, flush=True)
    assert [task.wait() for task in tasks] == [0] * 3
    assert len(list(origin.rglob("*.pyc*"))) == cached


def test_a_cache_at_the_origin_is_read_outdated_and_removed(origin):
    def job(script):
        return stagefs("run", "--profile", "batch", ".", ".", "--", "sh", "-ec", script,
                       cwd=origin, env=PYTHON)

    show = "/usr/bin/python3 -v -c 'import pkg; print(pkg.x)'"
    populate(origin, {"pkg/__init__.py": "x = 1\n"})
    run("sh", "-c", show, cwd=origin, env=PYTHON)
    assert "pkg/__pycache__/__init__" in next(
        line for line in job(show).stderr.splitlines() if "matches" in line and "pkg/" in line)
    assert job(f"echo 'x = 22' >pkg/__init__.py; {show}").stdout == "22\n"
    assert job(f"{show}; rm -r pkg").stdout == "22\n"
    assert list(origin.iterdir()) == []
