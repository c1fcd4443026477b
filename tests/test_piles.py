"""Many pending files on a real mount. tests/unit/test_proportion.c counts the work for each."""

import errno
import os

import pytest

from harness import OTHER_USER, USER, contents, wait_until
from harness.mount import make_directory

FILES = 200
WRITE_FILES = f"for i in $(seq {FILES}); do echo x >$i; done"

pytestmark = pytest.mark.once


def test_a_full_quota_is_logged_once_and_each_file_is_listed(mount, meter, origin):
    (origin / "d").mkdir()
    m = mount(origin=meter, flush_delay="1h")
    m.sh(WRITE_FILES, cwd="d")
    with meter.refuse("create mkdir", "d/*", errno.EDQUOT):
        m.sync(status=1)
        assert m.status()["counts"]["failed"] == FILES
        wait_until(lambda: "cannot flush more changes in d: Disk quota exceeded" in m.log(), "it")
    m.sync()
    assert len(contents(origin / "d")) == FILES
    m.umount()
    assert m.log().count("cannot flush") == 8


def test_one_users_refusal_holds_up_no_other(mount, meter, origin):
    make_directory(origin / "d").chmod(0o777)
    m = mount(origin=meter, allow_other=True, flush_delay="0s", state=None)
    with meter.refuse("link rename", "d/[0-9]*", errno.EDQUOT):
        m.sh(WRITE_FILES, cwd="d", user=USER)
        wait_until(lambda: m.status()["counts"]["failed"] == FILES, "the refusal")
        m.sh("for i in $(seq 20); do echo larger >other$i; done", cwd="d", user=OTHER_USER)
        wait_until(lambda: len(list((origin / "d").glob("other*"))) == 20, "the other's files")
        assert "other" not in m.log()


def test_a_task_sees_a_change_to_a_file_that_was_pending_when_another_began(mount, origin):
    m = mount(flush_delay="1h", ttl="1h")
    m.sh("echo one >f; stat f")
    m.exec("true")
    m.sync()
    (origin / "f").chmod(0o600)
    assert m.exec("stat -c %a f").stdout == "600\n"


def test_no_flush_follows_a_symlink_deep_in_the_origin(mount, origin, work):
    (origin / "a/b/c/d/e").mkdir(parents=True)
    m = mount(flush_delay="1h", ttl="1h")
    m.sh("echo x >a/b/c/d/e/f")
    (origin / "a/b").rename(origin / "moved")
    (origin / "a/b").symlink_to("../moved")
    assert os.listdir(origin / "a/b/c/d/e") == []
    m.sync(status=None)
    assert [path.read_text() for path in origin.glob("a/b.conflict-*/c/d/e/f")] == ["x\n"]
    assert os.listdir(origin / "moved/c/d/e") == []


@pytest.mark.slow
@pytest.mark.unsanitized
@pytest.mark.timeout(3600)
def test_a_million_files_in_one_directory_are_flushed(mount, origin):
    """All are pending at once. Every hundredth has bytes, which keeps the memory small."""
    count = 1_000_000
    m = mount(flush_delay="1h", cache_size="4G")
    (m / "d").mkdir()
    for number in range(count):
        (m / f"d/{number}").write_text("" if number % 100 else str(number))
    assert m.status()["pending"]["entries"] > count
    m.sync()
    assert m.status()["pending"]["entries"] == 0
    assert sorted(map(int, os.listdir(origin / "d"))) == list(range(count))
    assert all((origin / f"d/{number}").read_text() == str(number)
               for number in range(0, count, 100))
