"""Each way to install, from a fresh clone of HEAD, ends with an ordinary user's job."""

import os
import re
import shutil

import pytest

from harness import SOURCE, USER, contents, missing, need, run, sh, stagefs
from harness.mount import make_directory
from harness.sandbox import TOOLS

pytestmark = [pytest.mark.once, pytest.mark.unsanitized, pytest.mark.timeout(1800)]

SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
SHARED_FILES = ["bash-completion/completions/stagefs", "stagefs/profiles/swift.rules",
                "stagefs/examples/slurm/prolog.sh"]
PAGES = ["man1/stagefs.1", "man5/stagefs-rules.5", "man5/stagefs-manifest.5",
         "man5/stagefs.conf.5", "man8/mount.stagefs.8"]


@pytest.fixture
def clone(work):
    os.environ["CCACHE_DISABLE"] = "1"  # root's cache is closed to the user who builds
    if not (SOURCE / ".git").exists():
        pytest.skip("needs a git checkout")
    run("git", "clone", "--quiet", "--config", "advice.detachedHead=false", SOURCE, work / "clone")
    os.environ["PATH"] = SYSTEM_PATH
    return work / "clone"


@pytest.fixture
def scratch_system(work):
    """What a package manager changes ends with the test."""
    sh("""for top in usr etc var; do
              mkdir -p "upper/$top" "spare/$top"
              mount -t overlay overlay "/$top" \
                  -o "lowerdir=/$top,upperdir=$PWD/upper/$top,workdir=$PWD/spare/$top"
          done""")


def run_a_job(prefix, origin):
    make_directory(origin, USER)
    os.environ["PATH"] = f"{prefix}/bin:{SYSTEM_PATH}"
    stagefs("doctor", origin, user=USER)
    stagefs("run", "--profile", "swift", ".", ".", "--", "stagefs-bash",
            f"{prefix}/share/stagefs/examples/slurm/simulate.sh", 2, cwd=origin, user=USER)
    assert contents(origin) == {"results": None, "results/1.txt": "1\n", "results/2.txt": "1\n2\n"}
    assert [name for name in SHARED_FILES if not os.path.exists(f"{prefix}/share/{name}")] == []


def install_as_user(clone, prefix, options):
    run("chown", "-R", USER, clone)
    sh(f"""meson setup --werror --buildtype=plain --prefix={prefix} -Dtests=disabled {options} build
           meson install -C build""", cwd=clone, user=USER)
    shutil.rmtree(clone)


def test_a_minimal_build_in_a_users_prefix(clone, work, origin):
    install_as_user(clone, work / "prefix", "-Dauto_features=disabled")
    run_a_job(work / "prefix", origin)
    libraries = run("readelf", "-d", work / "prefix/bin/stagefs").stdout
    assert set(re.findall(r"NEEDED.*\[lib([a-z\d]+)", libraries)) - {"m", "dl", "pthread"} == {
        "c", "fuse3", "jansson", "lmdb"}
    assert "libcurl" in stagefs("mount", "dav://127.0.0.1:1/", origin, status=1).stderr
    assert "libarchive" in stagefs("unpack", origin, status=1).stderr


@pytest.mark.slow
def test_a_full_build_in_a_users_prefix(clone, work, origin):
    install_as_user(clone, work / "prefix", "-Dauto_features=enabled")
    run_a_job(work / "prefix", origin)
    assert [page for page in PAGES if not (work / "prefix/share/man" / page).exists()] == []


@pytest.mark.slow
def test_an_install_keeps_the_libfuse_that_it_was_built_against(clone, work, origin):
    libraries = TOOLS / "fuse310/lib"
    if not libraries.exists():
        missing("needs libfuse 3.10, which scripts/test installs")
    install_as_user(clone, work / "prefix", f"--pkg-config-path={libraries}/pkgconfig")
    assert f"{libraries}/libfuse3.so" in run("ldd", work / "prefix/bin/stagefs").stdout
    run_a_job(work / "prefix", origin)


def check_package(files, origin, work):
    assert [page for page in PAGES if f"/usr/share/man/{page}" not in files] == []
    run_a_job("/usr", origin)
    assert "read from /etc/stagefs.conf" in stagefs("doctor", origin).stdout
    run(need("systemd-analyze", "systemd"), "verify", "--man=no", "stagefs@scratch.service")
    point = make_directory(work / "point")
    sh(f"mount -t stagefs {origin} {point}; echo data >{point}/out; umount {point}")
    assert (origin / "out").read_text() == "data\n"


def check_plugin(files):
    with open("/etc/slurm/plugstack.conf.d/stagefs.conf") as conf:
        [library] = re.findall(r"^optional (\S+)", conf.read(), re.M)
    assert library in files.split() and "man8/spank_stagefs.8" in files
    assert "slurm_spank_task_init" in run("nm", "--dynamic", "--defined-only", library).stdout


@pytest.mark.slow
def test_the_debian_package(clone, scratch_system, work, origin):
    need("dh", "debhelper"), need("lintian")
    run("chown", "-R", USER, clone)
    run("dpkg-buildpackage", "--build=binary", "--no-sign", cwd=clone, user=USER)
    shutil.rmtree(clone)
    [package] = work.glob("stagefs_*.deb")
    [plugin] = work.glob("stagefs-slurm_*.deb")
    run("lintian", "--display-info", "--fail-on", "error,warning,info", package, plugin, user=USER)
    assert "python3" in run("dpkg-deb", "--field", package, "Recommends").stdout.split()
    run("dpkg", "--no-triggers", "--install", package)
    run("dpkg", "--no-triggers", "--force-depends", "--install", plugin)
    check_plugin(run("dpkg", "--listfiles", "stagefs-slurm").stdout)
    assert f"stagefs_{stagefs('--version').stdout.split()[1]}_" in package.name
    check_package(run("dpkg", "--listfiles", "stagefs").stdout, origin, work)
    run("dpkg", "--no-triggers", "--purge", "stagefs-slurm", "stagefs")
    assert not os.path.exists("/usr/bin/stagefs") and not os.path.exists("/etc/stagefs.conf")


@pytest.mark.slow
def test_the_rpm(clone, scratch_system, work, origin, build):
    """With --nodeps, because rpm does not know Debian's packages."""
    need("rpmbuild", "rpm")
    name = "-".join(run(build / "stagefs", "--version").stdout.split())
    run("git", "archive", f"--prefix={name}/", "-o", work / f"{name}.tar.gz", "HEAD", cwd=clone)
    run("rpmbuild", "--nodeps", "-tb", work / f"{name}.tar.gz", user=USER)
    [package] = work.glob(f"rpmbuild/RPMS/*/{name}-*.rpm")
    [plugin] = work.glob("rpmbuild/RPMS/*/stagefs-slurm-[0-9]*.rpm")
    shutil.rmtree(work / "rpmbuild/BUILD")
    run("rpm", "--dbpath", work / "rpmdb", "--install", "--nodeps", package, plugin)
    check_plugin(run("rpm", "--query", "--list", "--package", plugin).stdout)
    check_package(run("rpm", "--query", "--list", "--package", package).stdout, origin, work)
