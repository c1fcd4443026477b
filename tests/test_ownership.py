"""One mount has one owner: what reaches the origin as whom, and what other users can do."""

import errno
import os
import pwd
import stat

import pytest

from harness import (
    OTHER_USER, USER, as_user, assert_same_tree, contents, fails_with, populate, run, sh,
    stagefs,
)

OWNER, OTHER = pwd.getpwnam(USER), pwd.getpwnam(OTHER_USER)


def facts(path):
    st = path.lstat()
    return st.st_uid, st.st_gid, stat.S_IMODE(st.st_mode)


@pytest.mark.parametrize("change", [
    "echo new >d/new", "echo new >d/f", "echo more >>d/a.log", "rm d/f", "mv d/f d/g",
    "chmod 777 d/f", "chmod 777 d", "mkdir d/sub", "ln d/f link"])
@pytest.mark.parametrize("swapped", ["d", "files"])
def test_a_symlink_at_the_origin_does_not_redirect_a_flush(mount, origin, work, change, swapped):
    private = {"f": "private", "a.log": "private\n"}
    populate(origin, {"d/f": "old", "d/a.log": "old\n"})
    populate(work / "outside", private)
    m = mount(flush_delay="1h", ttl="1h", rules="*.log log")
    m.sh("cat d/*; " + change)
    if swapped == "d":
        sh(f"mv d {work}/away; ln -s {work}/outside d", cwd=origin)
    else:
        sh(f"ln -sf {work}/outside/f {work}/outside/a.log d/", cwd=origin)

    result = m.sync(timeout="20s", status=None)
    assert contents(work / "outside") == private
    assert [facts(work / "outside" / name)[2] for name in ("", "f")] == [0o755, 0o644]
    assert (work / "outside/f").stat().st_nlink == 1
    if change.startswith("echo"):
        word = change.split()[1]
        arrived = any(word in (text or "") for text in contents(origin).values())
        assert arrived or (result.returncode == 1 and m.status()["pending"]["entries"])


def test_a_symlink_at_the_origin_does_not_redirect_a_fetch(mount, origin, work):
    populate(origin, {"d/f": "public!", "g": "public!"})
    populate(work / "outside", {"f": "private"})
    m = mount(ttl="1h")
    with open(m / "d/f") as below, open(m / "g") as itself:
        sh(f"rm -r d g; ln -s {work}/outside d; ln -s {work}/outside/f g", cwd=origin)
        for file in below, itself:
            try:
                assert file.read() == "public!"
            except OSError as error:
                assert error.errno == errno.ESTALE


@pytest.mark.once
def test_another_user_can_neither_read_the_state_nor_command_the_daemon(mount, origin):
    m = mount(allow_other=True, flush_delay="1h")
    m.sh("umask 077; echo private >f")
    assert facts(m.state) == (0, 0, 0o700)
    with fails_with(errno.EACCES):
        as_user(OTHER_USER, os.listdir, m.state)
    with fails_with(errno.EACCES):
        as_user(OTHER_USER, (m / "f").read_text)

    # The daemon asks who is calling, even where the modes would let anyone in.
    for opened in False, True:
        if opened:
            m.state.chmod(0o755)
            (m.state / "control").chmod(0o777)
        for command in ["status"], ["sync"], ["umount", "--force"], ["set", "--max-ops", "1"]:
            # On a shared mount they have the first two, for files of their own.
            allowed = not opened and len(command) == 1
            stagefs(*command, m.point, user=OTHER_USER, status=0 if allowed else 1)
    assert m.mounted() and contents(origin) == {} and m.status()["sent"]["max_ops"] == 0


@pytest.mark.once
def test_the_state_is_closed_to_others_and_must_be_ones_own(mount, work):
    (work / "open").mkdir()
    (work / "open").chmod(0o777)
    assert facts(mount(state=work / "open").state)[2] == 0o700

    (work / "theirs").mkdir()
    os.chown(work / "theirs", OTHER.pw_uid, OTHER.pw_gid)
    (work / "point").mkdir()
    refusal = stagefs("mount", "--state", work / "theirs", "origin", "point", status=1)
    assert str(work / "theirs") in refusal.stderr and os.listdir(work / "theirs") == []


def test_a_root_daemon_keeps_each_owner(mount, origin):
    origin.chmod(0o1777)
    m = mount(allow_other=True)
    options = run("findmnt", "-no", "OPTIONS", m.point).stdout.strip().split(",")
    assert {"default_permissions", "nosuid", "nodev"} <= set(options)
    sh("mkdir d; echo x >d/f; chmod 4755 d/f; ln -s f d/l; mkfifo d/p; : >d/e", user=USER,
       cwd=m.point)
    sh("echo y >theirs; echo y >d/f || rm -f d/e || exit 3", user=OTHER_USER, cwd=m.point,
       status=3)
    m.sync()
    assert facts(origin / "d/f") == (OWNER.pw_uid, OWNER.pw_gid, 0o4755)
    assert facts(origin / "theirs") == (OTHER.pw_uid, OTHER.pw_gid, 0o644)
    assert {facts(origin / "d" / name)[0] for name in ("", "l", "p", "e")} == {OWNER.pw_uid}
    assert contents(origin / "d")["f"] == "x\n"
    assert_same_tree(origin, m.path)


@pytest.mark.once
def test_any_other_daemon_lets_others_only_read(mount, origin, work):
    (work / "fuse.conf").write_text("user_allow_other\n")
    run("mount", "--bind", work / "fuse.conf", "/etc/fuse.conf")
    m = mount(user=USER, allow_other=True)
    m.sh("echo data >f; mkdir d; chmod 777 . d; chmod 666 f")
    assert as_user(OTHER_USER, (m / "f").read_text) == "data\n"
    for attempt in (lambda: (m / "f").write_text("theirs"), (m / "d/new").touch, (m / "f").unlink,
                    (m / "d/sub").mkdir, (m / "d").rmdir, lambda: (m / "f").rename(m / "g"),
                    lambda: os.truncate(m / "f", 0), lambda: os.utime(m / "f"),
                    lambda: (m / "l").symlink_to("f"), lambda: os.link(m / "f", m / "h")):
        with fails_with(errno.EACCES, errno.EPERM, errno.EROFS):
            as_user(OTHER_USER, attempt)
    m.sync()
    assert contents(origin) == {"f": "data\n", "d": None}


@pytest.mark.once
def test_the_origin_is_read_and_written_as_the_owner(mount, origin):
    populate(origin, {"secret": "root's", "closed": None})
    (origin / "secret").chmod(0o600)
    m = mount(user=USER)
    assert "root's" not in m.sh("cat secret", status=1).stdout
    m.sh("echo x >closed/f", status=1)
    m.sh("echo x >mine")
    m.sync()
    assert facts(origin / "mine")[:2] == (OWNER.pw_uid, OWNER.pw_gid)


@pytest.mark.once
def test_set_id_bits_go_when_another_user_writes(mount, origin):
    populate(origin, {"program": "old"})
    os.chown(origin / "program", OTHER.pw_uid, OTHER.pw_gid)
    (origin / "program").chmod(0o6777)
    m = mount(user=USER)
    m.sh("echo new >program; echo mine >own; chmod 6755 own")
    m.sync()
    assert facts(origin / "program") == (OTHER.pw_uid, OTHER.pw_gid, 0o777)
    assert facts(origin / "own")[2] == 0o6755


@pytest.mark.once
@pytest.mark.parametrize("member", [True, False], ids=["member", "stranger"])
def test_setgid_directories_arrive_right_without_root(mount, origin, work, member):
    group = 54321
    if member:
        (work / "group").write_text(open("/etc/group").read() + f"project:x:{group}:{USER}\n")
        run("mount", "--bind", work / "group", "/etc/group")
    for top in origin, work / "plain":
        populate(top, {"project": None})
        os.chown(top, OWNER.pw_uid, OWNER.pw_gid)
        os.chown(top / "project", 0, group)
        (top / "project").chmod(0o2777)
    script = ("mkdir -p project/a/b; echo x >project/a/b/f; : >project/a/e; "
              "echo x >outside; mv outside project/moved-in; "
              "echo x >project/inside; ln -s f project/a/b/l")
    if member:
        script += ("; mv project/inside moved-out; mkdir own; chgrp project own; chmod 2770 own; "
                   "mkdir own/sub; echo x >own/sub/f; mkdir project/c; chmod g-s project/c")
    m = mount(user=USER)
    m.sh(script)
    sh(script, user=USER, cwd=work / "plain")
    m.umount()
    assert_same_tree(origin, work / "plain", ignore=["mtime"])


READ_ONLY_STEPS = [
    "mkdir -p a/b/c; echo 1 >a/b/c/f; echo 2 >a/g; ln a/g a/b/h; chmod 444 a/g; chmod -R a-w a",
    "chmod u+w a/b; echo 3 >a/b/new; rm -f a/b/h; chmod u-w a/b",
    "echo 4 >a/b/new",
    "chmod u+w a a/b/c a/b; mv a/b/c a/c; chmod u-w a a/c a/b",
    "mkdir hidden; echo 5 >hidden/f; chmod 0 hidden/f hidden",
    "chmod 700 hidden; rm -f hidden/f; echo 6 >hidden/g; chmod 0 hidden",
    "chmod -R u+w a; rm -r a",
]


@pytest.mark.once
@pytest.mark.parametrize("flushes", ["each-step", "at-the-end"])
def test_read_only_directories_arrive_right_without_root(mount, origin, work, flushes):
    plain = work / "plain"
    plain.mkdir()
    os.chown(plain, OWNER.pw_uid, OWNER.pw_gid)
    m = mount(user=USER, flush_delay="1h")
    for script in READ_ONLY_STEPS:
        m.sh(script)
        sh(script, user=USER, cwd=plain)
        if flushes == "each-step" or script in READ_ONLY_STEPS[-2:]:
            m.sync()
            assert_same_tree(origin, plain, ignore=["mtime"])


@pytest.mark.once
@pytest.mark.parametrize("script, output", [
    ("chmod 700 d; cat d/f", "in d\n"),
    ("chmod 700 d; ls d", "f\n"),
    ("chmod 700 d; echo new >d/g; chmod 0 d; chmod 100 d; cat d/g", "new\n"),
    ("chmod 400 f; cat f", "on top\n"),
    ("chmod -R u+rwx .; rm -r d f; ls", ""),
], ids=["search", "list", "create", "read", "remove"])
def test_access_that_the_owner_gives_back_works_at_once(mount, origin, script, output):
    sh(f"mkdir d; echo in d >d/f; echo on top >f; chown -R {USER}: .; chmod 0 d f", cwd=origin)
    assert mount(user=USER, flush_delay="1h", ttl="0s").sh(script).stdout == output


@pytest.mark.once
def test_giving_access_back_succeeds_even_if_the_origin_refuses(mount, meter, origin):
    (origin / "f").touch(mode=0)
    m = mount(origin=meter, flush_delay="1h")
    with meter.refuse("setattr", "f", errno.EROFS):
        assert m.sh("chmod 600 f; stat -c %a f").stdout == "600\n"
        assert "Read-only" in m.sync(status=1).stderr
    m.sync()
    assert (origin / "f").stat().st_mode & 0o777 == 0o600


@pytest.mark.once
def test_other_changes_of_mode_wait_for_their_delay(mount, meter, origin):
    sh("mkdir d; touch f; chmod 500 d; chmod 400 f", cwd=origin)
    m = mount(origin=meter, flush_delay="1h")
    m.sh("mkdir new; chmod 0 d f new; chmod 777 d f new")
    assert (meter.counts()["setattr"], meter.counts()["mkdir"]) == (0, 0)
