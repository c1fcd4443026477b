"""Tokens and certificates are found where grid tools leave them, and go where the user expects."""

import os
import pwd
import shutil
from pathlib import Path

import pytest

from harness import stagefs
from harness.commands import OTHER_USER, USER
from harness.driver import Driver, fails
from harness.grid import Authority
from harness.mount import make_directory
from harness.sandbox import MS_BIND, MS_REC, mount as mount_filesystem
from harness.servers import SERVER_USER, Xrootd

pytestmark = pytest.mark.once

ROOT = (b"<multistatus><response><href>/</href><propstat><prop><resourcetype><collection/>"
        b"</resourcetype></prop></propstat></response></multistatus>")


@pytest.fixture(autouse=True)
def own_tmp(sandbox):
    """The usual places are in /tmp, so the test gets one of its own."""
    top = os.open(sandbox.top, os.O_PATH)
    mount_filesystem("tmpfs", "/tmp", "tmpfs")
    sandbox.top.mkdir()
    mount_filesystem(f"/proc/self/fd/{top}", sandbox.top, flags=MS_BIND | MS_REC)
    os.close(top)
    os.chdir(sandbox.work)


@pytest.fixture
def grid(work, monkeypatch):
    made = Authority(work / "grid")
    monkeypatch.setenv("X509_CERT_DIR", str(made.directory))
    return made


@pytest.fixture
def server(serve, grid):
    """server() answers all that `allows(token, client)`. `shown` holds those pairs."""
    def new(tls=True, allows=lambda token, client: True):
        def script(request):
            pair = request.headers["Authorization"], request.client() if tls else None
            made.shown.append(pair)
            if not made.allows(*pair):
                return request.reply(401)
            request.reply(207, ROOT) if request.command == "PROPFIND" else request.file(b"data")

        made = serve(script, **{"certificate": grid.host, "clients": grid.file} if tls else {})
        made.shown, made.allows, made.dav = [], allows, made.url.replace("http", "dav")
        return made

    return new


def nobody(token, client):
    return False


def test_tokens_are_looked_for_in_the_order_of_the_specification(server, connect, work):
    site, files = server(), [work / "named", work / "bt_u0", Path("/tmp/bt_u0")]
    env = {"BEARER_TOKEN_FILE": "named", "XDG_RUNTIME_DIR": work}
    for number, file in enumerate(files):
        file.write_text(f"\f\v token-{number}==\r\n")
    connect(site.dav, env={**env, "BEARER_TOKEN": " variable\n"})
    remote = connect(site.dav, env={**env, "BEARER_TOKEN": " "})
    for forget in lambda: files[0].write_text("\n"), files[1].unlink, files[2].unlink:
        forget()
        remote.stat("")
    assert [token for token, _ in site.shown] == [
        "Bearer variable", "Bearer token-0==", "Bearer token-1==", "Bearer token-2==", None]


@pytest.mark.parametrize("text", ["two s3cr3t", '{"token":"s3cr3t"}', "s3cr3t\nX-Injected: 1"])
def test_an_invalid_token_ends_the_search(server, work, text):
    site = server()
    (work / "named").write_text(text)
    Path("/tmp/bt_u0").write_text("good")
    with fails("EACCES", "named must hold one bearer token") as caught:
        Driver(site.dav, env={"BEARER_TOKEN_FILE": "named", "STAGEFS_HTTP_RETRIES": "0"})
    assert "s3cr3t" not in str(caught.value) and not site.seen


def test_what_another_user_has_put_in_tmp_is_not_used(server, connect, grid, work):
    site = server()
    (work / "mine").write_text("private")
    os.symlink(work / "mine", "/tmp/bt_u0")
    for path in "/tmp/bt_u0", grid.proxy("/tmp/x509up_u0"):
        os.chown(path, pwd.getpwnam(OTHER_USER).pw_uid, -1, follow_symlinks=False)
    connect(site.dav)
    assert site.shown == [(None, None)]


def test_what_the_user_gave_outranks_a_token_that_was_found(server, connect, work):
    site = server()
    Path("/tmp/bt_u0").write_text("found")
    for env in ({"STAGEFS_HTTP_TOKEN": "given"}, {"STAGEFS_HTTP_USER": "a"},
                {"STAGEFS_HTTP_HOSTS": "none"}):
        connect(site.dav, env=env)
    for host in "127.0.0.1", "another":
        (work / ".netrc").write_text(f"machine {host}\n login a password b\n")
        connect(site.dav)
    assert [token for token, _ in site.shown] \
        == ["Bearer given", "Basic YTo=", None, "Basic YTpi", "Bearer found"]


def test_a_web_server_gets_a_token_that_was_found_only_if_it_asks(server, connect):
    site = server()
    web = connect(site.url, env={"BEARER_TOKEN": "found", "STAGEFS_HTTP_RETRIES": "0"})
    site.once("GET", lambda request: request.reply(403))
    with fails("EACCES"):
        web.stat("f")
    assert web.read("f") == b"data" and set(site.shown) == {(None, None)}
    site.allows = lambda token, client: token == "Bearer found"
    assert web.read("f") == b"data"


def test_nothing_that_was_found_goes_out_without_tls(server):
    site = server(tls=False, allows=nobody)
    for url in site.url, site.dav:
        with fails("EACCES", "BEARER_TOKEN holds is not sent to 127.0.0.1 without TLS"):
            Driver(url, env={"BEARER_TOKEN": "found", "STAGEFS_HTTP_HOSTS": "127.0.0.1"})
    assert set(site.shown) == {(None, None)}


@pytest.mark.parametrize("way", ["redirect", "manifest", "manifest alone"])
def test_another_host_gets_them_only_if_the_user_names_it(server, connect, grid, work, way):
    home, other = server(), server(allows=lambda token, client: token)
    there = other.url.replace("127.0.0.1", "localhost")
    env = {"BEARER_TOKEN": "found", "X509_USER_PROXY": grid.proxy("proxy")}
    (work / "inputs").write_text(f"f\t{there}/f\n")
    if way == "redirect":
        home.once("GET /f", lambda request: request.reply(302, Location=f"{there}/f"), 9)

    def read(hosts):
        return connect("null:" if "alone" in way else home.url, inputs="inputs" * ("m" in way),
                       env={**env, "STAGEFS_HTTP_HOSTS": hosts}).read("f")

    for hosts in None, "host,.localhost,localhost.example.org,.host":
        with fails("EACCES", "to send localhost what BEARER_TOKEN holds, add that host to STAGE"):
            read(hosts)
    assert set(other.shown) == {(None, None)}
    assert read("a.example.org, LocalHost") == b"data" and other.shown[-1] == ("Bearer found", "1")


def test_a_list_of_hosts_that_is_none_is_refused(server):
    with fails("EINVAL", "no scheme, port or"):
        Driver(server().dav, env={"STAGEFS_HTTP_HOSTS": "https://*.example.org:1094"})


def test_certificates_are_looked_for_in_order(server, connect, grid):
    site, pair = server(), {"X509_USER_CERT": grid.user, "X509_USER_KEY": grid.key}
    connect(site.dav, env=pair)
    grid.proxy("/tmp/x509up_u0", 1)
    connect(site.dav, env=pair)
    connect(site.dav, env={**pair, "X509_USER_PROXY": grid.proxy("named", 2)})
    connect(site.dav, env={"X509_USER_PROXY": "/dev/null"})
    assert [client for _, client in site.shown] == ["me", "1", "2", None]


def test_a_renewed_proxy_is_shown_at_once_and_an_expired_one_is_named(server, connect, grid):
    site = server(allows=lambda token, client: client)
    remote = connect(site.dav, env={"X509_USER_PROXY": grid.proxy("proxy", 1)})
    remote.stat("")
    grid.proxy("proxy", 2)
    remote.stat("")
    assert site.shown[-2:] == [(None, "1"), (None, "2")]
    grid.proxy("proxy", 3, days=-1)
    for _ in range(2):
        with fails("EACCES", "HTTP 401; the certificate .*/proxy has expired; renew it"):
            remote.stat("")
    assert remote.log().count("has expired") == 1
    grid.proxy("proxy", 4)
    remote.stat("")


def test_a_token_that_is_renewed_during_a_request_is_tried_at_once(server, connect):
    site, file = server(), Path("/tmp/bt_u0")
    file.write_text("old")
    remote = connect(site.dav, env={"STAGEFS_HTTP_RETRIES": "0"})
    site.once("PROPFIND", lambda request: (file.write_text("new"), request.reply(401)))
    remote.stat("")
    assert site.shown[-1][0] == "Bearer new"
    site.allows, before = nobody, len(site.seen)
    with fails("EACCES", "check that the token from /tmp/bt_u0 is valid"):
        remote.stat("")
    assert len(site.seen) == before + 1


def test_a_certificate_that_cannot_be_used_is_named_when_one_is_needed(server, connect, grid, work):
    public, guarded = server(), server(allows=nobody)
    grid.openssl("pkey", "-in", grid.key, "-aes128", "-passout", "pass:x", "-out", "locked")
    (work / "junk").write_bytes(b"0\x82 PKCS#12")
    for env, message in (
            ({"X509_USER_PROXY": "nothing"}, "cannot read .*/nothing: No such file"),
            ({"X509_USER_PROXY": "junk"}, "junk holds no certificate in PEM form"),
            ({"X509_USER_CERT": grid.user}, "user.pem holds no key.*X509_USER_KEY"),
            ({"X509_USER_CERT": grid.user, "X509_USER_KEY": "locked"}, "needs a pass phrase")):
        connect(public.dav, env=env)
        with fails("EACCES", message):
            Driver(guarded.dav, env=env)


def test_a_server_that_ends_the_handshake_gets_a_remedy(serve, grid, work):
    stranger = work / "stranger.pem"
    grid.openssl("req", "-x509", "-key", grid.key, "-subj", "/CN=another", "-out", stranger)
    site = serve(lambda request: request.reply(200), certificate=grid.host, clients=stranger)
    with pytest.raises(OSError, match="check that the certificate from .*/proxy is valid"):
        Driver(site.url, env={"X509_USER_PROXY": grid.proxy("proxy"), "STAGEFS_HTTP_RETRIES": "0"})


def test_a_directory_of_authorities(server, connect, grid):
    site, unset = server(), {"X509_CERT_DIR": None}
    with fails("EACCES", "--ca-file or X509_CERT_DIR"):
        Driver(site.dav, env=unset)
    connect(site.dav, ca_file=grid.directory, env=unset)
    mount_filesystem("tmpfs", "/etc", "tmpfs")
    shutil.copytree(grid.directory, "/etc/grid-security/certificates")
    Path("/etc/ssl/certs").mkdir(parents=True)
    shutil.copy(grid.user, "/etc/ssl/certs/ca-certificates.crt")
    connect(site.dav, env=unset)


def test_a_token_in_the_mount_point_is_read_before_the_mount(server, mount, work):
    site, point = server(allows=lambda token, client: token), make_directory(work / "job")
    (point / "token").write_text("kept")
    staged = mount(origin=site.url, at=point, env={"BEARER_TOKEN_FILE": point / "token"})
    assert (staged / "f").read_bytes() == b"data"


@pytest.mark.unsanitized
def test_a_grid_user_runs_and_recovers_on_xrootd_behind_a_redirector(grid, mount, work):
    shutil.chown(shutil.copy(grid.key, "hostkey.pem"), SERVER_USER)
    os.chmod("hostkey.pem", 0o400)
    (work / "users").write_text('"/O=Grid/CN=me" me\n')
    (work / "rights").write_text("u me / a\n")
    site = Xrootd("davs", f"xrd.tls {grid.host} {work}/hostkey.pem\n"
                          f"xrd.tlsca certdir {grid.directory}\nhttp.gridmap {work}/users\n"
                          f"ofs.authorize\nacc.authdb {work}/rights", redirector=True)
    site.write("in", b"data")
    make_directory(work / "m", USER)
    words, env = ("run", "--state=state", site.url, "m", "--", "cp", "m/in", "m/a b"), {}
    assert "X509_USER_PROXY" in stagefs(*words, user=USER, status=1).stderr
    proxy = f"/tmp/x509up_u{pwd.getpwnam(USER).pw_uid}"
    shutil.chown(grid.proxy(proxy), USER)
    assert "STAGEFS_HTTP_HOSTS" in stagefs(*words, user=USER, status=1).stderr
    env["STAGEFS_HTTP_HOSTS"] = "127.0.0.1"
    stagefs(*words, user=USER, env=env)

    staged = mount(origin=site.url, user=USER, env=env, flush_delay="1h")
    staged.sh("echo late >late")
    shutil.chown(grid.proxy(proxy, days=-1), USER)
    assert "has expired; renew it" in staged.sync(status=1).stderr
    staged.kill()
    shutil.chown(grid.proxy(proxy, 2), USER)
    stagefs("recover", "--state", staged.state, user=USER, env=env)
    assert {path: site.read(path) for path in site.files()} \
        == {"in": b"data", "a b": b"data", "late": b"late\n"}
