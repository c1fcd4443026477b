"""stagefs status and stagefs pending."""

import errno
import json
import os
import pty
import re
import socket
import subprocess

import pytest

from harness import OTHER_USER, USER, need, populate, run, spawn, stagefs, wait_until
from harness.mount import make_directory

pytestmark = pytest.mark.once

HOSTILE = 'a\nstagefs: forged \x1b[2J"\\ \udcff\u009b'
ESCAPED = r'a\x0astagefs: forged \x1b[2J"\x5c \xff\xc2\x9b'


def rows(text):
    return dict(re.findall(r"^  (\S+(?: second)?) +(.*)$", text, re.M))


def samples(text):
    return {series: float(value)
            for series, value in re.findall(r"^(\w+\{.*\}) (\S+)$", text, re.M)}


def series(name, mount, more="", job="", ordinal=1):
    return (f'stagefs_{name}{{mountpoint="{mount}",user="{getattr(mount, "user", None) or "root"}",'
            f'batch_job="{job}",ordinal="{ordinal}"{more}}}')


def test_status_shows_what_is_held_and_what_has_left(mount, origin):
    populate(origin, {"input": "i" * 2048})
    m = mount(flush_delay="1h", cache_size="64M", max_ops=5000, rules="*.tmp local")
    m.sh("cat input >/dev/null; head -c 3072 /dev/zero >out; echo x >a.tmp")
    text = stagefs("status", m.point).stdout
    shown = rows(text)
    assert text.startswith(f"{m.point}\n")
    assert (shown["origin"], shown["state"]) == (str(origin), str(m.state))
    assert shown["daemon"] == f"pid {m.pid} on {os.uname().nodename}"
    assert " of 64 MiB" in shown["cache"]
    assert shown["pending"].startswith("1 entry (3.0 KiB)")
    assert shown["local"].startswith("1 entry (2 B)")
    assert shown["limit"] == "5000 requests a second"

    m.sync()
    shown = rows(stagefs("status", m.point).stdout)
    assert shown["pending"] == "nothing"
    assert shown["data"] == "2.0 KiB fetched, 3.0 KiB flushed"
    assert f" {m.sent()['total']} sent to the origin" in shown["requests"]


def test_a_failure_is_named_and_its_name_stays_text(mount, meter):
    m = mount(origin=meter, flush_delay="1h")
    meter.refuse("create", "*", errno.EDQUOT)
    (m / HOSTILE).write_text("data")
    m.sync(status=1)
    status, pending = stagefs("status", m.point).stdout, stagefs("pending", m.point).stdout
    assert rows(status)["failed"].startswith(f"{ESCAPED}: Disk quota exceeded")
    assert pending.splitlines()[1].endswith(ESCAPED) and "Disk quota exceeded" in pending
    assert m.status()["failed"][0]["path"] == ESCAPED
    assert all(line.isprintable() for line in (status + pending).split("\n"))


def test_without_a_path_it_takes_the_current_mount_or_all_of_yours(mount, work):
    def points(**options):
        lines = stagefs("status", "--json", **options).stdout.splitlines()
        return sorted(json.loads(line)["mountpoint"] for line in lines)

    assert "no stagefs mount" in stagefs("status", status=1).stderr
    first, second = mount(), mount(user=USER)
    assert points() == [str(first.point), str(second.point)]
    assert points(cwd=first.point) == [str(first.point)]
    assert points(user=USER) == [str(second.point)]
    assert "no stagefs mount" in stagefs("status", user=OTHER_USER, status=1).stderr


def test_the_private_mount_of_a_run_is_reached_from_outside(origin):
    make_directory(origin, USER)
    job = spawn("stagefs", "run", "--flush-delay", "1h", ".", ".", "--", "sh", "-c",
                "touch out; echo going; cat", cwd=origin, user=USER, stdin=subprocess.PIPE,
                stdout=subprocess.PIPE)
    assert job.stdout.readline() == "going\n"
    stagefs("set", "--all", "--max-ops", 77)
    status = json.loads(stagefs("status", "--json").stdout)
    assert (status["mountpoint"], status["sent"]["max_ops"]) == (str(origin), 77)
    assert stagefs("pending", status["state"], user=USER).stdout.endswith(" out\n")
    assert f'stagefs_up{{mountpoint="{origin}",' in stagefs("status", "--prometheus").stdout
    job.communicate("")
    assert "stagefs_up{" not in stagefs("status", "--prometheus").stdout


@pytest.mark.parametrize("command", [["status"], ["status", "--prometheus"], ["pending", "--json"]])
def test_a_path_outside_any_mount_is_refused(work, command):
    result = stagefs(*command, work, status=1)
    assert "is not in a stagefs mount" in result.stderr and result.stdout == ""


def test_a_dead_mount_gets_the_command_that_recovers_it(mount):
    m = mount(flush_delay="1h")
    (m / "f").write_text("data")
    m.kill()
    for command in "status", "pending":
        result = stagefs(command, "--json", m.point, status=1)
        assert f"stagefs recover --state {m.state}" in result.stderr and result.stdout == ""


def test_a_stopped_daemon_does_not_hold_up_the_other_mounts_metrics(mount):
    stopped, live = mount(), mount()
    stopped.freeze()
    found = samples(stagefs("status", "--prometheus").stdout)
    assert (found[series("up", stopped)], found[series("up", live)]) == (0, 1)
    assert series("pending_bytes", stopped) not in found
    # It is not waited for, since it is not even asked.
    control = stopped.state / "control"
    control.unlink()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(control))
        listener.listen()
        listener.setblocking(False)
        stagefs("status", "--prometheus")
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_metrics_name_the_user_and_the_job_and_show_what_a_dead_state_holds(mount):
    m = mount(user=USER, flush_delay="1h", env={"SLURM_JOB_ID": "4711"})
    m.sh("printf 12345 >f")
    for up in 1, 0:
        for user in None, USER:
            found = samples(stagefs("status", "--prometheus", user=user).stdout)
            assert [found[series(name, m, job=4711)]
                    for name in ("up", "pending_entries", "pending_bytes")] == [up, 1, 5]
        if up:
            m.kill()
    assert len(found) == 3


def test_runs_on_one_directory_have_series_that_differ_but_not_at_random(origin):
    jobs = [spawn("stagefs", "run", origin, origin, "--", "sh", "-c", "echo going; cat",
                  stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(2)]
    assert [job.stdout.readline() for job in jobs] == ["going\n"] * 2
    found = samples(stagefs("status", "--prometheus").stdout)
    assert [name for name in found if name.startswith("stagefs_up")] == [
        series("up", origin, ordinal=1), series("up", origin, ordinal=2)]
    for job in jobs:
        job.communicate("")


def test_metrics_carry_the_values_of_the_status(mount):
    m, dead = mount(flush_delay="1h", cache_size="5G"), mount()
    dead.kill()
    m.sh("mkdir d; printf 12345 >d/f")
    found = samples(stagefs("status", "--prometheus").stdout)
    assert (found[series("up", m)], found[series("up", dead)]) == (1, 0)
    assert found[series("pending_entries", dead)] == 0
    assert found[series("pending_entries", m)] == 2
    assert found[series("pending_bytes", m)] == 5
    assert found[series("cache_limit_bytes", m)] == 5 * 2**30
    assert found[series("absorbed_requests_total", m, ',kind="mkdir"')] == 1
    assert found[series("origin_requests_total", m, ',kind="mkdir"')] == 0
    m.sync()
    found = samples(stagefs("status", "--prometheus", m.point).stdout)
    assert found[series("origin_requests_total", m, ',kind="mkdir"')] == 1
    assert found[series("origin_written_bytes_total", m)] == 5
    assert series("up", dead) not in found


@pytest.mark.slow
def test_promtool_accepts_the_metrics(mount, work):
    promtool = need("promtool", "prometheus")
    run(promtool, "check", "metrics", input=stagefs("status", "--prometheus").stdout)
    mount(), mount(at=work / HOSTILE), mount().kill()
    text = stagefs("status", "--prometheus").stdout
    assert len(re.findall(r"^stagefs_up\{", text, re.M)) == 3
    run(promtool, "check", "metrics", input=text)


def test_watch_follows_a_mount_until_it_ends(mount):
    m = mount(flush_delay="1h")
    watch = spawn("stagefs", "status", "--watch", "--json", "--interval", "20ms", m.point,
                  stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    assert json.loads(watch.stdout.readline())["pending"]["entries"] == 0
    (m / "f").write_text("data")
    wait_until(lambda: json.loads(watch.stdout.readline())["pending"]["entries"] == 1)
    m.umount()
    assert str(m.point) in watch.communicate()[1]
    assert watch.returncode == 1


def test_watch_redraws_on_a_terminal_only(mount):
    m = mount()
    for (reader, writer), redraws in (pty.openpty(), True), (os.pipe(), False):
        watch = spawn("stagefs", "status", "--watch", "--interval", "20ms", m.point, stdout=writer)
        shown = b""
        while b"per second" not in shown:
            shown += os.read(reader, 4096)
        watch.terminate()
        watch.wait()
        os.close(reader), os.close(writer)
        assert (b"\x1b[H" in shown) == redraws


def test_pending_says_what_waits_and_why(mount, origin):
    populate(origin, {"old": "x", "job": None})
    m = mount(flush_delay="1h", rules="job/** hold\n*.tmp local")
    assert stagefs("pending", m.point).stdout == ""
    m.sh("printf 123 >out; rm old; echo x >job/held; echo x >a.tmp")
    with open(m / "open", "w"):
        changes = {row["path"]: row
                   for row in json.loads(stagefs("pending", "--json", m.point).stdout)}
        header, *table = stagefs("pending", cwd=m / "job").stdout.splitlines()
    assert {path: (row["change"], row["rule"]) for path, row in changes.items()} == {
        "out": ("create", "flush"), "old": ("remove", "flush"), "open": ("create", "flush"),
        "job/held": ("create", "hold"), "a.tmp": ("create", "local")}
    assert changes["out"]["bytes"] == 3 and changes["open"]["open"]
    assert len({changes[path]["reason"] for path in ("out", "open", "job/held", "a.tmp")}) == 4
    assert header.split() == ["AGE", "SIZE", "CHANGE", "RULE", "WHY", "PATH"]
    assert [line.split()[-1] for line in table] == list(changes)
    assert list(changes)[0] == "out"

    below = json.loads(stagefs("pending", "--json", m / "job").stdout)
    assert [row["path"] for row in below] == ["job/held"]


def test_reports_ask_nothing_of_the_origin(mount, meter):
    m = mount(origin=meter, flush_delay="1h", ttl=0)
    (m / "f").write_text("data")
    before = meter.counts()
    for command in ["status"], ["status", "--prometheus"], ["pending"]:
        stagefs(*command, m.point)
    assert meter.counts(since=before)["total"] == 0
