"""`stagefs bench`, and the benchmark scripts at a size that only shows that they work."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from harness import SOURCE, USER, alive, contents, need, populate, run, spawn, stagefs, wait_until
from harness.mount import make_directory
from harness.sandbox import mount_table

# True in the run through stagefs.
STAGED = 'findmnt -nt fuse.stagefs -T . >/dev/null'


@pytest.fixture(autouse=True)
def leaves_nothing(work, origin):
    """DIR is `origin`. It keeps what it had, and no mount or temporary directory stays."""
    os.environ["TMPDIR"] = str(make_directory(work / "tmp"))
    os.chmod(work / "tmp", 0o777)
    populate(origin, {"theirs": "untouched"})
    mounts = mount_table()
    yield
    assert contents(origin) == {"theirs": "untouched"}
    assert not os.listdir(work / "tmp") and mount_table() == mounts


def bench(*arguments, **options):
    __tracebackhide__ = True
    return json.loads(stagefs("bench", "--json", "origin", *arguments, **options).stdout)


def test_the_storm_costs_the_origin_far_less_through_stagefs(io):
    result = bench("--tasks", 72, "--io", io)
    direct, staged = (result[run]["requests"]["by_kind"] for run in ("direct", "staged"))
    assert (direct["symlink"], direct["rmdir"], direct["write"]) == (2 * 72, 3 * 72, 61 * 72)
    assert staged["symlink"] == staged["rmdir"] == 0 and staged["write"] <= 3 * 72
    assert result["staged"]["requests"]["bytes_written"] >= 72 * 4096
    assert result["staged"]["seconds_flushed"] > result["staged"]["seconds"]
    assert result["staged"]["absorbed"]["by_kind"]["symlink"] == 2 * 72
    assert result["trees"]["same"] and result["trees"]["entries"] > 3 * 72
    assert result["staged"]["io"] == io or io == "auto"


@pytest.mark.once
def test_a_user_gets_the_runs_side_by_side(origin):
    make_directory(origin, USER)
    lines = stagefs("bench", "--tasks", 10, "origin", user=USER).stdout.splitlines()
    rows = {line[:28].strip(): line[28:].split() for line in lines}
    assert lines[0].split() == ["direct", "stagefs", "gain"]
    assert rows["symlink"] == ["20", "0"]
    assert {"Tasks per second", "Seconds until all is flushed"} < rows.keys()
    text = "\n".join(lines)
    assert "\nBoth runs left the same tree" in text and "stagefs saved the origin " in text
    assert f"Measured on {os.uname().nodename} at {time.gmtime().tm_year}-" in text
    assert 0 < int(rows["in the busiest second"][1]) <= int(rows["Requests to the origin"][1])


@pytest.mark.once
@pytest.mark.parametrize("meter", [[], ["--no-meter"]])
def test_a_command_runs_on_a_copy_of_the_seed(work, meter):
    populate(work, {"seed/in/a": "1\n", "seed/.b": "2\n", "job": """#!/bin/sh -e
        echo chatter; cat in/a .b >sum; rm in/a; ln -s "$PWD/sum" link; mkdir -m 500 sealed"""})
    os.chmod("job", 0o755)
    result = bench("--seed", "seed", "--keep", *meter, "--", "./job")
    assert result["trees"]["same"] and ("requests" in result["direct"]) == (not meter)
    for tree in "direct", "staged":
        assert Path(result["kept"], tree, "sum").read_text() == "1\n2\n"
    assert contents("seed") == {"in": None, "in/a": "1\n", ".b": "2\n"}
    run("rm", "-r", result["kept"])


@pytest.mark.once
def test_every_kind_of_difference_is_found_unless_it_is_ignored():
    script = f"""mkdir logs; echo same >same; echo $$ >logs/pid; echo $$ >a.pid
        if {STAGED}; then echo a >bytes; echo a >size; ln -s a link; mkdir type; : >extra
        else echo b >bytes; : >size; ln -s b link; : >type; : >lost; umask 77; fi; : >mode"""
    result = bench("--ignore", "logs/, *.pid", "--", "sh", "-c", script, status=1)
    assert {each["path"]: each["what"] for each in result["trees"]["differences"]} == {
        "bytes": "has other bytes", "size": "has another size", "link": "has another target",
        "type": "has another type", "mode": "has another mode",
        "extra": "exists only after stagefs", "lost": "is missing after stagefs"}


@pytest.mark.once
def test_mount_options_reach_the_mount_and_the_result_makes_a_report(work):
    populate(work, {"rules": "*.tmp local\n"})
    result = bench("--rules", "rules", "--stats", "stats.json", "--latency", "1ms", "--ignore",
                   "*.tmp", "--", "sh", "-c", "echo x >a.tmp; echo yz >b")
    assert [result[run]["requests"]["bytes_written"] for run in ("direct", "staged")] == [5, 3]
    (work / "result.json").write_text(json.dumps(result))
    stagefs("report", "result.json", "stats.json")
    page = (work / "stagefs-report.html").read_text()
    assert "added latency: 1 ms" in page and "1 mount on 1 host served" in page


@pytest.mark.once
@pytest.mark.unsanitized
@pytest.mark.slow
@pytest.mark.parametrize("job, kind", [("results", "create"), ("untar", "create"),
                                       ("clone", "create"), ("scan", "open")])
def test_an_everyday_job_touches_its_files(job, kind):
    result = bench("--job", job)
    assert result["job"] == job and result["trees"]["same"] and result["trees"]["entries"] > 1000
    assert result["direct"]["requests"]["by_kind"][kind] >= 1000


@pytest.mark.once
@pytest.mark.unsanitized
def test_a_second_job_reads_nothing_at_the_origin(work):
    result = bench("--job", "import", "--second", "--input-cache", "inputs")
    assert result["direct"]["requests"]["bytes_read"] > 1 << 20
    assert result["staged"]["requests"]["bytes_read"] == 0
    (work / "result.json").write_text(json.dumps(result))
    stagefs("report", "result.json")
    assert "The job import, run a second time," in (work / "stagefs-report.html").read_text()


@pytest.mark.once
@pytest.mark.unsanitized
@pytest.mark.parametrize("job", ["results", "untar", "clone", "scan"])
def test_an_everyday_job_notices_a_wrong_byte(work, job):
    def step(name, **options):
        return run(SOURCE / "bench/jobs.sh", name, job, work / "local", cwd="top", **options)

    populate(work, {"local": None, "top": None})
    step("prepare"), step("run"), step("check")
    with open(next(work.glob("top/**/999")), "r+b") as file:
        file.write(b"x")
    assert "right bytes" in step("run" if job == "scan" else "check", status=1).stderr


@pytest.mark.once
def test_an_interrupt_ends_the_workload_and_clears_up(work):
    script = f"{STAGED} || exit 0; sleep 600 & echo $! >{work}/new; mv {work}/new {work}/pid; wait"
    child = spawn("stagefs", "bench", "origin", "--", "sh", "-c", script, stderr=subprocess.PIPE)
    wait_until((work / "pid").exists)
    child.send_signal(signal.SIGTERM)
    assert "interrupted" in child.communicate()[1] and child.returncode == 1
    wait_until(lambda: not alive(int((work / "pid").read_text())))


@pytest.mark.once
@pytest.mark.parametrize("arguments, status, message", [
    ([], 2, "an argument is missing"),
    (["origin", "make"], 2, "a command goes after --"),
    (["origin", "--workers", "0"], 2, "from 1 to 1024"),
    (["origin", "--cache-size", "big"], 2, "a size such as"),
    (["origin", "--ignore", "[a"], 2, "--ignore"),
    (["origin", "--no-meter", "--latency", "1ms"], 2, "need the meter"),
    (["origin", "--job", "absent"], 2, "results|untar"),
    (["origin", "--job", "scan", "--", "true"], 2, "its own command"),
    (["origin", "--second"], 2, "cannot run twice"),
    (["absent"], 1, "cannot make a scratch directory in absent"),
    (["origin", "--seed", "absent"], 1, "cannot read the seed absent"),
    (["origin", "--seed", "."], 1, "copied into itself"),
    (["origin", "--profile", "absent", "--", "true"], 1, "no profile 'absent'"),
    (["origin", "--", "absent"], 1, "cannot run absent"),
    (["origin", "--", "sh", "-c", "exit 3"], 1, "status 3 when run directly"),
    (["origin", "--", "sh", "-c", f"! {STAGED}"], 1, "status 1 when run through stagefs")])
def test_failures_are_named(arguments, status, message):
    assert message in stagefs("bench", *arguments, status=status).stderr


def script(name, build, *arguments, **options):
    __tracebackhide__ = True
    return run(SOURCE / "bench" / name, "--build", build, "--rounds=1", "--latency=0",
               "--json=samples.json", *arguments, **options)


def samples():
    return json.loads(Path("samples.json").read_text())["samples"]


@pytest.mark.once
@pytest.mark.unsanitized
def test_compare_measures_each_place(build):
    need("bindfs"), need("fuse-overlayfs")
    places = ["origin", "fuse-overlayfs", "no-rules", "daemon", "bindfs", "tmpfs"]
    table = script("compare", build, "--tasks=16", *places).stdout
    assert table.count("\n|") == 2 + len(places)
    assert [samples()[place][0]["symlink"] for place in ("origin", "daemon")] == [2, 0]


@pytest.mark.once
@pytest.mark.unsanitized
def test_a_storm_that_loses_a_file_gives_no_figure(work, build):
    populate(work, {"lossy": f'#!/bin/sh\n{build}/bench/storm "$@" && rm "$1/shared/out/t3"\n'})
    os.chmod("lossy", 0o755)
    result = script("compare", build, "--tasks=8", "--storm=./lossy", "tmpfs", status=1)
    assert "shared/out" in result.stderr and not result.stdout


@pytest.mark.once
@pytest.mark.unsanitized
@pytest.mark.timeout(300)
@pytest.mark.parametrize("benchmarks", [
    "sustained shell barriers bulk directory long null",
    pytest.param("mounts", marks=pytest.mark.slow),
    pytest.param("flushed", marks=pytest.mark.slow)])
def test_each_benchmark_runs(build, benchmarks):
    if benchmarks == "flushed":
        need("rclone")
    table = script("targets", build, "--scale=0.002", *benchmarks.split()).stdout
    assert list(samples()) == benchmarks.split()
    assert all(f"| {name} (" in table for name in benchmarks.split())


@pytest.mark.once
@pytest.mark.unsanitized
@pytest.mark.timeout(600)
@pytest.mark.parametrize("arguments, rows", [
    ("results --way=stagefs", 2), pytest.param("", 22, marks=pytest.mark.slow)])
def test_the_everyday_table_has_each_row(build, arguments, rows):
    assert script("everyday", build, *arguments.split()).stdout.count("\n|") == 2 + rows
    assert samples()["results"]["direct"][0]["create"] == 1000


@pytest.mark.once
@pytest.mark.parametrize("command, untouched", [("true", True), ("ls", False)])
def test_a_command_that_never_touches_the_directory_is_warned_of(work, command, untouched):
    result = stagefs("bench", "--json", "origin", "--stats", work / "s.stats", "--", command)
    assert ("never touched" in result.stderr) == untouched
    populate(work, {"bench.json": result.stdout})
    printed = stagefs("report", "s.stats", "bench.json", "-o", "page.html").stdout
    assert ("No program touched 1 mount" in printed) == untouched
    assert ("never touched" in Path("page.html").read_text()) == untouched
    kind = run("findmnt", "-no", "FSTYPE", "-T", "origin").stdout.split()[-1]
    assert json.loads(result.stdout)["filesystem"] == kind


def follow_advice(*workload):
    """Runs it with each piece of advice, which must save a fifth. Returns their options."""
    first = bench(*workload)
    for each in first["advice"]:
        result = bench(*each["options"], *workload)
        assert result["share_saved"] > first["share_saved"]
        assert result["staged"]["requests"]["total"] < 0.8 * first["staged"]["requests"]["total"]
    return [each["options"] for each in first["advice"]]


@pytest.mark.once
@pytest.mark.unsanitized
def test_advice_names_the_costly_directory_and_helps(work):
    populate(work, {"seed/it's [out]/old": "", "seed/log/old": ""})
    script = """for i in $(seq 120); do echo $i >"it's [out]/$i"; done; echo done >log/a"""
    assert follow_advice("--seed", "seed", "--", "sh", "-c", script) == [
        ["--rule", rf"/it\'s\ \[out]/** {word}"] for word in ("pack", "inplace")]


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.timeout(600)
@pytest.mark.parametrize("job", ["results", "untar", "clone", "scan", "import"])
def test_advice_helps_each_everyday_job(job):
    assert follow_advice("--job", job)


@pytest.mark.once
@pytest.mark.unsanitized
@pytest.mark.slow
def test_the_benchmarks_of_packs_count_requests(build):
    script("packs", build, "--members=2000", "--packs=8", "members", "packs")
    assert samples()["members"]["pack"][0]["total"] <= 30
    assert list(samples()["packs"]) == ["2", "4", "8"]
