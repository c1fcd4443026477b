"""What a site relies on where users share a node: ceilings, and a place and room for each state."""

import errno
import json
import os
import shutil
import time
from pathlib import Path

import pytest

from harness import OTHER_USER, USER, contents, populate, random_bytes, run, sh, stagefs
from harness.faults import MIB
from harness.mount import make_directory

pytestmark = pytest.mark.once

CEILINGS = "cache-size-ceiling = 32M\r\nMax_Ops_Ceiling = 5000\r\nmax-bandwidth-ceiling = 50M\r\n"
LIMITS = 32 * MIB, 5000, 50 * MIB
HOME = Path("/dev/shm/stagefs-65534")


@pytest.fixture
def system_file(work):
    """/etc/stagefs.conf, in an /etc that only this test sees."""
    real, own = make_directory(work / "real"), make_directory(work / "etc")
    run("mount", "--rbind", "/etc", real)
    for path in real.iterdir():
        if path.is_symlink():
            (own / path.name).symlink_to(os.readlink(path))
        elif path.name != "stagefs.conf":
            (own / path.name).symlink_to(path)
    (own / "stagefs.conf").write_text(CEILINGS)
    run("mount", "--bind", own, "/etc")
    yield own / "stagefs.conf"
    run("umount", "--lazy", "/etc")


def limits(status):
    return status["cache"]["limit"], status["sent"]["max_ops"], status["sent"]["max_bandwidth"]


def test_no_option_or_variable_lifts_a_ceiling(system_file, mount, work, origin):
    (work / "own.conf").write_text("max-ops-ceiling = 9000\ncache-size = 1G\nmax-ops = 0\n")
    assert limits(mount(user=USER).status()) == LIMITS
    assert limits(mount(user=USER, env={"STAGEFS_CONFIG": work / "own.conf"}).status()) == LIMITS
    greedy = mount(user=USER, cache_size="1G", max_ops=9000, max_bandwidth=0,
                   input_cache="/dev/shm", input_cache_size="1G", env={"STAGEFS_CONFIG": ""})
    assert limits(greedy.status()) == LIMITS
    assert greedy.status()["input_cache"]["limit"] == 32 * MIB
    assert "--max-ops is lowered to the site's ceiling, 5000" in greedy.log()
    modest = mount(user=USER, cache_size="8M", max_ops=4000, max_bandwidth="1M")
    assert limits(modest.status()) == (8 * MIB, 4000, MIB) and modest.log() == ""
    job = stagefs("run", "--cache-size", "1G", origin, origin, "--", "stagefs", "status", "--json",
                  origin, user=USER)
    assert limits(json.loads(job.stdout)) == LIMITS and "--cache-size is lowered" in job.stderr


def test_set_keeps_to_the_ceilings_as_they_are_now(system_file, mount):
    m = mount(user=USER)
    assert m.stagefs("set", "--max-ops", 4000, m.point).stderr == ""
    assert limits(m.status())[1] == 4000
    said = m.stagefs("set", "--max-ops", 0, "--max-bandwidth", "1G", m.point).stderr
    assert said.count("the site's ceiling") == 2 and limits(m.status()) == LIMITS
    system_file.write_text("not an option!\nmax-ops-ceiling = 7000\n")
    m.stagefs("set", "--max-ops", 0, m.point)
    assert limits(m.status())[1] == 7000


def test_doctor_knows_the_ceilings(system_file, origin):
    said = stagefs("doctor", "--cache-size", "1G", make_directory(origin, USER), user=USER,
                   env={"STAGEFS_CONFIG": ""}).stdout
    for finding in ("warn  ceiling     --cache-size is lowered to the site's ceiling, 32 MiB",
                    "--max-ops of up to 5000", "--max-bandwidth of up to 50 MiB",
                    "cache       32 MiB of memory"):
        assert finding in said


@pytest.mark.parametrize("line", ["max-ops-ceiling = 0", "max-ops-ceiling = 2k",
                                  "cache-size-ceiling = lots", "max-bandwidth-ceiling"])
def test_a_bad_ceiling_is_refused(work, origin, line):
    (work / "conf").write_text(f"ttl = 1s\n{line}\n")
    said = stagefs("mount", origin, origin, env={"STAGEFS_CONFIG": work / "conf"}, status=1).stderr
    assert f"conf:2: {line.split()[0]} takes" in said


def test_another_user_cannot_take_the_place_for_states(mount, origin, work):
    sh(f"mkdir -m 777 {HOME}; touch {HOME}.1; ln -s {work} {HOME}.2", user=OTHER_USER)
    m = mount(user=USER, state=None, flush_delay="1h")
    m.sh("echo data >f")
    state = m.status()["state"]
    assert Path(state).parent.stat().st_mode & 0o777 == 0o700 and not os.listdir(HOME)
    m.kill()
    sh(f"rm -r {HOME} {HOME}.1 {HOME}.2", user=OTHER_USER)
    assert m.start().status()["state"] == state
    m.kill()
    run("umount", "--lazy", m.point)
    for user in USER, None:
        assert [row["state"] for row in json.loads(stagefs("list", "--json", user=user).stdout)] \
            == [state]
    stagefs("recover", "--all", user=USER)
    assert contents(origin) == {"f": "data\n"}


def run_another_job_in_full_memory(origin):
    with pytest.raises(OSError) as full, open("/dev/shm/filler", "wb") as filler:
        with open("/dev/zero", "rb") as zeros:
            shutil.copyfileobj(zeros, filler)
    assert full.value.errno == errno.ENOSPC

    other = make_directory(origin.parent / "other", OTHER_USER)
    stagefs("run", other, other, "--", "sh", "-c", f"echo data >{other}/f", user=OTHER_USER)
    assert contents(other) == {"f": "data\n"}


def test_clean_caches_shrink_for_a_mount_that_would_not_start(mount, origin):
    run("mount", "-t", "tmpfs", "-o", "size=48M", "tmpfs", "/dev/shm")
    inputs = {f"in{i}": random_bytes(MIB, i) for i in range(24)}
    populate(origin, inputs)
    first = mount(user=USER, state=None, cache_size="40M", flush_delay="1h")
    first.sh("cat in* >/dev/null; echo unflushed >out")
    first.prefetch()
    run_another_job_in_full_memory(origin)
    assert MIB < first.status()["cache"]["used"] < 12 * MIB
    first.sh(f"cmp in0 {origin}/in0")
    first.sync()
    assert (origin / "out").read_text() == "unflushed\n"


def test_input_caches_shrink_too(mount, origin):
    run("mount", "-t", "tmpfs", "-o", "size=48M", "tmpfs", "/dev/shm")
    populate(origin, {f"in{i}": random_bytes(MIB, i) for i in range(24)})
    first = mount(user=USER, input_cache="/dev/shm", input_cache_size="40M")
    time.sleep(2.1)  # younger files are not kept
    first.sh("cat in* >/dev/null")
    first.evict()
    assert first.status()["input_cache"]["used"] >= 24 * MIB
    run_another_job_in_full_memory(origin)
    assert MIB < first.status()["input_cache"]["used"] < 12 * MIB
