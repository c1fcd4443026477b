"""What root does with other users' states and files: check --copy-to, recover and run --rescue."""

import errno
import http.server
import json
import os
import stat
import threading

import pytest

from harness import OTHER_USER, USER, contents, is_mounted, missing, populate, run, stagefs
from harness.mount import make_directory

pytestmark = pytest.mark.once


def mode(path):
    return stat.S_IMODE(path.lstat().st_mode)


def readable(path, user):
    return run("cat", path, user=user, status=None).returncode == 0


def rewrite_identity(state, **changes):
    path = state / "identity"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


@pytest.fixture(params=[None, USER])
def state(request, mount, origin):
    """A dead state, root's or USER's, with a file of USER's that only its directory protects."""
    make_directory(origin / "private", USER).chmod(0o700)
    mounted = mount(flush_delay="1h", user=request.param, allow_other=not request.param)
    run("sh", "-c", f"echo x >{mounted}/private/f; echo y >{mounted}/private/g", user=USER)
    mounted.kill()
    return mounted.state


def test_a_copy_keeps_owners_and_modes_in_a_private_directory(state, work):
    stagefs("check", "--state", state, "--copy-to", "copy")
    copy = work / "copy/private/f"
    assert (copy.owner(), mode(copy), mode(work / "copy")) == (USER, 0o644, 0o700)
    assert not readable(copy, OTHER_USER)


def test_a_copy_into_an_open_directory_is_closed_to_others(state, work):
    make_directory(work / "copy/private", OTHER_USER).chmod(0o777)
    stagefs("check", "--state", state, "--copy-to", "copy")
    assert readable(work / "copy/private/f", USER)
    assert not readable(work / "copy/private/f", OTHER_USER)


@pytest.mark.parametrize("target", ["link", "link/below"])
def test_a_copy_does_not_follow_a_users_symlink(state, work, target):
    roots = make_directory(work / "roots")
    run("ln", "-s", roots, work / "link", user=USER)
    assert "cannot copy" in stagefs("check", "--state", state, "--copy-to", target, status=1).stderr
    assert contents(roots) == {}


def test_a_copy_follows_roots_own_symlink(state, work):
    make_directory(work / "real").chmod(0o777)
    (make_directory(work / "roots") / "link").symlink_to(work / "real")
    stagefs("check", "--state", state, "--copy-to", "roots/link/copy/")
    assert (work / "real/copy/private/f").read_text() == "x\n"


def test_a_rescue_archive_is_private_in_a_users_directory(meter, work):
    rescue, point = make_directory(work / "rescue", USER), make_directory(work / "point")
    with meter.refuse("create", "*", errno.EDQUOT):
        stagefs("run", "--rescue", rescue, meter, point, "touch", point / "f", status=75)
    (archive,) = rescue.iterdir()
    assert not readable(archive, USER)


def test_recovery_does_only_what_the_states_owner_could(mount, origin, work):
    ours, roots = mount(user=USER, flush_delay="1h"), mount()
    ours.sh("echo x >f")
    ours.kill()
    roots.kill()
    closed = make_directory(work / "closed")
    populate(closed, {"kept": ""})
    rewrite_identity(ours.state, origin=str(closed), mountpoint=str(roots))
    assert "Permission denied" in stagefs("recover", "--state", ours.state, status=1).stderr
    assert contents(closed) == {"kept": ""}
    assert is_mounted(roots.point) and not is_mounted(ours.point)


def test_a_pipe_for_an_identity_does_not_hang_root(mount):
    mounted = mount(user=USER, flush_delay="1h")
    mounted.kill()
    (mounted.state / "identity").unlink()
    os.mkfifo(mounted.state / "identity")
    assert "damaged" in stagefs("list").stdout
    assert "damaged" in stagefs("recover", "--all", status=1).stderr


def test_recovering_all_keeps_roots_credentials_from_a_users_origin(mount, build):
    if "HAVE_REMOTE 1" not in (build / "config.h").read_text():
        missing("needs a build with remote origins")
    seen = []

    class Refuser(http.server.BaseHTTPRequestHandler):
        def refuse(self):
            seen.append(self.headers["Authorization"])
            self.send_error(403)
        do_GET = do_HEAD = do_PUT = do_PROPFIND = do_OPTIONS = refuse

    mounted = mount(user=USER, flush_delay="1h")
    mounted.sh("echo x >f")
    mounted.kill()
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Refuser) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        rewrite_identity(mounted.state, origin=f"dav://127.0.0.1:{server.server_port}/")
        env = {"STAGEFS_HTTP_TOKEN": "roots"}
        refusal = stagefs("recover", "--all", env=env, status=1).stderr
        assert set(seen) == {None}, refusal
        stagefs("recover", "--state", mounted.state, env=env, status=1)
        assert "Bearer roots" in seen
        server.shutdown()
