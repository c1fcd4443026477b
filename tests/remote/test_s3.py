"""What is particular to S3, against MinIO behind a proxy that injects faults."""

import base64
import hashlib
import os
import time
import urllib.parse
from stat import S_IFDIR, S_IFLNK, S_IFREG
from threading import Barrier

import pytest

from harness import need, random_bytes, spawn
from harness.driver import Driver, fails
from harness.servers import S3_KEY, S3_SECRET, listen, s3_environment

pytestmark = pytest.mark.once

COMPLETE = r"POST .*\?uploadId"


def error(status, code):
    return lambda request: request.reply(status, f"<Error><Code>{code}</Code></Error>".encode())


@pytest.fixture(scope="module")
def large():
    """Three parts."""
    return random_bytes(1_000_003) * 34


@pytest.fixture
def proxy(serve, bucket):
    return serve(lambda request: request.forward(bucket.port))


@pytest.fixture
def s3(proxy, bucket, connect):
    return connect(bucket.url, env=s3_environment(proxy.port))


@pytest.mark.concurrent
def test_a_large_file_goes_up_in_parallel_parts(bucket, proxy, s3, large):
    together = Barrier(3, timeout=60)
    proxy.once("partNumber", lambda request: (together.wait(), request.forward(bucket.port)), 3)
    st = s3.put("f", large, mode=S_IFREG | 0o700)
    assert proxy.count("partNumber") == 3 and not together.broken
    assert st == s3.stat("f") and bucket.read("f") == large
    assert s3.rename("f", "g") == st
    assert s3.read("g", 20_000_000, 100, st) == large[20_000_000:20_000_100]


def test_a_failed_upload_is_aborted(bucket, proxy, s3, large):
    proxy.once("partNumber=2", error(403, "AccessDenied"))
    with fails("EACCES", "HTTP 403: AccessDenied"):
        s3.put("f", large)
    assert bucket.unfinished_uploads("f") == [] and bucket.files() == set()


def test_an_error_under_status_200_is_retried(bucket, proxy, s3, large):
    proxy.once("partNumber=1", error(503, "SlowDown"))
    proxy.once(COMPLETE, error(200, "InternalError"))
    s3.put("f", large)
    assert bucket.read("f") == large and not proxy.faults


@pytest.mark.parametrize("body", [b"<Error><Code>InternalError</Code></Error>", b"  ", b"<html/>"])
def test_a_copy_that_failed_under_status_200_deletes_nothing(bucket, proxy, connect, body):
    s3 = connect(bucket.url, env={**s3_environment(proxy.port), "STAGEFS_HTTP_RETRIES": "0"})
    bucket.write("f", b"precious")
    proxy.once("PUT .*/g", lambda request: request.reply(200, body))
    with pytest.raises(OSError, match="InternalError|server's"):
        s3.rename("f", "g")
    assert bucket.files() == {"f"}


def test_parts_that_a_killed_daemon_left_are_removed(bucket, s3):
    for name in "f", "f2":
        bucket.request("POST", bucket.key(name) + "?uploads=")
    s3.call("abandon", "f")
    assert [len(bucket.unfinished_uploads(name)) for name in ("f", "f2")] == [0, 1]


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("parts", [False, True])
def test_a_write_between_the_check_and_the_put_wins(bucket, proxy, s3, large, exists, parts):
    seen = s3.put("f", b"first") if exists else None
    proxy.once(COMPLETE if parts else "PUT",
               lambda request: (bucket.write("f", b"theirs"), request.forward(bucket.port)))
    with fails("ESTALE"):
        s3.put("f", large if parts else b"ours", replaces=seen)
    assert bucket.read("f") == b"theirs" and bucket.unfinished_uploads("f") == []


def test_a_server_without_conditional_writes(bucket, proxy, s3):
    proxy.script = lambda request: (error(501, "NotImplemented")(request)
                                    if "If-None-Match" in request.headers
                                    else request.forward(bucket.port))
    s3.put("f", b"one")
    s3.put("g", b"two")
    with fails("ESTALE"):
        s3.put("f", b"three")
    assert proxy.count("PUT") == 3 and bucket.read("f") == b"one"


def test_every_upload_carries_its_checksum(bucket, proxy, s3, large):
    checked = []

    def check(request):
        if request.command == "PUT":
            checked.append(base64.b64decode(request.headers["Content-MD5"])
                           == hashlib.md5(request.body).digest())
        request.forward(bucket.port)

    proxy.script = check
    s3.mkdir("d")
    s3.put("link", mode=S_IFLNK, target="f")
    for name, data in ("empty", b""), ("small", b"data"), ("large", large):
        s3.put(name, data)
    assert checked == [True] * 7


def test_bytes_that_were_damaged_on_the_way_are_sent_again(bucket, proxy, s3):
    def damage(request):
        request.body = request.body.upper()
        request.forward(bucket.port)

    proxy.once("PUT", damage)
    s3.put("f", b"data")
    assert bucket.read("f") == b"data" and "BadDigest" in s3.log()


@pytest.fixture
def staged(mount, proxy, bucket):
    return mount(origin=bucket.url, flush_delay="1h", rule="own/** private",
                 env=s3_environment(proxy.port))


def warm_up(staged):
    """Has it test the server's conditions."""
    staged.sh("mkdir own; seq 5 | xargs touch")
    staged.sync()


def test_new_files_cost_a_put_each_and_share_a_listing(bucket, proxy, staged):
    warm_up(staged)
    staged.sh("for i in $(seq 30); do echo $i >f$i; done")
    proxy.seen.clear()
    began = time.monotonic()
    staged.sync()
    assert proxy.count("PUT .*/f") == 30 and proxy.count("HEAD .*/f|DELETE|prefix=.*f") == 0
    assert proxy.count("GET .*delimiter") <= 1 + time.monotonic() - began
    assert len(bucket.files()) == 35 and "no conditional writes" not in staged.log()
    staged.sh("echo x >own/f")
    proxy.seen.clear()
    staged.sync("own/f")
    assert proxy.count("own.*f") == proxy.count("PUT .*own/f") == 1
    assert proxy.count("delimiter") == 0


@pytest.mark.parametrize("ignores", [False, True], ids=["honoured", "ignored"])
def test_a_new_file_destroys_and_hides_nothing(bucket, proxy, staged, ignores):
    def without_conditions(request):
        """The header is signed, so it stays, and the name is freed instead."""
        if request.command == "PUT" and "If-None-Match" in request.headers:
            path = urllib.parse.unquote(request.path).partition(bucket.prefix)[2]
            bucket.request("DELETE", bucket.key(path))
        request.forward(bucket.port)

    if ignores:
        proxy.script = without_conditions
    warm_up(staged)
    staged.sh("echo ours | tee f d")
    bucket.write("f", b"theirs")
    bucket.write("d/f", b"theirs")
    assert staged.sync(status=None).stderr.count("had not seen") == 2
    assert bucket.read("f") == b"theirs" and "d" not in bucket.files()
    assert [bucket.read(name) for name in bucket.files() if "conflict" in name] == [b"ours\n"] * 2
    assert staged.log().count("no conditional writes") == ignores
    assert not any(".stagefs" in name for name in bucket.files())


def test_a_directory_beyond_the_shared_listing_is_not_hidden(bucket, staged):
    bucket.write_many("d", 120)
    staged.sh("echo ours >d/z")
    bucket.write("d/z/f", b"theirs")
    assert "had not seen" in staged.sync(status=None).stderr
    assert "d/z" not in bucket.files()


def test_keys_that_may_not_delete_leave_no_test_object(bucket, proxy, staged):
    proxy.once("DELETE", error(403, "AccessDenied"), 100)
    warm_up(staged)
    assert bucket.files() == set("12345")


def test_a_copy_and_a_delete_are_conditional(bucket, proxy, s3):
    conditions = []

    def note(request):
        if request.command in ("PUT", "DELETE"):
            conditions.append([name for name in ("If-None-Match", "If-Match")
                               if name in request.headers])
        request.forward(bucket.port)

    bucket.write("f", b"data")
    proxy.script = note
    s3.rename("f", "g")
    assert conditions == [["If-None-Match"], ["If-Match"]]


def test_a_put_whose_answer_is_lost_is_no_conflict(bucket, proxy, s3):
    proxy.once("PUT", lambda request: (request.ask(bucket.port), request.drop()))
    with fails("EIO", "may have worked"):
        s3.put("f", b"data")
    assert bucket.read("f") == b"data"


def test_a_file_that_is_rewritten_while_it_moves_is_not_deleted(bucket, proxy, s3):
    bucket.write("f", b"old")
    proxy.once("PUT .*/g", lambda request: (answer := request.ask(bucket.port),
                                            bucket.write("f", b"newer"),
                                            request.reply(200, answer[1])))
    with fails("EAGAIN", "changed while"):
        s3.rename("f", "g")
    assert bucket.read("f") == b"newer"


@pytest.mark.concurrent
def test_an_interrupted_directory_rename_is_finished_by_the_next(bucket, proxy, s3):
    s3.mkdir("old", 0o700)
    bucket.write_many("old", 12)
    proxy.once("DELETE .*/old/5", error(403, "AccessDenied"))
    with fails("EIO", "AccessDenied.*part of the change"):
        s3.rename("old", "new", S_IFDIR)
    assert s3.rename("old", "new", S_IFDIR)["mode"] == S_IFDIR | 0o700
    assert bucket.keys() == {"new/", *(f"new/{number}" for number in range(12))}


@pytest.mark.slow
def test_a_directory_of_several_pages_is_renamed_whole(bucket, connect):
    bucket.write_many("old", 2500)
    s3 = connect(bucket.url, **bucket.options)
    s3.rename("old", "new", S_IFDIR)
    assert set(s3.list()) == {"new"} and len(s3.list("new")) == 2500


def test_other_tools_metadata_is_read_and_kept(bucket, s3):
    bucket.write("s3fs", b"x", "x-amz-meta-mode: 35309", "x-amz-meta-mtime: 1500000000")
    bucket.write("link", b"s3fs", "x-amz-meta-mode: 41471")
    bucket.write("rclone", b"x", "x-amz-meta-mode: 100640", "x-amz-meta-mtime: 12.5",
                 "x-amz-meta-sample: r17", "Content-Type: text/csv")
    assert [(st["mode"], st["mtime"]) for st in map(s3.stat, ("s3fs", "rclone"))] \
        == [(S_IFREG | 0o755, 1_500_000_000 * 10**9), (S_IFREG | 0o640, 12_500_000_000)]
    assert s3.stat("link")["mode"] == S_IFLNK | 0o777
    s3.rename("rclone", "moved")
    head = bucket.request("GET", bucket.key("moved"), options=["--include"]).decode().lower()
    assert "x-amz-meta-sample: r17" in head and "content-type: text/csv" in head


def test_a_key_that_is_too_long_is_refused(s3):
    with fails("ENAMETOOLONG", "1024 bytes"):
        s3.put("/".join(["n" * 200] * 6), b"x")


def test_a_mount_at_the_top_of_a_bucket(bucket, connect):
    s3 = connect(f"s3://{bucket.name}/", **bucket.options)
    s3.put("f", b"x")
    assert s3.name == f"s3://{bucket.name}?endpoint=http://127.0.0.1:{bucket.port}"
    assert set(s3.list()) == {"f"}


def test_the_region_that_the_server_names_is_used(bucket, proxy, connect):
    proxy.once("GET", lambda request: request.reply(301, X_Amz_Bucket_Region="eu-north-1"))
    connect(bucket.url, env=s3_environment(proxy.port)).list()
    assert "/eu-north-1/s3/" in proxy.seen[-1][2]["Authorization"]


@pytest.mark.parametrize("location, env, code, message", [
    ("s3://no-such-bucket", {}, "ENXIO", "cannot read s3://no-such-bucket.*NoSuchBucket"),
    (None, {"AWS_SECRET_ACCESS_KEY": "wrong"}, "EACCES", "SignatureDoesNotMatch; check AWS_"),
    (None, {"AWS_SECRET_ACCESS_KEY": None}, "EINVAL", "set both"),
    (None, {"AWS_REGION": "a b"}, "EINVAL", "is no region"),
    ("s3://", {}, "EINVAL", "name is malformed"),
    ("s3://b/a/../c", {}, "EINVAL", "prefix must be a path"),
])
def test_a_bad_setup_names_its_cause(bucket, location, env, code, message):
    with fails(code, message):
        Driver(location or bucket.url, env={**s3_environment(bucket.port), **env})


def test_rclones_server_has_neither_markers_nor_conditions(mount, minio, work, large):
    top = work / "served/b"
    top.mkdir(parents=True)
    _, port = listen(lambda port: spawn(
        need("rclone"), "serve", "s3", "--config=", "--log-file", work / "rclone.log",
        f"--addr=127.0.0.1:{port}", f"--auth-key={S3_KEY},{S3_SECRET}", top.parent))
    one, two = (mount(origin="s3://b/p", flush_delay="1h", ttl=0, env=s3_environment(port))
                for _ in range(2))
    one.exec("mkdir -p d/empty gone; chmod 700 d; cd d; for f in .a 1 2 3 4; do echo $f >$f; done")
    one.exec("mv d e; rmdir gone")
    assert two.sh("find . -mindepth 1 | sort; stat -c %a e").stdout.split() \
        == ["./e", *(f"./e/{name}" for name in (".a", 1, 2, 3, 4, "empty")), "700"]
    one.sh("echo one >f")
    two.exec("echo two >f")
    assert "had not seen" in one.sync(status=None).stderr and (top / "p/f").read_text() == "two\n"
    assert one.log().count("no conditional writes") == 1
    (one / "f2").write_bytes(large)
    one.sync()
    assert (top / "p/f2").read_bytes() == large
    one.exec("rm -r e f*")
    assert os.listdir(two) == []
