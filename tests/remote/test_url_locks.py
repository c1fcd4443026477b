"""A URL has no locks, and a `through` file must not seem to have one."""

import errno
import fcntl

import pytest

from harness import fails_with, wait_until
from harness.servers import on

pytestmark = pytest.mark.once


@on("dav", "s3")
def test_a_lock_under_through_is_refused_and_others_hold_in_the_mount(mount, site):
    fs = mount(origin=site.url, rules="*.lock through", **site.options)
    with open(fs / "a.lock", "w") as file:
        for lock in fcntl.flock, fcntl.lockf:
            with fails_with(errno.ENOLCK):
                lock(file, fcntl.LOCK_EX)
        file.write("arrives all the same")
    assert site.read("a.lock") == b"arrives all the same"
    wait_until(lambda: "cannot lock a.lock at the origin: this kind of origin has no locks"
               in fs.log(), "the message")
    with open(fs / "plain", "w") as first, open(fs / "plain") as second:
        fcntl.flock(first, fcntl.LOCK_EX)
        with fails_with(errno.EAGAIN):
            fcntl.flock(second, fcntl.LOCK_EX | fcntl.LOCK_NB)
