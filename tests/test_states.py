"""State directories, and the commands that work on them: list, recover and check."""

import json
import os
import shutil
import stat

import pytest

from harness import (
    OTHER_USER, USER, assert_same_tree, contents, populate, random_bytes, run, snapshot, spawn,
    stagefs, wait_until,
)
from harness.faults import kill_in_flush, paused, preload
from harness.mount import make_directory

pytestmark = pytest.mark.once
FILES = {"d": None, "d/f": "x\n", "link": "-> d/f"}


@pytest.fixture
def dead(mount):
    """dead(**options) is a killed mount that had not flushed FILES."""
    def make(**options):
        mounted = mount(flush_delay="1h", **options)
        mounted.sh("mkdir d; echo x >d/f; ln -s d/f link")
        mounted.kill()
        return mounted
    return make


def listed(**options):
    rows = json.loads(stagefs("list", "--json", **options).stdout)
    return {row["state"]: row for row in rows}


def rewrite_identity(state, **changes):
    path = state / "identity"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def stored(state):
    return {name: facts for name, facts in snapshot(state).items() if "lock" not in name}


def test_list_shows_live_and_dead_states_to_their_owner_and_root(mount, dead, origin):
    gone, live = dead(user=USER), mount()
    rows = listed()
    assert {state: (row["status"], row["pid"], row["unflushed"]["entries"])
            for state, row in rows.items()} == {str(gone.state): ("dead", None, 3),
                                                str(live.state): ("live", live.pid, 0)}
    assert rows[str(live.state)]["origin"] == str(origin)
    assert list(listed(user=USER)) == [str(gone.state)] and listed(user=OTHER_USER) == {}
    text = stagefs("list").stdout
    assert str(gone.point) in text and "stagefs recover --all" in text


def test_recover_follows_the_rules_that_the_mount_had(mount, origin):
    mounted = mount(flush_delay="1h", rules="*.tmp local", profile="swift")
    mounted.sh("mkdir r; echo x >r/f; echo y >a.tmp; echo z >r/_wrapper.log")
    mounted.kill()
    mounted.options["rules"].unlink()
    assert stagefs("recover", "--state", mounted.state).stderr == ""
    assert contents(origin) == {"r": None, "r/f": "x\n"}
    assert not mounted.state.exists() and not mounted.mounted() and listed() == {}


def test_root_recovers_all_dead_states_as_their_owners(mount, dead, origin):
    gone, live = dead(user=USER), mount(flush_delay="1h")
    (live / "later").touch()
    stagefs("recover", "--all")
    assert contents(origin) == FILES and (origin / "d/f").owner() == USER
    assert list(listed()) == [str(live.state)] and not gone.mounted()


@pytest.mark.parametrize("user", [None, USER])
def test_umount_of_a_dead_mount_recovers_it(dead, origin, user):
    gone = dead(user=user)
    stagefs("umount", gone)
    assert contents(origin) == FILES and not gone.mounted()


def test_a_state_mounted_elsewhere_leaves_no_dead_mount_that_passes_for_it(mount, dead):
    gone = dead()
    moved = mount(state=gone.state)
    assert contents(moved) == FILES and not gone.mounted()


def test_a_recovery_that_waited_for_the_daemon_to_die_clears_its_mount(mount, origin, work):
    mounted = mount(flush_delay="1h")
    mounted.sh("echo x >f")
    # Its first pause between two tries of the state's lock lasts until the daemon is dead.
    library = paused(work, "usleep", "unsigned span", work / "pause")
    recovery = spawn("stagefs", "recover", "--state", mounted.state, env=preload(library))
    wait_until((work / "pause").exists, "the recovery's wait for the lock")
    mounted.kill()
    (work / "pause").unlink()
    assert recovery.wait() == 0
    assert contents(origin) == {"f": "x\n"} and not mounted.mounted()


def test_state_of_another_origin_is_refused_and_kept(dead, origin, work):
    gone, other = dead(), make_directory(work / "other")
    refusal = stagefs("mount", "--state", gone.state, other, gone, status=1).stderr
    assert f"another origin, {origin}" in refusal and "stagefs recover" in refusal
    stagefs("recover", "--state", gone.state)
    assert contents(origin) == FILES and contents(other) == {}


def test_state_that_the_user_made_turns_private_and_keeps_their_files(mount, work):
    state = make_directory(work / "mine")
    mounted = mount(state=state)
    assert stat.S_IMODE(state.stat().st_mode) == 0o700
    (state / "notes").write_text("mine")
    mounted.umount()
    assert contents(state) == {"notes": "mine"}


def test_interrupted_removal_is_finished(mount, dead, origin):
    gone = dead()
    gone.start().sync()
    gone.kill()
    (gone.state / "identity").rename(gone.state / "spent")
    (gone.state / "namespace.mdb").unlink()
    assert contents(gone.start()) == FILES


@pytest.mark.parametrize("command", ["recover", "check"])
def test_only_a_dead_state_is_accepted(mount, origin, command):
    populate(origin, {"identity": "mine", "rules": "mine"})
    assert "cannot find" in stagefs(command, "--state", "gone", status=1).stderr
    assert "holds no state" in stagefs(command, "--state", origin, status=1).stderr
    assert contents(origin) == {"identity": "mine", "rules": "mine"}
    assert "in use" in stagefs(command, "--state", mount().state, status=1).stderr
    stagefs(command, status=2)


def test_check_copies_out_when_the_origin_is_gone(mount, origin, work):
    mounted = mount(flush_delay="1h", rules="*.tmp local")
    mounted.sh("mkdir -p d/e; echo x >d/e/f; chmod 640 d/e/f; ln -s e d/link; mkfifo pipe; "
               "echo y >a.tmp; truncate -s 3M sparse; echo end >>sparse; echo z >$'new\\nline'")
    before = snapshot(mounted)
    mounted.kill()
    shutil.rmtree(origin)
    assert "--copy-to" in stagefs("recover", "--state", mounted.state, status=1).stderr
    kept = stored(mounted.state)

    text = stagefs("check", "--state", mounted.state, "--copy-to", "copy").stdout
    assert "sound" in text and "d/e/f" in text and "new\\x0aline" in text
    assert_same_tree(work / "copy", before)
    assert (work / "copy/sparse").stat().st_blocks < 1000
    (work / "copy/a.tmp").write_text("newer")
    again = stagefs("check", "--state", mounted.state, "--copy-to", "copy", status=1)
    assert "File exists" in again.stderr and (work / "copy/a.tmp").read_text() == "newer"
    assert stored(mounted.state) == kept


def scramble(state):
    with open(state / "namespace.mdb", "r+b") as file:
        file.seek(8192)
        file.write(random_bytes(1 << 18))


DAMAGE = {
    "scrambled namespace": scramble,
    "truncated namespace": lambda state: os.truncate(state / "namespace.mdb", 8192),
    "empty namespace": lambda state: os.truncate(state / "namespace.mdb", 0),
    "missing namespace": lambda state: (state / "namespace.mdb").unlink(),
    "missing identity": lambda state: (state / "identity").unlink(),
    "garbled identity": lambda state: (state / "identity").write_text("{"),
    "missing bodies": lambda state: shutil.rmtree(state / "bodies"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_state_is_refused_and_left_as_it_is(dead, origin, work, damage):
    gone = dead()
    DAMAGE[damage](gone.state)
    kept = stored(gone.state)
    for words in ["recover"], ["recover", "--trust"], ["mount", origin, gone]:
        refusal = stagefs(*words, "--state", gone.state, status=1).stderr
        assert "damaged" in refusal and "stagefs check" in refusal
    report = stagefs("check", "--json", "--state", gone.state, "--copy-to", "copy", status=1)
    assert json.loads(report.stdout)["faults"]
    assert damage == "missing bodies" or "x\n" in contents(work / "copy").values()
    assert str(gone.state) in listed()
    assert stored(gone.state) == kept and contents(origin) == {}


def replace_by_directory(path):
    path.unlink()
    path.mkdir()


OBSTACLES = {
    "missing rules": lambda state: (state / "rules").unlink(),
    "garbled rules": lambda state: (state / "rules").write_text("* sometimes"),
    "garbled profile": lambda state: (state / "profile").write_text("* sometimes"),
    "read-only namespace": lambda state: (state / "namespace.mdb").chmod(0o400),
    "unreadable body": lambda state: next((state / "bodies").iterdir()).chmod(0),
    "directory for a body": lambda state: replace_by_directory(next((state / "bodies").iterdir())),
    "directory for a socket": lambda state: replace_by_directory(state / "control"),
    "missing manifest": lambda state: rewrite_identity(state, inputs="/nowhere/manifest"),
}


@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_check_fails_what_recover_refuses(dead, origin, obstacle):
    gone = dead(user=USER)
    OBSTACLES[obstacle](gone.state)
    report = json.loads(stagefs("check", "--json", "--state", gone.state, status=1).stdout)
    assert report["faults"] or report["missing"]
    stagefs("recover", "--state", gone.state, status=1)
    assert contents(origin) == {}


@pytest.mark.unsanitized
@pytest.mark.parametrize("offset, junk", [(10, b"\0\0"), (12, b"\x10\0"), (14, b"\x11\0")],
                         ids=["flags", "no-records", "no-room"])
def test_check_and_recover_agree_on_each_damaged_page(dead, origin, work, offset, junk):
    gone, refused = dead(), 0
    shutil.copytree(gone.state, work / "whole", ignore=shutil.ignore_patterns("control"))
    data = (work / "whole/namespace.mdb").read_bytes()
    for page in range(2 * 4096, len(data.rstrip(b"\0")), 4096):
        shutil.rmtree(gone.state, ignore_errors=True)
        shutil.copytree(work / "whole", gone.state)
        run("find", origin, "-mindepth", "1", "-delete")
        with open(gone.state / "namespace.mdb", "r+b") as file:
            os.pwrite(file.fileno(), junk, page + offset)
        check, recover = (stagefs(command, "--state", gone.state, status=None)
                          for command in ("check", "recover"))
        assert check.returncode == recover.returncode, (page, recover.stderr)
        assert all(line.startswith("stagefs: ")
                   for line in (check.stderr + recover.stderr).splitlines())
        refused += recover.returncode
    assert refused


def test_check_finds_a_damaged_record_of_a_flush(mount, meter, origin):
    mounted = mount(origin=meter, flush_delay="1h")
    mounted.sh("ln -s target an-unlikely-name")
    kill_in_flush(mounted, meter, "symlink")
    path = mounted.state / "namespace.mdb"
    name = b"an-unlikely-name".ljust(256, b"\0")
    assert name in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(name, b"x" * 256))
    assert "record of its flush" in stagefs("check", "--state", mounted.state, status=1).stdout
    assert "damaged" in stagefs("recover", "--state", mounted.state, status=1).stderr


def test_state_of_a_newer_format_is_left_alone(dead, origin):
    gone = dead()
    rewrite_identity(gone.state, format=99)
    kept = stored(gone.state)
    for words in ["recover"], ["check"], ["mount", origin, gone]:
        assert "format 99" in stagefs(*words, "--state", gone.state, status=1).stderr
    assert listed()[str(gone.state)]["status"] == "newer" and stored(gone.state) == kept


def test_state_from_before_a_reboot_is_flushed_only_when_trusted(dead, origin):
    gone = dead()
    rewrite_identity(gone.state, boot_id="an earlier boot")
    for words in ["recover"], ["check"], ["mount", origin, gone]:
        assert "--trust" in stagefs(*words, "--state", gone.state, status=1).stderr
    assert contents(origin) == {}
    stagefs("recover", "--trust", "--state", gone.state)
    assert contents(origin) == FILES


def test_state_on_a_full_filesystem_is_recovered(dead, origin, work):
    small = make_directory(work / "small")
    run("mount", "-t", "tmpfs", "-o", "size=32M", "tmpfs", small)
    gone = dead(state=small / "state")
    run("cp", "/dev/zero", small / "filler", status=1)
    assert "No space" in stagefs("mount", "--state", small / "new", origin, origin, status=1).stderr
    stagefs("recover", "--state", gone.state)
    assert contents(origin) == FILES and os.listdir(small) == ["filler"]
