"""Packs on S3, WebDAV and a web server."""

import pytest

from harness import assert_same_tree, contents, populate, random_bytes, stagefs
from harness.servers import on, s3_environment

RULES = "out/** pack"

pytestmark = pytest.mark.once


@on("dav", "s3")
def test_changes_last(site, mount):
    one, other, late = (mount(origin=site.url, rules=RULES, flush_delay="1h", **site.options)
                        for _ in range(3))
    one.exec("mkdir -p out/d/e; cd out; echo a >a; echo b >b; echo c >d/c; ln -s a link")
    assert all(name.startswith("out/stagefs-") for name in site.files())
    other.exec("cd out; echo more >>a; chmod +x a; rm b; mv d z; touch -d 2001-02-03 z/c")
    assert_same_tree(late, other)

    large = random_bytes(2 << 20)
    populate(other, {"out/z/c": large})
    other.sync()
    other.exec("mv out/z out/y; mv out/a a")
    assert site.files() >= {"a", "out/y/c"}
    assert one.exec("cat a; ls out out/y").stdout == "a\nmore\nout:\nlink\ny\n\nout/y:\nc\ne\n"
    one.exec("rm -r out")
    assert site.files() == {"a"}


@on("http")
def test_a_web_server_is_read(site, mount, work):
    populate(work, {"out/d/f": "f", "out/g": "g"})
    expected = contents(work / "out")
    stagefs("pack", "--remove", work / "out")
    for pack in (work / "out").iterdir():
        site.write(f"out/{pack.name}", pack.read_bytes())
    staged = mount(origin=site.url, rules=RULES, **site.options)
    assert contents(staged / "out") == expected
    assert "Read-only" in staged.sh("rm out/g", status=1).stderr


def test_a_member_that_moves_over_an_ordinary_file_arrives_after_a_fault(mount, bucket, serve):
    proxy = serve(lambda request: request.forward(bucket.port))
    bucket.write("out/b", b"old\n")
    fs = mount(origin=bucket.url, rules=RULES, flush_delay="1h", env=s3_environment(proxy.port))
    fs.exec("echo new >out/a; touch -d 2001-02-03 out/a")
    inode = (fs / "out/a").stat().st_ino
    fs.sh("mv out/a out/b")
    proxy.once("PUT .*/out/b$", lambda request: request.reply(503, Retry_After=3600))
    fs.sync()
    assert not proxy.faults
    assert bucket.read("out/b") == b"new\n"
    assert fs.exec("ls out; stat -c %i out/b").stdout == f"b\n{inode}\n"
