"""stagefs doctor says what a mount would really get."""

import os
import re
import shutil

import pytest

from harness import USER, contents, run, sh, stagefs
from harness.mount import make_directory

once = pytest.mark.once


def findings(text):
    return {topic: (verdict, finding)
            for verdict, topic, finding in re.findall(r"^(\S+) +(\S+) +(.*)$", text, re.M)}


def doctor(*arguments, **options):
    return findings(stagefs("doctor", *arguments, **options).stdout)


@pytest.mark.parametrize("user", [None, USER])
def test_it_predicts_the_mode_and_the_cache_and_leaves_nothing(mount, origin, work, user):
    sh("mkdir small; mount -t tmpfs -o size=80M,mode=1777 tmpfs small")
    found = doctor("--state", work / "small/state", make_directory(origin, user), user=user)
    assert contents(origin) == contents(work / "small") == {}
    assert {found[topic][0] for topic in ("directory", "FUSE", "mount", "I/O", "cache")} == {"ok"}
    assert "tmpfs" in found["directory"][1]

    status = mount(user=user, io="auto", state=work / "small/state").status()
    assert found["I/O"][1].startswith(status["io"])
    assert found["cache"][1].startswith("20 MiB of memory") and status["cache"]["limit"] == 20 << 20


@once
def test_no_access_to_fuse(origin):
    os.chmod("/dev/fuse", 0o600)
    verdict, finding = doctor(make_directory(origin, USER), user=USER, status=1)["FUSE"]
    assert verdict == "FAIL" and "mode 0666" in finding


@once
def test_fusermount_that_is_not_setuid(origin):
    program = shutil.which("fusermount3")
    sh(f"cp {program} plain; chmod 755 plain; mount --bind plain {program}")
    verdict, finding = doctor(make_directory(origin, USER), user=USER, status=1)["mount"]
    assert verdict == "FAIL" and "setuid" in finding and "Operation not permitted" in finding
    assert contents(origin) == {}


@once
def test_where_fusermount_refuses_the_filesystem_it_recommends_run_which_works(work):
    sh("mkdir odd; mount -t ramfs -o mode=777 ramfs odd")
    verdict, finding = doctor(work / "odd", user=USER)["mount"]
    assert verdict == "warn" and "'stagefs run' works" in finding
    stagefs("run", ".", ".", "--", "touch", "f", cwd=work / "odd", user=USER)
    assert contents(work / "odd") == {"f": ""}


@once
@pytest.mark.unsanitized
def test_no_namespaces(origin, work):
    # The kernel makes no user namespace for a process in a chroot.
    sh("mkdir root; mount --rbind / root")
    found = findings(run("chroot", f"--userspec={USER}", work / "root", "stagefs", "doctor",
                         make_directory(origin, USER)).stdout)
    assert found["namespaces"][0] == "warn" and "max_user_namespaces" in found["namespaces"][1]
    assert found["mount"][0] == "ok"


@once
def test_a_directory_that_cannot_be_used(mount, origin, work):
    (work / "file").touch()
    for path, cause in [(work / "no\nsuch", r"no\x0asuch: No such file"), (origin, "cannot write"),
                        (work / "file", "Not a directory"), (mount().point, "stagefs mount")]:
        verdict, finding = doctor(path, user=USER, status=1)["directory"]
        assert verdict == "FAIL" and cause in finding


@once
def test_options_that_cannot_be_had(origin):
    def finding(topic, *options, status=1):
        return doctor(*options, make_directory(origin, USER), user=USER, status=status)[topic]

    assert finding("I/O", "--io", "passthrough")[0] == "FAIL"
    assert "--state" in finding("state", "--state", "/usr/state")[1]
    assert "--data" in finding("data", "--data", "/usr/data")[1]
    verdict, text = finding("cache", "--cache-size", "900T", status=0)
    assert verdict == "warn" and "lower --cache-size" in text


@once
@pytest.mark.unsanitized
def test_it_tells_a_jobs_private_memory_from_the_nodes(origin):
    def state(job):
        node = ["unshare", "--pid", "--fork", "--mount-proc", "sh", "-c", '"$@"; exit', "init"]
        script = f"{job}; stagefs doctor --state-root /dev/shm {origin}"
        return findings(run(*node, "unshare", "--mount", "sh", "-ec", script).stdout)["state"]

    assert state("true") == ("ok", "/dev/shm/stagefs-0 outlives the job, but not a reboot")
    verdict, finding = state("mount -t tmpfs tmpfs /dev/shm")
    assert verdict == "warn" and "private to this job" in finding and "--rescue" in finding
