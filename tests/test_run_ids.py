"""Other users and groups, as an ordinary user's `stagefs run` sees and names them."""

import contextlib
import os
import pwd
import subprocess
import tarfile
from pathlib import Path

import pytest

from harness import OTHER_USER, alive, need, populate, run, spawn, wait_until
from harness.mount import make_directory

pytestmark = pytest.mark.once
ME = pwd.getpwnam(OTHER_USER)
TEAM, FOREIGN, COLLEAGUE = 4242, 4343, 4321
AS_ME = "setpriv", f"--reuid={ME.pw_uid}", f"--regid={ME.pw_gid}", f"--groups={ME.pw_gid},{TEAM}"
PYTHON = "/usr/bin/python3 -c"


@pytest.fixture(autouse=True)
def team(work, origin):
    (work / "group").write_text(Path("/etc/group").read_text() + f"team:x:{TEAM}:{OTHER_USER}\n")
    run("mount", "--bind", work / "group", "/etc/group")
    make_directory(origin, OTHER_USER)


@pytest.fixture(params=["inside", "outside"])
def place(request, origin, work):
    """A directory in the mount, or beside it."""
    return origin if request.param == "inside" else make_directory(work / "beside", OTHER_USER)


def words(origin, script, *options):
    return (*AS_ME, "stagefs", "run", "--flush-delay=1h", *options, origin, origin, "--",
            "bash", "-euo", "pipefail", "-c", script)


def job(origin, script, *options, **where):
    return run(*words(origin, script, *options), **{"cwd": origin, **where})


def groups(top):
    return {str(path.relative_to(top)): path.lstat().st_gid for path in top.rglob("*")}


CHANGES = {
    "chgrp": "chgrp team f",
    "chown": "chown $(id -u):team f",
    "absolute": 'chown :team "$PWD/f"',
    "upwards": 'mkdir d; (cd d; chgrp team ../f); rmdir d',
    "absolute-symlink": 'ln -s "$PWD/f" l; chgrp team l; rm l',
    "install": "mv f g; install -g team g f; rm g",
    "os.chown": f"""{PYTHON} 'import os; os.chown("f", -1, {TEAM})'""",
    "os.fchown": f"""{PYTHON} 'import os; os.fchown(os.open("f", 0), -1, {TEAM})'""",
    "shutil.chown": f"""{PYTHON} 'import shutil; shutil.chown("f", group="team")'""",
    "proc": "chgrp team /proc/self/fd/3 3<f",
    "thread": f"""{PYTHON} 'import os, threading
threading.Thread(target=os.chown, args=("f", -1, {TEAM})).start()'""",
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_file_can_be_given_to_one_of_the_users_groups(origin, place, change):
    assert job(origin, f"echo x >f; {CHANGES[change]}", cwd=place).stderr == ""
    assert groups(place) == {"f": TEAM}


def test_trees_symlinks_and_archives(origin, place, work):
    with tarfile.open(work / "in.tar", "w") as archive:
        member = tarfile.TarInfo("extracted")
        member.uid, member.gid = ME.pw_uid, TEAM
        archive.addfile(member)
    job(origin, "mkdir -p d/e; touch d/e/f kept; ln -s kept link; chgrp -R team d; "
        f"chgrp -h team link; tar --same-owner -xf {work}/in.tar", cwd=place)
    assert groups(place) == {"d": TEAM, "d/e": TEAM, "d/e/f": TEAM, "link": TEAM,
                             "extracted": TEAM, "kept": ME.pw_gid}


def test_what_is_refused_without_a_run_is_refused_alike(origin, place):
    populate(place, {"theirs": ""})
    script = f"""touch f; {PYTHON} 'import os
for case in ("f", -1, {FOREIGN}), ("f", 0, -1), ("theirs", -1, {TEAM}), ("gone", -1, {TEAM}), \\
        ("f/", -1, {TEAM}), ("", -1, {TEAM}), (99, -1, {TEAM}), ("x" * 5000, -1, {TEAM}):
    try: os.chown(*case)
    except OSError as error: print(error.errno)'"""
    seen = job(origin, script, cwd=place).stdout.split()
    assert seen == run(*AS_ME, "bash", "-c", script, cwd=place).stdout.split() and len(seen) == 8
    assert groups(place) == {"f": ME.pw_gid, "theirs": 0}


def test_id_lists_the_users_groups(origin):
    assert {str(ME.pw_gid), str(TEAM)} <= set(job(origin, "id -G").stdout.split())
    assert job(origin, "id -G", "--real-owners").stdout == run(*AS_ME, "id", "-G").stdout


def colleagues_file(directory):
    path = directory / "theirs"
    path.write_text("one\n")
    os.chown(path, COLLEAGUE, TEAM)
    path.chmod(0o660)
    return path


def test_a_colleagues_file_can_be_written_through_its_group(origin, place):
    path = colleagues_file(place)
    job(origin, "perl -e 'exit !-w q(theirs)'; echo two >>theirs", cwd=place)
    assert path.read_text() == "one\ntwo\n" and path.stat().st_gid == TEAM


def test_real_owners_are_shown_and_copied(origin, place):
    colleagues_file(place)
    seen = job(origin, "stat -c %u:%g theirs; ls -ln theirs; cp -p theirs copy; "
               "tar --numeric-owner -c theirs | tar -tv; stat -Lc %F /dev/stdin /proc/self/fd/3 "
               "3<. </dev/null", "--real-owners", cwd=place)
    for part in f"{COLLEAGUE}:{TEAM}", f"{COLLEAGUE} {TEAM}", f"{COLLEAGUE}/{TEAM}":
        assert part in seen.stdout
    assert seen.stdout.endswith("character special file\ndirectory\n") and seen.stderr == ""
    assert groups(place) == {"theirs": TEAM, "copy": TEAM}


def test_a_group_that_a_copy_loses_is_reported(origin):
    assert job(origin, "cp -p /etc/passwd roots").stderr == ""
    assert "--real-owners" in job(origin, "touch f; chgrp team f; cp -p f g").stderr


def test_acls_can_name_others(origin, work):
    need("setfacl", "acl")
    beside = make_directory(work / "beside", OTHER_USER)
    seen = job(origin, f"mkdir d; touch f; setfacl -m u:{COLLEAGUE}:r f; setfacl -m g:team:w f; "
               "setfacl -dm g:team:rx d; cp -a f g; getfacl -cn d g", cwd=beside).stdout
    assert seen == run("getfacl", "-cn", "d", "g", cwd=beside).stdout
    for entry in f"user:{COLLEAGUE}:r--", f"group:{TEAM}:-w-", f"default:group:{TEAM}:r-x":
        assert entry in seen


def test_a_namespace_inside_the_run_keeps_its_own_numbers(origin):
    job(origin, f"touch f; unshare --map-user=7 --map-group={TEAM} chown 7:{TEAM} f")
    assert groups(origin) == {"f": ME.pw_gid}


def test_the_proxy_serves_what_a_run_leaves_behind_and_then_ends(origin, work, sandbox):
    beside = make_directory(work / "beside", OTHER_USER)
    left = spawn(*words(origin, "touch f; exec 3<&0; (read -r <&3; chgrp team f) &"), cwd=beside,
                 stdin=subprocess.PIPE)
    assert left.wait() == 0
    (proxy,) = (pid for pid in sandbox.processes()
                if run("cat", f"/proc/{pid}/comm", status=None).stdout == "stagefs-proxy\n")
    left.stdin.write("\n")
    left.stdin.close()
    wait_until(lambda: groups(beside) == {"f": TEAM}, "the change of group")

    def ended():
        # The orphan is this process's to reap, and some kernels count it until then.
        with contextlib.suppress(ChildProcessError):
            os.waitpid(-1, os.WNOHANG)
        return not alive(proxy)

    wait_until(ended, "the proxy's end")
