"""Other projects' filesystem tests, on a mount whose flusher is at work."""

import json
import os
import re
import shutil

import pytest

from harness import assert_same_tree, run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]


def program(name):
    return shutil.which(name) or pytest.skip(f"needs the package {name}")


def assert_all_arrives(m, origin):
    m.sync()
    assert_same_tree(origin, m.path)
    m.umount()


def test_pjdfstest(mount, origin):
    suite = os.environ.get("PJDFSTEST") or pytest.skip("set PJDFSTEST to a built pjdfstest")
    m = mount(allow_other=True, flush_delay="20ms")
    report = run("prove", "-r", f"{suite}/tests", cwd=m.point, status=None).stdout
    summary = report[report.find("Test Summary Report"):] if "Summary" in report else report
    print(summary[-200:])
    assert "Result: PASS" in report, summary
    assert int(re.search(r"Tests=(\d+)", report)[1]) >= 8798
    assert m.sent()["changes"] > 100
    assert_all_arrives(m, origin)


@pytest.mark.parametrize("cache", [None, "32M"], ids=["roomy", "spilling"])
@pytest.mark.parametrize("engine", ["psync", "mmap"])
def test_fio_verifies_random_writes(mount, origin, work, io, engine, cache):
    m = mount(flush_delay="10ms", cache_size=cache,
              io="auto" if cache and io == "passthrough" else io)
    job = [program("fio"), "--name=verified", f"--ioengine={engine}", "--rw=randwrite",
           "--bsrange=4k-128k", "--size=32M", "--nrfiles=4", "--numjobs=3", "--verify=crc32c",
           "--verify_fatal=1", "--verify_state_save=0", "--output-format=json"]
    report = run(*job, f"--directory={m}", "--loops=3", "--fsync=200", "--openfiles=2").stdout
    for each in json.loads(report[report.index("{"):])["jobs"]:
        assert each["error"] == 0 and each["read"]["io_bytes"] >= 32 << 20
    assert m.sent()["bytes_written"] >= 32 << 20
    assert_all_arrives(m, origin)


# Those of stress-ng's filesystem class that work on files below --temp-path, and three that map or
# read and write them.
STRESSORS = """access chdir chmod chown copy-file dentry dir dirdeep dirmany dnotify fallocate fcntl
filename flock fpunch fsize hdd inotify iomix lease link lockf lockofd mknod msync readahead rename
seek symlink sync-file touch utime xattr""".split()


@pytest.mark.parametrize("stressor", STRESSORS)
def test_stress_ng(mount, origin, stressor):
    m = mount(flush_delay="10ms", xattrs=True, cache_size="512M")
    sizes = {"copy-file": "128M", "fallocate": "32M", "hdd": "32M", "iomix": "32M", "msync": "16M",
             "readahead": "16M", "sync-file": "32M"}
    size = [f"--{stressor}-bytes", sizes[stressor]] if stressor in sizes else []
    result = run(program("stress-ng"), f"--{stressor}", 2, *size, "--verify", "--timeout", "3s",
                 "--temp-path", m.point)
    assert " successful run" in result.stdout + result.stderr
    assert_all_arrives(m, origin)
