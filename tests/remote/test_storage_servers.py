"""XRootD, Apache and a scripted dCache: what the conformance suite does not ask of every server."""

import collections
import hashlib
import os
import threading
import time
from stat import S_IFDIR, S_IFREG

import pytest

from harness import random_bytes, stagefs, wait_until
from harness.commands import USER
from harness.driver import Driver, fails
from harness.mount import make_directory
from harness.sandbox import mount as mount_filesystem
from harness.servers import Nginx, ScriptedDcache, Xrootd, on, slowly

pytestmark = pytest.mark.once

DATA = random_bytes(3_000_000)
NAMES = ["x y", "x%20y", "100%", "a+b", "a#b", "é", "файл "]


@pytest.fixture
def front(site, serve):
    """A proxy before the site, with its URL as `origin`."""
    proxy = serve(lambda request: request.forward(site.port))
    proxy.origin = site.url.replace(f":{site.port}", f":{proxy.port}")
    return proxy


def everything(site):
    return {str(path.relative_to(site.root)) for path in site.root.rglob("*")}


@on("apache", "redirector", "dcache")
def test_an_ordinary_user_runs_a_job(site, work):
    site.write("in/a b", DATA)
    make_directory(work / "m", USER)
    script = ('cd m; mkdir "d #%41"; for name; do printf %s "$name" >"d #%41/$name"; done; '
              'cp "in/a b" large; mv "in/a b" "in/c d"')
    done = stagefs("run", "--state=state", site.url, "m", "--", "sh", "-ec", script, "sh", *NAMES,
                   user=USER)
    assert {path: site.read(path) for path in site.files()} \
        == {"large": DATA, "in/c d": DATA, **{f"d #%41/{name}": name.encode() for name in NAMES}}
    assert os.listdir(site.root.parent) == ["the top"]
    assert not [path for path in everything(site) if ".stagefs" in path]
    said = {"apache": (0, 0, 0), "redirector": (1, 1, 0), "dcache": (0, 0, 1)}[site.kind]
    assert tuple(map(done.stderr.count, ("ignores Overwrite", "no ETags", "is dCache"))) == said


@on("xrootd")
def test_a_name_that_xrootd_would_cut_short_touches_no_other_file(site, mount):
    site.write("a", b"precious")
    site.write("a?theirs", b"xyz")
    staged = mount(origin=site.url, flush_delay="1h")
    assert (staged / "a?theirs").stat().st_size == 3
    with pytest.raises(OSError):
        (staged / "a?theirs").read_bytes()
    for name in "a?b", "a\nb":
        (staged / name).write_text("ours")
        assert "'?' or a line break; rename it" in staged.sync(status=1).stderr
        (staged / name).rename(staged / f"kept{ord(name[1])}")
        staged.sync()
    (staged / "a?theirs").unlink()
    staged.sync(status=1)
    assert {path: site.read(path) for path in site.files()} \
        == {"a": b"precious", "a?theirs": b"xyz", "kept63": b"ours", "kept10": b"ours"}


@on("xrootd")
def test_a_manifest_gets_no_other_file_than_it_names(site, connect, work):
    site.write("a", b"another")
    site.write("d/empty", b"")
    (work / "inputs").write_text("".join(f"{name}\t{site.url}/{path}\n" for name, path in
                                         (("cut", "a%3Fb"), ("dir", "d"), ("empty", "d/empty"))))
    inputs = connect("null:", inputs="inputs")
    assert inputs.stat("empty")["size"] == 0
    with fails("EILSEQ", "XRootD"):
        inputs.stat("cut")
    with pytest.raises(OSError, match="directory"):
        inputs.stat("dir")
    with fails("EILSEQ", "XRootD"):
        Driver(f"{site.url}/d%3Fx")


@pytest.mark.parametrize("old", [None, b"old"])
def test_an_unknown_server_that_does_not_decode_destination_fails_the_put(serve, connect, old):
    site = Nginx("dav")

    def script(request):
        if request.command == "MOVE":
            request.headers.replace_header(
                "Destination", request.headers["Destination"].replace("x%20y", "x%2520y"))
        request.forward(site.port)

    remote = connect(site.url.replace(f":{site.port}", f":{serve(script).port}"))
    if old:
        site.write("x y", old)
    with fails("EIO", "not put it under this name"):
        remote.put("x y", b"new", replaces=old and remote.stat("x y"))


@on("xrootd", *slowly("dcache", "xrootd-http"))
@pytest.mark.parametrize("manifest", [False, True])
def test_a_handle_never_mixes_versions_that_a_get_does_not_tell(site, mount, work, manifest):
    old, new = DATA * 4, DATA[::-1] * 4
    site.write("f", old)
    (work / "inputs").write_text(f"f\t{site.url}/f\n")
    staged = mount(**{"inputs": work / "inputs"} if manifest else {"origin": site.url}, ttl="0s")
    with open(staged / "f", "rb", buffering=0) as file:
        assert file.read(100) == old[:100]
        site.write("f", new)
        with fails("ESTALE"):
            os.pread(file.fileno(), 100, len(old) - 100)
    assert (staged / "f").read_bytes() == new


@on("xrootd")
def test_a_file_that_is_replaced_as_it_is_asked_for_is_stale(site, front, connect):
    site.write("f", b"first")
    remote = connect(front.origin)
    front.once("GET", lambda request: (site.write("f", b"other"), request.forward(site.port)))
    with fails("ESTALE"):
        remote.read("f")


@on("xrootd")
def test_no_part_is_read_while_a_rewrite_could_keep_the_version(site, front, connect):
    remote = connect(front.origin)
    version = remote.put("f", b"first")
    assert remote.read("f", 0, 2, version) == b"fi"
    connect(site.url).put("f", b"other", replaces=version)
    with fails("ESTALE"):
        remote.read("f", 2, 3, version)


@on("xrootd")
def test_a_range_of_more_than_2_gib_is_asked_for_in_parts(site, front, connect):
    site.write("f", b"")
    os.truncate(site.root / "f", 3 << 30)
    remote = connect(front.origin)
    front.once("GET", lambda request: request.reply(403))
    with fails("EACCES"):
        remote.read("f")
    assert front.seen[-1][2]["Range"] == f"bytes=0-{2**30 - 1}"


def put_empty(remote):
    """With a temporary of its own, as each node has."""
    return remote.call("put", "f", mode=S_IFREG | 0o644, temporary=".stagefs-other")


def attempt(call):
    try:
        return bool(call())
    except OSError as error:
        return error.errno


@on("xrootd", "apache", "dcache")
@pytest.mark.parametrize("how", ["put", "rename"])
def test_a_node_waits_for_one_that_is_about_to_make_the_name(site, front, serve, connect, how):
    site.write("source", b"first")
    watched = serve(lambda request: request.forward(site.port))
    first = connect(front.origin)
    second = connect(site.url.replace(f":{site.port}", f":{watched.port}"))
    outcome = []
    rival = threading.Thread(target=lambda: outcome.append(attempt(lambda: put_empty(second))))

    def between_look_and_move(request):
        rival.start()
        wait_until(lambda: watched.count(r"PROPFIND .*\.turn/$") or outcome, "the second node")
        # As if the server had checked it just before the second node came.
        request.headers.replace_header("Overwrite", "T")
        request.forward(site.port)

    front.once(r"MOVE .*[^/]$", between_look_and_move)
    won = attempt(lambda: first.put("f", b"first") if how == "put" else first.rename("source", "f"))
    rival.join()
    assert [won, *outcome].count(True) == 1
    assert site.read("f") == (b"first" if won is True else b"")
    assert everything(site) <= {"f", "source"}


@on("xrootd")
@pytest.mark.unsanitized
def test_a_node_that_loses_its_turn_overwrites_nothing(site, front, connect):
    first, second = connect(front.origin), connect(site.url)
    front.once(r"MOVE .*[^/]$", lambda request: (second.put("f", b"second"),
                                                 request.forward(site.port)))
    with fails("EAGAIN", "another node"):
        put_empty(first)
    assert everything(site) == {"f"} and site.read("f") == b"second"


@on("xrootd", "apache")
def test_a_turn_of_a_lost_node_keeps_a_directory_for_a_week(site, remote):
    site.write("d/.stagefs-0123456789abcdef.turn/.stagefs-1.tmp", b"x")
    site.write("d/.stagefs-fedcba9876543210.turn/.stagefs-2-moves", b"")
    with fails("ENOTEMPTY"):
        remote.remove("d", S_IFDIR)
    os.utime(site.root / "d/.stagefs-0123456789abcdef.turn", (time.time() - 8 * 86400,) * 2)
    remote.remove("d", S_IFDIR)
    assert not everything(site)


@on("xrootd", *slowly("apache", "dcache"))
def test_two_mounts_that_make_the_same_names_keep_every_file(site, mount):
    mounts = [mount(origin=site.url, flush_delay="1h") for _ in range(2)]
    for node, staged in enumerate(mounts):
        staged.sh(f"for n in {{1..20}}; do echo {node} $n >f$n; done")
    syncs = [staged.spawn("stagefs sync . 2>/dev/null") for staged in mounts]
    assert 1 in [sync.wait() for sync in syncs]
    assert collections.Counter(map(site.read, site.files())) \
        == {f"{node} {n}\n".encode(): 1 for node in range(2) for n in range(1, 21)}


def test_xrootd_as_sites_set_it_up_for_tokens(connect):
    """It adds the token to each path as a query, and its users write two slashes."""
    site = Xrootd(settings="http.header2cgi Authorization authz", redirector=True)
    remote = connect(site.url.replace("/the", "//the"), env={"STAGEFS_HTTP_TOKEN": "a.b-c"})
    for name in NAMES:
        remote.put("f", name.encode())
        remote.rename("f", name)
        assert remote.read(name) == site.read(name) == name.encode()
    assert set(remote.list()) == everything(site) == set(NAMES)


def test_a_full_xrootd_is_named_as_the_cause(connect):
    site = Xrootd()
    mount_filesystem("tmpfs", site.root, "tmpfs", options="nr_inodes=2,mode=777")
    (site.root / "f").touch()
    remote = connect(site.url)
    with fails("ENOSPC"):
        remote.put("g", b"x")
    remote.rename("f", "g")
    remote.remove("g")


def test_dcache_gets_a_large_file_at_its_pool_and_keeps_no_mover(connect, request):
    site = ScriptedDcache("davs")
    request.addfinalizer(site.stop)
    remote = connect(site.url, **site.options, env={"BEARER_TOKEN": "secret"})
    remote.put("f", DATA)
    assert site.server.pool.count("PUT") == 1
    site.server.movers.clear()
    assert remote.read("f", 5, 10) == DATA[5:15] and not site.server.movers
    assert {headers["Authorization"] for *_, headers in site.server.door.seen} == {"Bearer secret"}
    assert {headers["Authorization"] for *_, headers in site.server.pool.seen} == {None}


@on("dcache")
def test_a_listing_that_fails_in_dcache_removes_no_tree(site, remote):
    remote.mkdir("first")
    remote.remove("first", S_IFDIR)
    site.write("d/precious", b"data")
    site.server.listing_fails = True
    with fails("EAGAIN", "cannot list"):
        remote.remove("d", S_IFDIR)
    assert site.files() == {"d/precious"}


@on("dav")
@pytest.mark.parametrize("status, path", [(302, ".stagefs-test"), (307, "another")])
def test_a_change_follows_only_a_307_for_the_same_name(site, front, serve, connect, status, path):
    other = serve(lambda request: request.reply(201))
    front.once("PUT", lambda request: request.reply(status, Location=f"{other.url}/{path}"))
    with fails("EPROTO", "redirects to"):
        connect(front.origin).put("f", b"data")
    assert not other.seen


@on("xrootd", *slowly("dcache"))
def test_recover_packs_and_the_input_cache(site, mount, work):
    site.write("input", DATA)
    options = {"origin": site.url, "rules": "small/** pack\n", "flush_delay": "1h",
               "input_cache": make_directory(work / "cache")}
    staged = mount(**options)
    staged.sh("mkdir small; for n in {1..9}; do echo $n >small/$n; done; sha256sum input >'a b'")
    staged.kill()
    stagefs("recover", "--state", staged.state)
    assert site.read("a b").split()[0].decode() == hashlib.sha256(DATA).hexdigest()
    assert all(path.endswith(".tar") for path in site.files() - {"input", "a b"})
    again = mount(**options)
    assert again.sh("sha256sum -c --quiet 'a b'; cat small/*").stdout.split() == list("123456789")
    assert again.sent()["bytes_read"] < len(DATA) / 10
