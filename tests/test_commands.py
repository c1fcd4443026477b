"""stagefs sync, prefetch and evict, and what all commands have in common."""

import errno
import os
import pty
import re

import pytest

from harness import contents, populate, random_bytes, spawn, stagefs

pytestmark = pytest.mark.once


def test_every_command_has_help_and_refuses_an_unknown_option():
    commands = re.findall(r"^  (\w+) ", stagefs("--help").stdout, re.MULTILINE)
    assert {"mount", "run", "exec", "check"} < set(commands)
    for command in commands:
        assert stagefs(command, "--help").stdout.startswith(f"Usage: stagefs {command}")
        assert "--no-such" in stagefs(command, "--no-such", status=2).stderr
    assert re.fullmatch(r"stagefs \d+\.\d+\.\d+\n", stagefs("--version").stdout)
    assert "unknown command" in stagefs("nope", status=2).stderr
    stagefs(status=2)


@pytest.mark.parametrize("command", ["sync", "prefetch", "evict"])
def test_path_outside_any_mount(origin, command):
    assert "not in a stagefs mount" in stagefs(command, origin, status=1).stderr


@pytest.mark.parametrize("command", ["prefetch", "evict"])
def test_missing_path(mount, command):
    assert "No such file" in stagefs(command, mount() / "gone", status=1).stderr


def test_sync_covers_its_paths_and_no_others(mount, origin):
    populate(origin, {"old": ""})
    mounted = mount(flush_delay="1h")
    result = mounted.sh("rm old; mkdir a ab; touch a/f ab/f g; cd a; stagefs sync . ../g ../old")
    assert contents(origin) == {"a": None, "a/f": "", "g": ""}
    assert result.stdout + result.stderr == ""


def test_sync_finds_a_path_that_the_kernel_calls_deleted(mount, origin):
    mounted = mount(flush_delay="1h")
    mounted.sh("""top=$PWD; echo 1 >'g (deleted)'; echo 2 >g; stagefs sync 'g (deleted)'
        mkdir d; cd d; rmdir "$top/d"; mkdir "$top/d"; echo 3 >"$top/d/f"; stagefs sync .""")
    assert (origin / "d/f").read_text() == "3\n"
    assert (origin / "g (deleted)").read_text() == "1\n" and not (origin / "g").exists()


def test_failed_sync_names_the_file_and_the_way_out(mount, meter, origin):
    mounted = mount(origin=meter, flush_delay="1h")
    mounted.sh("mkdir d; echo x >d/f; echo y >g")
    with meter.refuse("create", "d/*", errno.EDQUOT):
        lines = mounted.sync(status=1).stderr.splitlines()
        assert contents(origin) == {"d": None, "g": "y\n"}
    assert lines[0] == "stagefs: cannot flush d/f: Disk quota exceeded"
    assert str(mounted.state) in lines[1] and f"stagefs sync {mounted}" in lines[2]
    mounted.sync()
    assert (origin / "d/f").read_text() == "x\n"


def test_sync_draws_progress_only_on_a_terminal(mount, meter):
    mounted = mount(origin=meter, flush_delay="1h")
    mounted.sh("echo x >f")
    master, slave = pty.openpty()
    with meter.hold("create"):
        assert "\r" not in mounted.sync(timeout="500ms", status=1, text=False).stderr.decode()
        sync = spawn("stagefs", "sync", mounted, stderr=slave)
        assert re.match(rb"\rflushing \[ +\] +0%, 1 change \(2 B\) left", os.read(master, 200))
    assert sync.wait() == 0
    assert os.read(master, 65536).endswith(b"\r\x1b[K")
    os.close(master), os.close(slave)


def test_prefetch_warms_a_tree_and_evict_drops_only_clean_data(mount, origin):
    files = {f"in/{n % 3}/{n}": random_bytes(50000, n) for n in range(20)}
    populate(origin, {**files, "other": "not asked for"})
    mounted = mount(flush_delay="1h", ttl="1h")
    (mounted / "in/dirty").write_text("unflushed")

    def fetched_after_reading():
        assert all((mounted / name).read_bytes() == data for name, data in files.items())
        return mounted.sent()["bytes_read"]

    mounted.sh("stagefs prefetch in/ in/0/0")
    assert mounted.sent()["bytes_read"] == fetched_after_reading() == 20 * 50000
    mounted.evict("in")
    assert mounted.status()["cache"]["used"] < 50000
    mounted.prefetch("in")
    assert fetched_after_reading() == 40 * 50000
    assert (mounted / "in/dirty").read_text() == "unflushed"


def test_prefetch_names_what_failed_and_fetches_the_rest(mount, meter, origin):
    populate(origin, {"bad": "x", "good": "12345"})
    mounted = mount(origin=meter)
    with meter.refuse("open", "bad", errno.EACCES):
        assert re.search("bad.*Permission denied", mounted.prefetch(status=1).stderr)
    assert mounted.sent()["bytes_read"] == 5
