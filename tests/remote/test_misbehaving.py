"""A server that misbehaves yields the right bytes or a clear error, in bounded memory."""

import time
from email.utils import formatdate
from stat import S_IFDIR, S_IFMT

import pytest

from harness import random_bytes
from harness.driver import Driver, fails
from harness.servers import Nginx

pytestmark = pytest.mark.once

DATA = random_bytes(300_000)
NO_RETRIES = {"STAGEFS_HTTP_RETRIES": "0"}
COLLECTION = (b"<response><href>/</href><propstat><prop><resourcetype><collection/></resourcetype>"
              b"</prop></propstat></response>")


def multistatus(*responses):
    return b'<multistatus xmlns="DAV:">' + COLLECTION + b"".join(responses) + b"</multistatus>"


def page(*keys, token=None):
    more = f"<IsTruncated>true</IsTruncated><NextContinuationToken>{token}</NextContinuationToken>"
    items = "".join(f"<Contents><Key>{key}</Key><Size>0</Size></Contents>" for key in keys)
    return f"<ListBucketResult>{items}{more if token else ''}</ListBucketResult>".encode()


@pytest.fixture
def server(serve):
    return serve(lambda request: request.file(DATA))


@pytest.fixture
def web(server, connect):
    return connect(server.url)


@pytest.fixture(params=["dav", "s3"])
def lister(request, serve, connect):
    """A server, its status for a listing, the start of one, and an origin on it."""
    if request.param == "dav":
        server = serve(lambda each: each.reply(207, multistatus()))
        origin = connect(server.url.replace("http", "dav"), env=NO_RETRIES)
        return server, 207, b"<multistatus>" + COLLECTION, origin
    server = serve(lambda each: each.reply(200, page()))
    origin = connect("s3://b", env={"AWS_ENDPOINT_URL": server.url, **NO_RETRIES})
    return server, 200, b"<ListBucketResult>", origin


def test_range_ignored(server, web):
    server.script = lambda request: request.file(DATA, ranges=False)
    assert web.stat("f")["whole"]
    for offset, size in (0, 10), (123_456, 1000), (299_999, 1), (0, len(DATA)):
        assert web.read("f", offset, size) == DATA[offset:offset + size]


def test_ranges_shorter_than_asked(server, web):
    server.script = lambda request: request.file(DATA, most=70_000)
    assert web.read("f", 5) == DATA[5:]


@pytest.mark.parametrize("extent", ["bytes 500-599/300000", "bytes 0-9/300000", "bytes 100-", None,
                                    "bytes 199-100/300000", "bytes 100-109/300000"])
def test_another_range_than_asked(server, web, extent):
    version = web.stat("f")
    server.script = lambda request: request.file(DATA, Content_Range=extent)
    with fails("EPROTO", "[Rr]ange"):
        web.read("f", 100, 100, version)


def test_a_cut_body_resumes_for_as_long_as_it_advances(server, connect):
    web = connect(server.url, env={"STAGEFS_HTTP_RETRIES": "1"})
    version = web.stat("f")
    server.once("GET", lambda request: request.file(DATA, cut=50_000), times=3)
    assert web.read("f", version=version) == DATA
    assert server.seen[-1][2]["Range"] == "bytes=150000-299999"


def test_a_cut_body_without_a_length_is_no_short_file(server, web):
    version = web.stat("f")
    server.script = lambda request: request.file(DATA, ranges=False, cut=999, Content_Length=None)
    with fails("EIO", "ends before the file does"):
        web.read("f", version=version)
    with fails("ENODATA", "does not tell the file's size"):
        web.stat("f")


@pytest.mark.parametrize("validator", ["ETag", "Last_Modified"])
def test_object_changed_in_mid_read(server, web, validator):
    def version(data, seconds):
        dated = {"ETag": None, "Last_Modified": formatdate(seconds, usegmt=True)}
        return lambda request, **more: request.file(
            data, **more, **(dated if validator == "Last_Modified" else {}))

    server.script = old = version(DATA, 1000)
    st = web.stat("f")
    server.once("GET", lambda request: old(request, cut=50_000))
    server.script = version(DATA[::-1], 2000)
    with fails("ESTALE", "changed on the server"):
        web.read("f", version=st)
    assert web.read("f") == DATA[::-1]


@pytest.mark.parametrize("length", [None, 12, len(DATA)])
def test_an_error_page_with_status_200_is_not_data(server, web, length):
    version = web.stat("f")
    body = b"<html>sorry!".ljust(length or 12)
    server.script = lambda request: request.reply(200, body, Content_Length=length)
    with fails("ESTALE"):
        web.read("f", 0, 10, version)


def test_busy_servers_and_dropped_connections_are_retried(server, web):
    for status in 429, 503:
        server.once("GET", lambda request, status=status: request.reply(status))
    server.once("GET", lambda request: request.drop())
    assert web.read("f") == DATA
    assert not server.faults


@pytest.mark.parametrize("after", ["1", formatdate(5001, usegmt=True)])
def test_retry_after_is_honoured(server, web, after):
    server.once("GET", lambda request: request.reply(503, Retry_After=after,
                                                     Date=formatdate(5000, usegmt=True)))
    began = time.monotonic()
    assert web.stat("f")["size"] == len(DATA)
    assert time.monotonic() - began >= 1


def test_a_pause_of_days_is_reported_instead(server, web):
    server.script = lambda request: request.reply(429, Retry_After=999_999)
    with fails("EAGAIN", "HTTP 429; the server asks for a pause"):
        web.stat("f")


def test_retries_end_and_refusals_get_none(server, connect):
    web = connect(server.url, env={"STAGEFS_HTTP_RETRIES": "1"})
    for status, error, tries in (500, "EIO", 2), (403, "EACCES", 1):
        server.script = lambda request: request.reply(status)
        with fails(error, f"HTTP {status}"):
            web.stat(str(status))
        assert server.count(f"GET /{status}") == tries


@pytest.mark.parametrize("in_body", [False, True])
def test_a_stall_times_out(server, connect, in_body):
    web = connect(server.url, env={"STAGEFS_HTTP_TIMEOUT": "2s", **NO_RETRIES})
    version = web.stat("f")
    server.script = lambda request: (in_body and request.file(DATA, cut=10), request.stall())
    with fails("ETIMEDOUT", "silent for 2"):
        web.read("f", version=version)


def test_a_dead_server_is_not_a_missing_file(connect):
    site = Nginx()
    web = connect(site.url, env=NO_RETRIES)
    site.process.kill()
    site.process.wait()
    with fails("ECONNREFUSED"):
        web.stat("f")
    with fails("ECONNREFUSED", f"cannot read {site.url}: .*connect"):
        Driver(site.url, env=NO_RETRIES)


def test_endless_headers_errors_and_redirects(server, web):
    server.script = lambda request: [request.wfile.write(line) for line in
                                     [b"HTTP/1.1 200 OK\r\n"] + [b"A: b\r\n" * 1000] * 1000]
    with pytest.raises(OSError, match="headers"):
        web.stat("f")
    server.script = lambda request: request.endless(403, b"", bytes(65536))
    with fails("EACCES", "HTTP 403"):
        web.stat("f")
    server.script = lambda request: request.reply(302, Location="/again")
    with fails("EPROTO", "redirects more than"):
        web.stat("f")


def test_a_redirect_cannot_reach_a_local_file(server, web, work):
    (work / "local").write_text("private")
    server.script = lambda request: request.reply(302, Location=f"file://{work}/local")
    with fails("EPROTO", "not HTTP"):
        web.stat("f")


@pytest.mark.unsanitized
def test_endless_xml_takes_bounded_memory(lister):
    server, status, start, origin = lister
    server.script = lambda request: request.endless(status, start, b"<a>x</a>" * 8192)
    with fails("EMSGSIZE", "longer than"):
        origin.list()
    assert origin.peak_memory() < 200 << 20


BAD_XML = {
    "nested too deeply": b"<a>" * 100_000,
    "too long": b"<a>" + b"x" * 100_000,
    "out of memory": b"".join(b"<a%d/>" % number for number in range(300_000)),
    "no element found": b"",
    "not well-formed": b"<a &>",
}


def test_bad_xml_is_an_error_and_never_an_empty_directory(lister):
    server, status, start, origin = lister
    for message, rest in BAD_XML.items():
        server.script = lambda request: request.reply(status, start + rest)
        with fails("EPROTO", message):
            origin.list()
    for body in (b'<!DOCTYPE a [<!ENTITY b "c">]><a>&b;</a>', b"<html>Please log in</html>", b"",
                 b"<Error><Code>InternalError</Code></Error>"):
        server.script = lambda request: request.reply(status, body)
        with fails("EPROTO", "server's"):
            origin.list()


def test_webdav_names_cannot_leave_their_directory(serve, connect):
    links = [b"/good", b"http://server.invalid/also%20good", b"/..", b"/%2E%2E/", b"/a%2Fb",
             b"/a/b", b"/nul%00", b"/" + b"n" * 256, b"/good"]
    body = multistatus(*(b"<response><href>%s</href></response>" % link for link in links))
    server = serve(lambda request: request.reply(207, body))
    assert set(connect(server.url.replace("http", "dav")).list()) == {"good", "also good"}


def test_s3_names_cannot_leave_their_directory_and_pages_end(serve, connect):
    server = serve(lambda request: request.reply(200, page("good", "../", "/", "a/b", "good/")))
    origin = connect("s3://b", env={"AWS_ENDPOINT_URL": server.url})
    assert set(origin.list()) == {"good"}
    with fails("EPROTO", "not asked for"):
        origin.list("elsewhere")
    server.script = lambda request: request.reply(200, page("a", token="same"))
    with fails("EPROTO", "repeats a page"):
        origin.list()


def test_files_open_by_name_where_the_server_cannot_list(connect):
    site = Nginx(settings="")
    site.write("d/f", b"data")
    web = connect(site.url)
    with fails("EOPNOTSUPP"):
        web.list("d")
    assert S_IFMT(web.stat("d")["mode"]) == S_IFDIR and web.read("d/f") == b"data"
    with fails("EOPNOTSUPP", "has no WebDAV"):
        Driver(site.url.replace("http", "dav"))


def test_connections_are_reused(connect):
    site = Nginx()
    site.write("f", DATA)
    web = connect(site.url)
    for offset in range(20):
        assert web.read("f", offset, 100) == DATA[offset:offset + 100]
    assert len({request[0] for request in site.requests() if request[1] == "GET"}) == 1


def test_a_webdav_move_whose_answer_is_lost_is_not_called_undone(serve, connect):
    site = Nginx("dav")
    proxy = serve(lambda request: request.forward(site.port))
    origin = connect(site.url.replace(str(site.port), str(proxy.port)))
    proxy.once("MOVE", lambda request: (request.ask(site.port), request.drop()))
    with fails("EIO", "may have worked"):
        origin.put("f", b"data")
    assert site.files() == {"f"}


def test_a_webdav_upload_that_the_server_shortens_is_not_published(serve, connect):
    site = Nginx("dav")
    proxy = serve(lambda request: request.forward(site.port))
    origin = connect(site.url.replace(str(site.port), str(proxy.port)))
    proxy.once("PUT", lambda request: (site.write(".stagefs-test", b"da"), request.reply(201)))
    with fails("EIO", "did not keep all"):
        origin.put("f", b"data")
    proxy.once("PUT", lambda request: request.reply(507))
    with fails("ENOSPC", "HTTP 507"):
        origin.put("f", b"data")
    assert site.files() == set()
