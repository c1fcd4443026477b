"""TLS is verified, and credentials reach their own server and nothing else."""

import base64
import re

import pytest

from harness.driver import Driver, fails
from harness.servers import Nginx, make_certificate, s3_environment

pytestmark = pytest.mark.once

SECRET = "s3cr3t-value"
BASIC = base64.b64encode(f"me:{SECRET}".encode()).decode()


@pytest.fixture(params=["netrc", "netrc default", "user", "token", "token file"])
def login(request, work):
    """A Driver's options, and the Authorization header that they must lead to."""
    if request.param.startswith("netrc"):
        machine = "default" if "default" in request.param else "machine 127.0.0.1"
        (work / ".netrc").write_text(f"{machine} login me password {SECRET}\n")
        return {}, f"Basic {BASIC}"
    if request.param == "user":
        env = {"STAGEFS_HTTP_USER": "me", "STAGEFS_HTTP_PASSWORD": SECRET}
        return {"env": env}, f"Basic {BASIC}"
    if request.param == "token":
        return {"env": {"STAGEFS_HTTP_TOKEN": SECRET}}, f"Bearer {SECRET}"
    (work / "token").write_text(f"\ufeff{SECRET}\r\n")
    return {"token_file": "token"}, f"Bearer {SECRET}"


def guarded(expected):
    return lambda request: (request.file(b"data") if request.headers["Authorization"] == expected
                            else request.reply(401, str(request.headers).encode()))


def test_credentials_follow_a_redirect_only_on_their_own_site(serve, connect, login):
    options, expected = login
    other = serve(lambda request: request.file(b"elsewhere"))
    home = serve(guarded(expected))
    web = connect(home.url, **options)
    home.once("GET /near", lambda request: request.reply(302, Location="/f"), 2)
    home.once("GET /far", lambda request: request.reply(302, Location=f"{other.url}/f"), 2)
    assert web.read("near") == b"data" and web.read("far") == b"elsewhere"
    assert [headers["Authorization"] for *_, headers in other.seen] == [None, None]


def test_a_refusal_gives_the_remedy_and_no_secret(serve, login):
    remedy = "check that the token from" if "Bearer" in login[1] else "give credentials"
    with fails("EACCES", f"HTTP 401; {remedy}") as caught:
        Driver(serve(guarded("another")).url, **login[0])
    assert SECRET not in str(caught.value) and BASIC not in str(caught.value)


def test_a_renewed_token_is_picked_up(serve, connect, work):
    (work / "token").write_text("one")
    server = serve(guarded("Bearer one"))
    web = connect(server.url, token_file="token")
    (work / "token").write_text("two")
    server.script = guarded("Bearer two")
    assert web.read("f") == b"data"


@pytest.mark.parametrize("text", ["", f"{SECRET}\nX-Injected: 1\n", None])
def test_a_bad_token_file_is_refused(serve, work, text):
    server = serve(lambda request: request.reply(200))
    if text is not None:
        (work / "token").write_text(text)
    with fails("EACCES", "token") as caught:
        Driver(server.url, token_file="token")
    assert SECRET not in str(caught.value) and not server.seen


@pytest.mark.parametrize("url", [f"http://me:{SECRET}@HOST/", f"davs://me:{SECRET}@HOST/d",
                                 f"http://HOST/?token={SECRET}", f"ftp://me:{SECRET}@HOST/",
                                 f"s3://me:{SECRET}@bucket/", f"http://me:{SECRET} x@HOST/"])
def test_a_url_with_a_secret_is_refused_without_showing_it(serve, url):
    server = serve(lambda request: request.reply(200))
    with fails("EINVAL") as caught:
        Driver(url.replace("HOST", f"127.0.0.1:{server.port}"))
    assert SECRET not in str(caught.value) and not server.seen


def test_a_signature_and_session_token_do_not_follow_a_redirect(serve, connect):
    other = serve(lambda request: request.reply(200, b"data"))
    home = serve(lambda request: request.reply(200, b"<ListBucketResult/>"))
    s3 = connect("s3://b", env={**s3_environment(home.port), "AWS_SESSION_TOKEN": SECRET})
    home.script = lambda request: request.reply(307, Location=f"{other.url}/b/f")
    assert s3.stat("f")["size"] == 4
    sent = home.seen[-1][2]
    assert sent["x-amz-security-token"] == SECRET and "security-token" in sent["Authorization"]
    assert not re.search("(?i)authorization|x-amz", str(other.seen[0][2]))
    with fails("EPROTO", "redirects to"):
        s3.remove("f")
    assert other.count("DELETE") == 0


def test_a_manifests_servers_do_not_get_the_origins_token(serve, connect, work):
    home, other = serve(guarded(f"Bearer {SECRET}")), serve(lambda request: request.file(b"x"))
    (work / "inputs").write_text(f"a\t{home.url}/a\nb\t{other.url}/b\n")
    env = {"STAGEFS_HTTP_TOKEN": SECRET}
    web = connect(home.url, inputs="inputs", env=env)
    assert web.read("a") == b"data" and web.read("b") == b"x"
    with fails("EINVAL", "names several servers"):
        Driver(work, inputs="inputs", env=env)
    assert {headers["Authorization"] for *_, headers in other.seen} == {None}
    (work / "inputs").write_text(f"a\t{home.url}/a\n")
    assert connect(work, inputs="inputs", env=env).read("a") == b"data"


def test_a_manifests_server_cannot_redirect_into_the_origin_with_its_token(serve, connect, work):
    home = serve(guarded(f"Bearer {SECRET}"))
    other = serve(lambda request: request.reply(302, Location=f"{home.url}/private"))
    (work / "inputs").write_text(f"f\t{other.url}/f\n")
    with fails("EACCES", "HTTP 401"):
        connect(home.url, inputs="inputs", env={"STAGEFS_HTTP_TOKEN": SECRET}).stat("f")


def test_a_presigned_url_is_shown_without_its_query(serve, connect, work):
    server = serve(lambda request: request.reply(403))
    server.once("GET", lambda request: request.reply(503))
    (work / "inputs").write_text(f"f\t{server.url}/object?signature={SECRET}\n")
    web = connect("null:", inputs="inputs")
    with fails("EACCES", f"^{server.url}/object: HTTP 403"):
        web.stat("f")
    assert server.seen[0][1] == f"/object?signature={SECRET}"
    assert "retrying" in web.log() and SECRET not in web.log()


@pytest.mark.parametrize("scheme", ["https", "davs"])
def test_an_unknown_certificate_is_refused(scheme):
    site = Nginx(scheme)
    with fails("EACCES", "certificate.*--ca-file"):
        Driver(site.url)
    with fails("ENOENT", "cannot read the CA file"):
        Driver(site.url, ca_file="nothing")


def test_a_certificate_for_another_host_is_refused(serve, work):
    certificate = make_certificate(work, "127.0.0.2")
    server = serve(lambda request: request.reply(200), certificate=certificate)
    with fails("EACCES", "does not match|no alternative"):
        Driver(server.url, ca_file=certificate)


def test_a_redirect_cannot_drop_tls(serve, connect, work):
    certificate = make_certificate(work)
    plain = serve(lambda request: request.file(b"x"))
    server = serve(lambda request: request.reply(200), certificate=certificate)
    web = connect(server.url, ca_file=certificate)
    server.script = lambda request: request.reply(302, Location=f"{plain.url}/f?key={SECRET}")
    with fails("EPROTO", "/f, without TLS"):
        web.stat("f")
    assert not plain.seen
