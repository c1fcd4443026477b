"""--input-cache on servers and manifests, whose versions say less than a directory's."""

import email.utils
import errno
import hashlib
import time

import pytest

from harness import fails_with, random_bytes
from harness.servers import NGINX_DAV, Nginx, on

pytestmark = pytest.mark.once

DATA, OTHER = random_bytes(300_000), random_bytes(300_000, 1)
SUM = hashlib.sha256(DATA).hexdigest()


@pytest.fixture
def job(mount, work):
    return lambda origin, **options: mount(origin=origin, input_cache=work / "inputs", ttl="1h",
                                           **options)


@pytest.fixture
def manifest(job, work):
    def new(*columns):
        path = work / f"manifest{len(list(work.glob('manifest*')))}"
        path.write_text("\t".join(["f", *map(str, columns)]) + "\n")
        return job("null:", inputs=path)

    return new


def fetched(fs, expected):
    assert (fs / "f").read_bytes() == expected
    return fs.sent()["bytes_read"]


@on("http", "dav", "s3")
def test_a_second_job_fetches_only_what_changed(job, site):
    site.write("f", DATA)
    assert fetched(job(site.url, **site.options), DATA) >= len(DATA)
    assert fetched(job(site.url, **site.options), DATA) <= 1
    site.write("f", OTHER)
    assert fetched(job(site.url, **site.options), OTHER) >= len(DATA)


@pytest.mark.parametrize("headers", [
    {"ETag": None},
    {"ETag": '"same"', "Last_Modified": email.utils.formatdate(time.time() + 86400)},
    {"ETag": f'"1-{len(DATA):x}"', "Last_Modified": email.utils.formatdate(1)},
    {"ETag": f'"0-{len(DATA):x}"', "Last_Modified": email.utils.formatdate(0)},
], ids=["no validator", "too new", "a build's time", "time 0"])
def test_a_version_that_cannot_be_trusted_is_fetched_again(job, serve, headers):
    server = serve(lambda request: request.file(data, **headers) if request.path == "/f"
                   else request.reply(404 if request.path != "/" else 200))
    for data in DATA, OTHER:
        assert fetched(job(server.url), data) >= len(DATA)


@pytest.mark.parametrize("scheme", ["http", "dav"])
def test_a_new_etag_counts_even_if_only_a_get_tells_it(job, serve, scheme):
    date = email.utils.formatdate(1_600_000_000, usegmt=True)

    def script(request):
        if request.command != "PROPFIND" and request.path != "/f":
            return request.reply(200)
        if request.command != "PROPFIND":
            return request.file(data, Last_Modified=date)
        found = (f"<getcontentlength>{len(data)}</getcontentlength><getlastmodified>{date}"
                 "</getlastmodified>" if request.path == "/f"
                 else "<resourcetype><collection/></resourcetype>")
        request.reply(207 if request.path in ("/", "/f") else 404,
                      f'<multistatus xmlns="DAV:"><response><href>{request.path}</href><propstat>'
                      f"<prop>{found}</prop><status>HTTP/1.1 200 OK</status></propstat></response>"
                      "</multistatus>".encode())

    url = serve(script).url.replace("http", scheme)
    for data in DATA, OTHER:
        assert fetched(job(url), data) >= len(DATA)


def test_a_file_that_is_listed_but_now_refused_is_not_served(job):
    site = Nginx("dav", NGINX_DAV + "if (-f $document_root/closed) { set $no $request_method; }"
                                    "if ($no = GET) { return 403; }")
    site.write("f", DATA)
    fetched(job(site.url), DATA)
    (site.root.parent / "closed").touch()
    with fails_with(errno.EACCES):
        (job(site.url) / "f").read_bytes()


def test_an_md5_stands_for_a_file_only_with_its_url(manifest, serve):
    server, md5 = serve(lambda request: request.file(data)), hashlib.md5(DATA).hexdigest()
    data = OTHER
    for _ in range(2):
        with fails_with(errno.EIO):
            (manifest(server.url + "/f", len(DATA), md5) / "f").read_bytes()
    data = DATA
    assert [fetched(manifest(server.url + name, len(DATA), md5), DATA)
            for name in ("/f", "/f", "/mirror")] == [len(DATA), 0, len(DATA)]


def test_a_checksummed_input_is_kept_only_once_verified(manifest, serve):
    server = serve(lambda request: request.file(data))
    data = OTHER
    for _ in range(2):
        with fails_with(errno.EIO):
            (manifest(server.url + "/f", len(DATA), SUM) / "f").read_bytes()
    data = DATA
    assert fetched(manifest(server.url + "/f", len(DATA), SUM), DATA) == len(DATA)
    server.seen.clear()
    fetched(manifest(server.url + "/mirror", len(DATA), SUM), DATA)
    assert server.seen == []


def test_inputs_with_one_name_and_one_etag_are_told_apart(manifest, serve, work):
    server = serve(lambda request: request.file(DATA if "/a" in request.path else OTHER,
                                                ETag='"1"'))
    assert fetched(manifest(server.url + "/a?token=secret"), DATA) >= len(DATA)
    assert fetched(manifest(server.url + "/b"), OTHER) >= len(DATA)
    assert fetched(manifest(server.url + "/a?token=secret"), DATA) <= 1
    assert not any(b"secret" in path.read_bytes() for path in work.glob("inputs/*/*"))
