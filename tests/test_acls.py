"""ACLs and several users: the same steps in a mount and in a plain directory."""

import os

import pytest

from harness import SOURCE, assert_same_tree, need, next_tick, run, sh, stagefs, wait_until
from harness.access_cases import PRIVATE, SHARED
from harness.faults import late, preload
from harness.people import account_files, as_bash, assert_same_transcript

PYTHON = "/usr/bin/python3 -c"
flushes = pytest.mark.parametrize("flushes", ["each-step", "at-the-end"])
kinds = pytest.mark.parametrize("kind", ["posix", "opaque"])


@pytest.fixture(autouse=True)
def plain(work):
    need("setfacl", "acl")
    for copy, original in account_files(work).items():
        run("mount", "--bind", copy, original)
    (work / "plain").mkdir()
    return work / "plain"


def environment(work, kind):
    """For a daemon to which the origin's ACLs are of that kind."""
    if kind == "posix":
        return None
    run("cc", "-shared", "-fPIC", "-D_GNU_SOURCE", "-o", work / "opaque.so",
        SOURCE / "tests/harness/opaque_acls.c")
    return preload(work / "opaque.so")


def prepare(script, *tops):
    for top in tops:
        sh(script, cwd=top)


def acls(top):
    return sh("find . -mindepth 1 ! -type l | sort | xargs getfacl", cwd=top).stdout


def assert_arrived(origin, plain):
    __tracebackhide__ = True
    assert acls(origin) == acls(plain)
    assert_same_tree(origin, plain, ignore=["mtime"])


def compare(m, plain, script, flushes="at-the-end"):
    """A private mount's steps are all its owner's."""
    __tracebackhide__ = True
    between = f"stagefs sync {m} >/dev/null" if flushes == "each-step" else ":"
    assert_same_transcript(m.sh(as_bash(script, between, switch=not m.user)).stdout,
                           sh(as_bash(script), cwd=plain).stdout)


@flushes
@kinds
@pytest.mark.parametrize("case", SHARED)
def test_a_shared_mount_is_as_the_origin(mount, origin, plain, work, case, kind, flushes):
    prepare(SHARED[case][0], origin, plain)
    m = mount(allow_other=True, flush_delay="1h", env=environment(work, kind))
    compare(m, plain, SHARED[case][1], flushes)
    m.sync()
    assert_arrived(origin, plain)


@pytest.mark.once
@flushes
@kinds
@pytest.mark.parametrize("case", PRIVATE)
def test_a_private_mount_is_as_the_origin(mount, origin, plain, work, case, kind, flushes):
    prepare(PRIVATE[case][0], origin, plain)
    m = mount(user="ann", flush_delay="1h", env=environment(work, kind))
    options = run("findmnt", "-no", "OPTIONS", m.point).stdout
    assert ("default_permissions" in options) == (kind == "posix")
    compare(m, plain, PRIVATE[case][1], flushes)
    m.sync()
    assert_arrived(origin, plain)


@pytest.mark.parametrize("case", PRIVATE)
def test_one_user_of_a_shared_mount_is_as_at_the_origin(mount, origin, plain, case):
    prepare(PRIVATE[case][0], origin, plain)
    m = mount(allow_other=True, flush_delay="1h")
    compare(m, plain, PRIVATE[case][1])
    m.sync()
    assert_arrived(origin, plain)


@pytest.mark.once
@kinds
@pytest.mark.parametrize("how", ["--user", "run"])
def test_a_grant_holds_however_the_mount_is_made(origin, plain, work, how, kind):
    setup, script = PRIVATE["granted"]
    prepare(setup + "chown ann .", origin, plain)
    steps, env = as_bash(script, switch=False), environment(work, kind)
    if how == "run":
        seen = stagefs("run", origin, origin, "--", "env", "-C", origin, "bash", "-c", steps,
                       user="ann", env=env)
    else:
        sh("install -d -o ann point")
        stagefs("mount", "--user", "ann", origin, "point", env=env)
        seen = sh(steps, user="ann", cwd=work / "point")
        stagefs("umount", work / "point")
    assert_same_transcript(seen.stdout, sh(as_bash(script), cwd=plain).stdout)
    assert_arrived(origin, plain)


UNNAMED = (f"{PYTHON} \"import os; fd = os.open('d', os.O_TMPFILE | os.O_WRONLY, 0o666); "
           "os.link(f'/proc/self/fd/{fd}', '%s', src_dir_fd=fd)\"")
TOOLS = {
    "setfacl": """
        ann: echo 1 >f; mkdir sub; setfacl -m u:bob:rw,g:team:r f old; setfacl -m u:eve:x sub
        ann: getfacl f old sub; ls -ld f old sub d plain | cut -c1-11
        ann: setfacl -d -m u:bob:rwx sub; echo 2 >sub/f; mkdir sub/sub; getfacl -R sub/sub sub/f
        ann: chmod 640 f; chmod g-x sub; getfacl f sub
        ann: setfacl -x g:team f; setfacl -m m::rwx f; stat -c %a f; getfacl f
        ann: setfacl -k sub d; echo 3 >sub/g; echo 3 >d/g; getfacl sub sub/g d d/g
        ann: setfacl -b old sub/f sub/sub; getfacl old sub/f sub/sub; ls -l old | cut -c1-11
        ann: setfacl -m u::r,o::- plain/f; stat -c %a plain/f
        ann! setfacl -m u:ann:rw theirs
        ann! setfacl -d -m u:bob:r f
    """,
    "cp": """
        ann: setfacl -m u:bob:rw old; echo 1 >d/f; mkdir d/sub; cp -a d copy; cp -a old plain d/
        ann: cp -p old kept; cp old lost; cp plain/f d/inherits; install -m 640 old d/installed
        ann: tar --acls -cf /dev/stdout d | tar --acls -xf - -C plain; sed -i s/old/new/ old
        ann: find . -mindepth 1 | sort | xargs getfacl
    """,
    "default": f"""
        ann: umask 077; echo 1 >d/f; mkdir -p d/a/b; echo 2 >d/a/b/f; {UNNAMED % 'd/unnamed'}
        ann: umask 077; {UNNAMED % 'plain/unnamed'}
        ann: echo 3 >made; mkdir tree; echo 3 >tree/f; : >empty; mv made tree empty d/
        ann: echo 4 >d/tree/later; echo 4 >d/out; mkdir d/outs; mv d/out d/outs plain/
        ann: echo 5 >plain/outs/f; echo 5 >linked; ln linked d/linked; mv old d/; echo 5 >d/old
        ann: mkdir late; echo 6 >late/before; setfacl -d -m u:bob:rw late; echo 6 >late/after
        ann: echo 7 >plain/before; setfacl -d -m u:bob:rw plain; echo 7 >plain/f
        ann: find . -mindepth 1 | sort | xargs getfacl
    """,
    "set-id": """
        ann: for f in a b c e g h; do echo 1 >$f; chmod 6775 $f; done; chmod 2664 h
        ann: echo 2 >>a; truncate -s 1 b; : >c; chgrp team e; fallocate -l 9 g; echo 2 >>h
        ann: stat -c '%n %a' a b c e g h
        ann: mkdir sub; chmod 2775 sub; chgrp team sub; stat -c %a sub
        ann: chmod 6775 a; touch a; mv a m; ln m link; setfacl -m u:bob:r link; stat -c %a link
        ann: echo 2 >>set-id; stat -c %a set-id
        ann: echo 2 >>locking; stat -c %a locking
    """,
}


@flushes
@pytest.mark.parametrize("shared", [True, False], ids=["shared", "private"])
@pytest.mark.parametrize("case", TOOLS)
def test_the_tools_work(mount, origin, plain, case, shared, flushes):
    prepare("""mkdir d plain; echo old | tee old plain/f; chown -R ann:ann .
            setfacl -d -m g:team:rwx,o::- d; echo old | tee theirs set-id locking
            chown bob:bob set-id locking; chmod 6777 set-id; chmod 2666 locking""", origin, plain)
    m = mount(flush_delay="1h", **{"allow_other": True} if shared else {"user": "ann"})
    compare(m, plain, TOOLS[case], flushes)
    m.sync()
    assert_arrived(origin, plain)
    compare(m, plain, "ann: find . -mindepth 1 | sort | xargs getfacl")


@pytest.mark.once
def test_a_default_acl_does_not_reach_a_file_whose_flush_it_overtakes(mount, origin, plain, work):
    prepare("mkdir d; echo old >d/f", origin, plain)
    delays = [late(work, "setxattr", "char *path, char *name, void *value, size_t size, int flags",
                   'strstr(name, "default")', 1),
              late(work, "openat64", "int at, char *path, int flags, int mode",
                   'flags & O_CREAT && strstr(path, ".stagefs-")', 2)]
    m = mount(allow_other=True, flush_delay="1h", env=preload(" ".join(map(str, delays))))
    compare(m, plain, "root: echo new >d/f; setfacl -d -m u:bob:rw d")
    m.sync()
    assert_arrived(origin, plain)


def test_root_keeps_set_id_bits_but_for_a_chown(mount, origin, plain):
    m = mount(allow_other=True, flush_delay="1h")
    compare(m, plain, """
        root: for f in a b c e; do echo 1 >$f; chmod 6775 $f; done
        root: echo 2 >>a; truncate -s 1 b; : >c; chown ann e; stat -c '%n %a' *""")
    m.sync()
    assert_arrived(origin, plain)


@kinds
@pytest.mark.parametrize("name, command", [("d/f", "cat d/f"), ("d", "cat d/f"), ("d", "ls d"),
                                           (".", "cat d/f")])
def test_a_change_at_the_origin_is_honoured(mount, origin, work, kind, name, command):
    prepare("mkdir d; echo data >d/f; setfacl -m u:bob:rx . d d/f", origin)
    m = mount(allow_other=True, ttl="100ms", env=environment(work, kind))
    m.sh(command, user="eve")
    for rights, status in ("-", True), ("rx", False):
        sh(f"setfacl -m u:eve:{rights} {name}", cwd=origin)
        wait_until(lambda: bool(m.sh(command, user="eve", status=None).returncode) == status,
                   f"the rights {rights}", timeout=20)


@kinds
@pytest.mark.parametrize("event", ["spill", "recover", "remount"])
def test_acls_outlast(mount, origin, plain, work, kind, event):
    prepare("""mkdir d; echo old | tee f g; chown -R ann:ann .; setfacl -m u:bob:rw,u:eve:- f g
            setfacl -d -m u:bob:rw,o::- d""", origin, plain)
    env = environment(work, kind)
    m = mount(allow_other=True, flush_delay="1h", cache_size="8M", io="daemon", env=env)
    write = f"head -c {'20M' if event == 'spill' else 9} /dev/zero"
    script = f"ann: {write} >f; mv g h; {write} >h; umask 077; {write} >d/new"
    if kind == "posix":
        script += f"; {write} >own; setfacl -m u:bob:r own"
    compare(m, plain, script + "\neve! head -c 1 f")
    if event != "spill":
        m.kill()
    if event == "recover":
        stagefs("recover", "--state", m.state, env=env)
    else:
        (m.start() if event == "remount" else m).sync()
    assert_arrived(origin, plain)


@pytest.mark.parametrize("recovered", [False, True])
def test_a_flush_has_only_the_rights_of_its_user(mount, origin, recovered):
    prepare("mkdir -m 777 d; mkdir -m 770 team; chgrp team team", origin)
    m = mount(allow_other=True, flush_delay="1h", ttl="1h")
    for name in "ann", "eve":
        m.sh(f"echo {name} >d/{name}", user=name)
    m.sh("echo bob >team/bob", user="bob")
    sh("setfacl -m u:eve:rx d", cwd=origin)
    if recovered:
        m.kill()
    flush = ("recover", "--state", m.state) if recovered else ("sync", m.point)
    assert "d/eve: Permission denied" in stagefs(*flush, status=1).stderr
    assert sh("stat -c '%n %U' */*", cwd=origin).stdout == "d/ann ann\nteam/bob bob\n"
    sh("setfacl -b d", cwd=origin)
    stagefs(*flush)
    assert sh("stat -c %U d/eve; cat d/eve", cwd=origin).stdout == "eve\neve\n"


def test_a_fetch_has_only_the_rights_of_its_user(mount, origin):
    prepare("echo data >f", origin)
    m = mount(allow_other=True, ttl="1h")
    m.sh("test -r f", user="eve")
    sh("setfacl -m u:eve:- f", cwd=origin)
    assert "Permission denied" in m.sh("cat f", user="eve", status=1).stderr
    assert m.sh("cat f", user="ann").stdout == "data\n"


@pytest.mark.parametrize("change", ["chmod 777 d", "setfacl -m u:ann:rwx -m d:u:ann:rwx d"])
def test_a_change_does_not_land_on_anothers_directory(mount, origin, change):
    origin.chmod(0o777)
    m = mount(allow_other=True, flush_delay="1h", ttl="1h")
    m.sh(f"mkdir d; {change}", user="ann")
    sh("mkdir -m 700 d", user="bob", cwd=origin)
    before = acls(origin)
    m.sync()
    assert acls(origin) == before
    wait_until(lambda: acls(m.point) == before, "the mount to show bob's directory", timeout=20)


def test_a_pack_shows_nobody_more_than_the_files_would(mount, origin):
    prepare("mkdir -m 1777 out", origin)
    m = mount(allow_other=True, flush_delay="1h", rules="out/** pack")

    def members(user):
        script = "for f in out/*.tar; do tar -xOf $f --exclude=.stagefs-index 2>&- || true; done"
        return set(sh(script, user=user, cwd=origin).stdout.split())

    for name in "ann", "bob":
        m.sh(f"echo {name} >out/{name}", user=name)
    m.sync()
    assert {path.owner(): run("tar", "-tf", path).stdout for path in origin.glob("out/*")} == {
        "ann": "ann\n.stagefs-index\n", "bob": "bob\n.stagefs-index\n"}
    for script in ["mkdir -m 700 out/d; echo secret >out/d/f", "echo secret >out/d/later",
                   "mkdir out/e; setfacl -m u:eve:- out/e; echo secret >out/e/f",
                   "echo secret >out/f; setfacl -m u:eve:- out/f", "umask 077; echo secret >out/g"]:
        m.sh(script, user="ann")
        m.sync()
        assert members("eve") == {"ann", "bob"}, script
    assert "secret" in members("ann")


@pytest.mark.once
def test_an_origin_without_acls_is_not_asked_for_them(mount, work):
    os.mkdir("bare")
    sh("mount -t ramfs ramfs bare; mkdir bare/d; echo old >bare/d/f; chown -R ann: bare")
    sh("cp -a bare/. origin")
    costs = {}
    for name in "bare", "origin":
        m = mount(origin=work / name, user="ann", ttl="1h", flush_delay="1h")
        m.sh("stat d/f")
        before = m.sent()["total"]
        m.sh("ls -l d/f; getfacl d d/f; test -r d/f")
        costs[name] = m.sent()["total"] - before
    assert costs["bare"] == 0 < costs["origin"]


def test_a_write_does_not_ask_for_attributes(mount):
    m = mount(allow_other=True, flush_delay="1h")
    m.sh("dd if=/dev/zero of=f bs=1 count=500")
    assert m.status()["absorbed"]["by_kind"]["getxattr"] < 10


@pytest.mark.parametrize("change", ["echo more >>f", "echo new >f", "touch f"])
@pytest.mark.parametrize("shared", [True, False], ids=["shared", "private"])
def test_the_mount_shows_the_time_that_a_colleagues_file_gets(mount, origin, shared, change):
    prepare("echo old >f; chown bob f; chmod 666 f", origin)
    m = mount(flush_delay="1h", ttl="1h", **{"allow_other": True} if shared else {"user": "ann"})
    show = "stat -c %y f"
    m.sh(f"{change}; {show}", user="ann")
    next_tick()
    m.sync()
    assert m.sh(show).stdout == sh(show, cwd=origin).stdout


def test_a_rewritten_file_takes_no_acl_from_its_directory(mount, origin):
    sh("echo old >f", cwd=origin)
    before = sh("getfacl f", cwd=origin).stdout
    m = mount(flush_delay="1h", ttl="1h")
    m.sh("echo new >f")
    sh("setfacl -dm u:5:rw .", cwd=origin)
    m.sync()
    assert sh("cat f; getfacl f", cwd=origin).stdout == "new\n" + before


def test_a_rewrite_without_acls_sets_only_its_time(mount, meter, origin):
    sh("echo old >f", cwd=origin)
    m = mount(origin=meter, flush_delay="1h")
    m.sh("echo new >f")
    with meter.watch("setattr") as calls:
        m.sync()
    assert len(calls.seen) == 1
