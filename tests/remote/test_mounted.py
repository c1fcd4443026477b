"""Remote origins and manifests as a job sees them, on a real mount."""

import errno
import hashlib
import os
import stat
import threading
import zipfile

import pytest

from harness import random_bytes, stagefs
from harness.driver import fails
from harness.servers import Nginx, S3_KEY, S3_SECRET, on, s3_environment

DATA = random_bytes(3_000_000)
SUM = hashlib.sha256(DATA).hexdigest()

writable = on("dav", "rclone", "s3")


@pytest.fixture
def staged(mount, site):
    return mount(origin=site.url, flush_delay="1h", **site.options)


@on("https", "davs", "rclone", "s3")
def test_a_job_lists_and_reads(site, staged):
    site.write("in/a b+%#&é", DATA)
    site.write("in/.hidden", b"dot")
    staged.exec("ls -lR")
    assert "a b+%#&é" in os.listdir(staged / "in")
    assert (staged / "in/a b+%#&é").read_bytes() == DATA
    assert (staged / "in/.hidden").read_bytes() == b"dot"
    assert not (staged / "in/nothing").exists()


@on("http", "dav", "s3")
def test_a_directory_can_be_zipped(site, staged):
    site.write("d/sub/f", b"text")
    with zipfile.ZipFile("all.zip", "w") as archive:
        for path in "", "d", "d/sub", "d/sub/f":
            archive.write(staged / path, path or "top")
        assert archive.read("d/sub/f") == b"text"


@writable
def test_equal_bytes_are_no_conflict(site, staged):
    staged.sh("printf same >f")
    site.write("f", b"same")
    staged.sync()
    assert site.files() == {"f"}


@pytest.mark.once
@on("http", "dav", "s3")
def test_a_directory_of_2500_objects(site, mount):
    site.write_many("many", 2500)
    staged = mount(origin=site.url, **site.options)
    assert sorted(map(int, os.listdir(staged / "many"))) == list(range(2500))


@pytest.mark.once
def test_a_web_server_takes_writes_only_under_local(mount):
    site = Nginx(settings="")
    site.write("d/f", b"data")
    staged = mount(origin=site.url, rules="*.tmp local\n")
    assert (staged / "d/f").read_bytes() == b"data"
    for change in (lambda: (staged / "new").touch(), lambda: open(staged / "d/f", "a"),
                   (staged / "e").mkdir, (staged / "d/f").unlink,
                   lambda: (staged / "d/f").chmod(0o600),
                   lambda: (staged / "d/f").rename(staged / "d/f.tmp")):
        with fails("EROFS"):
            change()
    assert staged.sh("echo mine >d/a.tmp; cat d/a.tmp").stdout == "mine\n"
    with fails("EROFS"):
        (staged / "d/a.tmp").rename(staged / "d/kept")
    staged.umount()
    assert {request[1] for request in site.requests()} <= {"GET", "HEAD"}


@writable
def test_a_job_writes_moves_and_removes(site, staged):
    site.write("old/unfetched", DATA)
    site.write("junk/f", b"x")
    staged.exec("mkdir -p out/deep; echo one >out/deep/f; echo dot >out/.dot; : >out/empty")
    staged.exec("echo two >>out/deep/f; mv out/empty out/void; mv old new; rm -r junk")
    assert staged.sent()["bytes_read"] < 100
    assert site.files() == {"out/deep/f", "out/.dot", "out/void", "new/unfetched"}
    assert site.read("out/deep/f") == b"one\ntwo\n"
    assert (staged / "new/unfetched").read_bytes() == DATA
    staged.exec("echo more >>new/unfetched; ls -a out; grep dot out/.dot")
    assert site.read("new/unfetched") == DATA + b"more\n"
    assert sorted(os.listdir(staged.remount())) == ["new", "out"]


@pytest.mark.once
@writable
def test_a_conflict_keeps_both(site, staged):
    site.write("f", b"first")
    (staged / "f").write_bytes(b"ours")
    site.write("f", b"theirs")
    assert "conflict" in staged.sync(status=1).stderr
    assert site.read("f") == b"theirs"
    assert [site.read(name) for name in site.files() - {"f"}] == [b"ours"]


@pytest.mark.once
@on("s3")
def test_s3_keeps_modes_mtimes_and_symlinks(site, staged):
    staged.exec("mkdir -m 700 d; echo x >d/f; ln -s d/f link; chmod 751 d/f")
    staged.exec("touch -d @1234567890.5 d/f; chmod 710 d")
    staged.remount()
    shown = staged.sh("find . -type l; cat link; stat -c %a d d/f; stat -c %.1Y d/f").stdout
    assert shown.split() == ["./link", "x", "710", "751", "1234567890.5"]


@pytest.mark.once
@writable
def test_what_an_origin_cannot_hold_is_refused_at_the_call(site, staged):
    (staged / "f").write_text("x")
    calls = [lambda: os.link(staged / "f", staged / "hard"),
             lambda: os.mknod(staged / "device", stat.S_IFCHR, os.makedev(1, 3))]
    if site.kind != "s3":
        calls.append(lambda: os.symlink("f", staged / "soft"))
    for call in calls:
        with pytest.raises(OSError) as caught:
            call()
        assert caught.value.errno in (errno.EPERM, errno.EOPNOTSUPP)
    os.mkfifo(staged / "fifo")
    staged.sync()
    assert stat.S_ISFIFO(os.stat(staged / "fifo").st_mode)
    assert site.files() == {"f"}


@pytest.mark.once
@on("dav")
def test_a_mode_that_webdav_drops_is_reported(site, staged):
    staged.exec("echo 'echo ran' >f; chmod 700 f")
    assert staged.exec("./f").stdout == "ran\n"
    assert "mode" in staged.log()


@pytest.mark.once
@on("dav")
def test_a_log_rule_is_refused_where_nothing_appends(site, work):
    (work / "m").mkdir()
    assert "append" in stagefs("mount", "--profile=swift", site.url, work / "m", status=1).stderr


@pytest.mark.once
def test_run_and_a_background_mount_work_over_tls(work):
    site = Nginx("davs")
    (work / "m").mkdir()
    words = "--ca-file", os.path.relpath(site.options["ca_file"]), site.url, work / "m"
    stagefs("run", *words, "--", "sh", "-c", "echo one >m/f")
    stagefs("mount", *words)
    (work / "m/g").write_bytes((work / "m/f").read_bytes())
    stagefs("umount", work / "m")
    assert site.read("g") == b"one\n"


@pytest.mark.once
@on("s3")
def test_a_file_larger_than_the_cache_is_read_and_a_large_one_written(site, mount):
    site.write("in", DATA * 20)
    staged = mount(origin=site.url, cache_size="40M", **site.options)
    assert staged.exec("sha256sum <in; head -c 20000000 in >out").stdout.split()[0] \
        == hashlib.sha256(DATA * 20).hexdigest()
    assert site.read("out") == (DATA * 7)[:20_000_000]


@pytest.mark.once
@writable
def test_an_open_file_larger_than_the_cache_spills(site, mount):
    data = DATA * 9
    staged = mount(origin=site.url, cache_size="8M", flush_delay="1h", io="daemon", **site.options)
    with open(staged / "out", "w+b", buffering=0) as file:
        file.write(data)
        assert [name.startswith(".stagefs") for name in site.files()][:1] == [True]
        assert "out" not in site.files()
        assert os.pread(file.fileno(), 1000, 5) == data[5:1005]
    staged.sync()
    assert site.files() == {"out"} and site.read("out") == data


@pytest.mark.once
def test_a_checked_input_that_exceeds_the_cache_is_fetched_once(mount, serve, work):
    data = DATA * 8
    server = serve(lambda request: request.file(data))
    (work / "inputs").write_text(f"f,{server.url}/f,{hashlib.sha256(data).hexdigest()}\n")
    staged = mount(inputs=work / "inputs", cache_size="8M")
    assert (staged / "f").read_bytes() == data
    assert staged.sent()["bytes_read"] < 2 * len(data)


@pytest.mark.once
def test_recover_flushes_to_the_mounts_own_s3_server(mount, serve, bucket):
    staged = mount(origin=bucket.url, flush_delay="1h", **bucket.options)
    (staged / "f").write_text("data")
    staged.kill()
    other = serve(lambda request: request.reply(403))
    stagefs("recover", "--state", staged.state, env=s3_environment(other.port))
    assert bucket.read("f") == b"data" and not other.seen


@pytest.mark.concurrent
def test_ranges_are_fetched_in_parallel(mount, serve):
    data, busy, overlapped = DATA * 12, threading.Lock(), threading.Event()

    def script(request):
        if not busy.acquire(blocking=False):
            overlapped.set()
        elif request.headers.get("Range", "bytes=0-").startswith("bytes=0-"):
            busy.release()
        else:
            overlapped.wait(1)
            busy.release()
        request.file(data)

    assert (mount(origin=serve(script).url) / "f").read_bytes() == data
    assert overlapped.is_set()


def test_a_server_that_ignores_ranges_sends_the_file_once(mount, serve):
    data = DATA * 4
    staged = mount(origin=serve(lambda request: request.file(data, ranges=False)).url)
    with open(staged / "f", "rb") as file:
        for offset in 9_000_000, 5, 4_000_000:
            assert os.pread(file.fileno(), 1000, offset) == data[offset:offset + 1000]
        assert file.read() == data
    assert staged.sent()["bytes_read"] == len(data)


def test_one_handle_never_mixes_versions(mount, serve):
    old, new = DATA * 12, DATA[::-1] * 12
    server = serve(lambda request: request.file(old))
    staged = mount(origin=server.url, ttl="0s")
    with open(staged / "f", "rb", buffering=0) as file:
        assert file.read(100) == old[:100]
        server.script = lambda request: request.file(new)
        with fails("ESTALE"):
            os.pread(file.fileno(), 100, len(old) - 100)
    assert (staged / "f").read_bytes() == new


@pytest.mark.parametrize("location", ["directory", "itself", "null:"])
def test_inputs_appear_and_are_fetched_on_first_read(mount, serve, work, origin, location):
    server = serve(lambda request: request.file(DATA))
    (origin / "reference").write_text("local")
    (work / "inputs").write_text(f"in/web,{server.url}/f,{len(DATA)},{SUM}\n"
                                 f"in/deep/file,{origin}/reference\n")
    staged = mount(origin=location if location == "null:" else origin, inputs=work / "inputs",
                   at=origin if location == "itself" else None, ttl="0s")
    assert staged.sh("ls in; stat -c %s in/web").stdout.split() == ["deep", "web", str(len(DATA))]
    assert not server.seen
    assert (staged / "in/web").read_bytes() == (staged / "in/web").read_bytes() == DATA
    assert len(server.seen) == 1
    for change in ((staged / "in/web").unlink, lambda: open(staged / "in/web", "w"),
                   lambda: (staged / "in").rename(staged / "moved")):
        with pytest.raises(OSError):
            change()
    staged.exec("mkdir in/deep/out; cat in/deep/file >in/deep/out/result")
    assert (staged / "in/deep/out/result").read_text() == "local"
    staged.umount()
    assert {path.name for path in origin.rglob("*") if path.is_file()} \
        == {"reference"} | (set() if location == "null:" else {"result"})


def test_a_job_never_gets_bytes_that_fail_the_checksum(mount, serve, work):
    server = serve(lambda request: request.file(DATA[:-1] + b"?"))
    (work / "inputs").write_text(f"f,{server.url}/f,{len(DATA)},{SUM}\n")
    staged = mount(inputs=work / "inputs")
    for _ in range(2):
        assert staged.sh("head -c 10 f", status=1).stdout == ""
    assert "SHA-256" in staged.log()
    server.script = lambda request: request.file(DATA)
    assert (staged / "f").read_bytes() == DATA


@pytest.mark.once
def test_a_bad_manifest_stops_the_mount(work, origin):
    (work / "m").mkdir()
    for text, message in ("a,/f\n../b,/f\n", "line 2"), (f"a,{work}/m/a\n", "in the mount point"):
        (work / "inputs").write_text(text)
        assert message in stagefs("mount", "--inputs=inputs", origin, work / "m", status=1).stderr


@pytest.mark.once
def test_credentials_are_not_in_logs_status_or_the_state(mount, serve, bucket, work):
    token, signature = "bearer-0123456789", "signature-0123456789"
    proxy = serve(lambda request: request.forward(bucket.port))
    web = serve(lambda request: request.reply(403, str(request.headers).encode()))
    (work / "token").write_text(token)
    (work / "inputs").write_text(f"input,{web.url}/f?signature={signature}\n")
    staged = mount(origin=bucket.url, env=s3_environment(proxy.port), log_level="debug",
                   inputs=work / "inputs", token_file=work / "token")
    proxy.once("PUT", lambda request: request.reply(
        403, f"<Error><Code>Denied</Code><Key>{request.headers}</Key></Error>".encode()), 100)
    shown = staged.exec("cat input || echo x >f", status=75).stderr
    assert "Denied" in shown and web.seen[0][2]["Authorization"] == f"Bearer {token}"
    shown += staged.log() + str(staged.status()) + staged.stagefs("pending", staged.point).stdout
    stored = b"".join(path.read_bytes() for path in staged.state.rglob("*") if path.is_file())
    for secret in token, signature, S3_KEY, S3_SECRET:
        assert secret not in shown and secret.encode() not in stored
